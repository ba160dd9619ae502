"""What is particular to layers with a state, and to layers that share keys."""

import copy
import math
import random

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import DynamicCache
from transformers.models.qwen3_5 import modeling_qwen3_5

import ds_train
from conftest import NATIVE_KERNELS
from ds_accel import DsAccelError, FallbackWarning
from ds_infer import Engine, accelerate
from ds_infer._engine import states
from ds_models.loading import load
from support.fusing import (
    assert_matches,
    packed,
    padded,
    pinned,
    plain,
    results,
    steps_of,
    twins,
    unpacked,
)
from support.language_models import decoder, error, words
from support.ranks import run_ranks

NEW = ("qwen3_5_moe_text", "gemma4_text", "lfm3")
BIASED = {"qwen3_5_text": {}, "lfm2": {"conv_bias": True}}


def token_by_token(query, key, value, g, beta, **options):
    """The rule as it is published, in the dtype that it is given."""
    query, key = (
        (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(3, 2)
        for x in (query, key)
    )
    state, found = 0 * key[:, 0, :, :, None] * value[:, 0, :, None], []
    for at in range(key.shape[1]):
        state, own = state * g[:, at, :, None, None].exp(), key[:, at, :, :, None]
        delta = (value[:, at] - (own * state).sum(2)) * beta[:, at, :, None]
        state = state + own * delta[:, :, None]
        found.append((query[:, at, :, :, None] * state).sum(2) / math.sqrt(key.shape[3]))
    return torch.stack(found, 1), state


@pytest.mark.parametrize("kernel", [*NATIVE_KERNELS, "reference"])
def test_the_delta_rules_gradients_against_a_loop_in_float64(kernel, monkeypatch):
    ours, exact = twins("qwen3_5_text")
    with pinned(kernel):
        assert {"CausalConv", "GatedDeltaRule"} <= steps_of(ours(**plain()).loss)
        found = [results(ours, batch) for batch in (plain(1, 200), padded(), packed())]
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", token_by_token)
    for actual, batch in zip(found, (plain(1, 200), padded(), unpacked()), strict=True):
        assert_matches(actual, results(exact, batch), 5e-5)


@pytest.mark.parametrize("family", BIASED)
@pytest.mark.parametrize("make", [accelerate, ds_train.fuse])
@torch.no_grad()
def test_states_pass_over_padding_wherever_it_is(family, make):
    theirs, ids = decoder(family, **BIASED[family]), words(2, 12)
    real = torch.tensor([[0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 1], [1] * 9 + [0] * 3]).bool()
    given = {"attention_mask": real.long(), "position_ids": real.cumsum(1).sub(1).clamp(min=0)}
    logits = make(copy.deepcopy(theirs))(ids, **given).logits
    for row, kept, found in zip(ids, real, logits, strict=True):
        assert error(found[kept], theirs(row[None, kept]).logits[0]) < 1e-5


@pytest.mark.parametrize("family", [*BIASED, "gemma4_text"])
@torch.no_grad()
def test_a_cache_moves_between_plain_and_accelerated_models_and_is_copied(family):
    ours, theirs, ids = accelerate(decoder(family)), decoder(family), words(2, 17)
    cache, expected = DynamicCache(config=theirs.config), theirs(ids).logits
    turns = [theirs, ours, ours, ours, theirs, theirs, ours]
    logits = []
    for model, piece in zip(turns, ids.split([2, 1, 1, 6, 1, 3, 3], 1), strict=True):
        ours(piece.flip(0), cache=copy.deepcopy(cache))
        logits.append(model(piece, cache=cache).logits)
    assert error(torch.cat(logits, 1), expected) < 1e-5
    with pytest.raises(ValueError, match="the cache's"):
        ours(ids[:1], cache=cache)
    cache.reset()
    assert error(ours(ids, cache=cache).logits, expected) < 1e-5


@pytest.mark.parametrize("family", BIASED)
def test_packed_sequences_stay_apart_on_the_models_own_code(family):
    ours, exact = (model.double() for model in twins(family, **BIASED[family]))
    with pytest.warns(FallbackWarning, match="the loss is not fused"):
        assert_matches(results(ours, packed()), results(exact, unpacked()), 1e-4)
    mixer = next(m for m in exact.modules() if hasattr(m, "conv_kernel_size"))
    mixer.forward = mixer.forward
    with pytest.warns(FallbackWarning), pytest.raises(ValueError, match="cannot keep packed"):
        ds_train.fuse(exact)(**packed())


def test_patched_helpers_are_honoured_or_refused(monkeypatch):
    ours, exact = twins("qwen3_5_text")
    monkeypatch.setattr(modeling_qwen3_5, "l2norm", lambda x, **_: x.tanh() / 3)
    assert_matches(results(ours, packed()), results(exact, unpacked()), 1e-4)
    with pytest.raises(ValueError, match="l2norm has been patched"):
        accelerate(decoder("qwen3_5_text"))


@pytest.mark.parametrize("family", NEW)
def test_lora_with_checkpointing_on_packed_sequences(family):
    def adapted():
        model, config = (
            decoder(family),
            {"target_modules": "all-linear", "init_lora_weights": False},
        )
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **config)).train()

    ours, expected = ds_train.fuse(adapted()), results(adapted().double(), unpacked())
    assert_matches(results(ours, packed()), expected, 1e-4)
    ours.activation_checkpointing_enable({"use_reentrant": False})
    assert_matches(results(ours, packed()), expected, 1e-4)
    ours.activation_checkpointing_enable({"use_reentrant": True})
    if family == "gemma4_text":
        with pytest.raises(DsAccelError, match="use_reentrant=False"):
            ours(**packed())
    else:
        assert_matches(results(ours, packed()), expected, 1e-4)


def test_compiling_a_recurrent_model():
    ours, exact = twins(
        "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_matches(results(ours, packed()), results(exact, unpacked()), 1e-4)


def test_no_gradient_through_a_cached_state_is_dropped_silently():
    ours, ids = twins("qwen3_5_text")[0], words(1, 9)
    state = ours(ids).cache.layers[0].recurrent_states[0]
    with pytest.raises(RuntimeError, match="no gradient through its cache"):
        state.sum().backward()


def at_every_stage(rank, folder):
    lengths = [[5, 9], [11, 3]]
    for family in NEW:
        exact = decoder(family).train().double()
        for row, own in zip(words(2, 14), lengths, strict=True):
            for ids in row[None].split(own, 1):
                exact(ids, labels=ids, num_items_in_batch=24).loss.backward()
        torch.optim.SGD(exact.parameters(), lr=0.1).step()
        ids, positions = (
            words(2, 14)[None, rank],
            torch.cat([*map(torch.arange, lengths[rank])])[None],
        )
        for stage in range(4):
            model = ds_train.fuse(decoder(family).train())
            model, optimizer = ds_train.prepare(model, stage, optimizer=torch.optim.SGD, lr=0.1)
            model(
                ids, position_ids=positions, labels=ids.where(positions > 0, -100)
            ).loss.backward()
            optimizer.step()
            ds_train.export(folder / family, model)
            assert_matches(load(folder / family).state_dict(), exact.state_dict(), 1e-5)
            dist.barrier()


def test_every_stage_gives_one_processs_step(tmp_path):
    run_ranks(at_every_stage, 2, tmp_path)


def cached(engine, *prompts, **settings):
    found = engine.generate(prompts, **{"max_new_tokens": 3, "logprobs": 1, **settings})
    return [result.cached_tokens for result in found], found


def test_a_chat_goes_on_from_saved_states():
    engine, first = Engine(decoder("qwen3_5_text")), words(1, 130)[0].tolist()
    _, (reply,) = cached(engine, first, max_new_tokens=100)
    verbatim, rewritten = first + reply.tokens + [7, 8], first[:-5] + [9] * 40
    counts, found = cached(engine, verbatim, rewritten)
    assert counts == [224, 96]
    anew = [cached(Engine(decoder("qwen3_5_text")), each)[1][0] for each in (verbatim, rewritten)]
    assert [each.logprobs for each in found] == [each.logprobs for each in anew]


def test_requests_share_a_system_prompt_and_copies_are_computed_once():
    engine, system = Engine(decoder("lfm2")), words(1, 100)[0].tolist()
    assert cached(engine, *(system + [n] * 60 for n in range(1, 5)))[0] == [0, 0, 96, 96]
    assert cached(engine, *[system[::-1]] * 3)[0] == [0, 64, 96]


def test_with_few_slots_requests_wait_and_nothing_changes(monkeypatch):
    rng, settings = random.Random(0), {"max_new_tokens": 45, "logit_bias": {7: 50, 8: 50}}
    prompts = [words(1, 120)[0, : rng.randrange(1, 120)].tolist() for _ in range(12)]
    expected = [
        cached(Engine(decoder("qwen3_5_text")), each, **settings)[1] for each in prompts[:6]
    ]
    monkeypatch.setattr(states, "count_slots", lambda budget, size: 3)
    engine = Engine(decoder("qwen3_5_text"), step_tokens=50)
    for found, (right,) in zip(cached(engine, *prompts, **settings)[1], expected, strict=False):
        assert found.logprobs == right.logprobs
    assert engine._scheduler._states.pool.free == 3


@pytest.mark.parametrize("kind", ["qwen3_5_text", "llama"])
def test_a_loaded_model_stays_fused_when_its_mode_changes(kind, tmp_path):
    (theirs := decoder(kind)).save_pretrained(tmp_path)
    ours = ds_train.fuse(type(theirs).from_pretrained(tmp_path))
    fused = [module for module in ours.modules() if "forward" in vars(module)]
    ours.train().eval().train()
    assert all("forward" in vars(module) for module in fused)
    assert_matches(results(ours, packed()), results(theirs.train(), unpacked()), 2e-4)
