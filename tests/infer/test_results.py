"""Accelerated models against transformers in fp32."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from transformers import BloomForSequenceClassification, DynamicCache

from ds_cpu._library import runnable_variants
from ds_infer import accelerate
from support.language_models import bloom, check_stepwise, error, gpt2, padded_batch, words

MODELS = {
    "bloom": bloom,
    "one head": partial(bloom, heads=1),
    "the 560m's layer": partial(bloom, heads=16, width=64, layers=1),
    "the 3b's heads": partial(bloom, heads=7, width=80),
    "the 176b's head count": partial(bloom, heads=112, width=2),
    "normed residual": partial(bloom, apply_residual_connection_post_layernorm=True),
    "gpt2": gpt2,
    "gpt2 scaled by depth": partial(gpt2, scale_attn_by_inverse_layer_idx=True, n_inner=50),
    "gpt2 unscaled": partial(gpt2, scale_attn_weights=False, layer_norm_epsilon=0.1),
}
KERNELS = ["reference", *(f"cpu-{variant}" for variant in runnable_variants())]


@pytest.mark.parametrize("name", MODELS)
def test_padded_batches_step_by_step(name):
    check_stepwise(accelerate(MODELS[name]()), MODELS[name]())


@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_every_kernel_in_every_dtype(kernel, dtype, tolerance):
    check_stepwise(accelerate(bloom(), dtype=dtype), bloom(), tolerance)


@torch.no_grad()
@pytest.mark.parametrize("build", [partial(bloom, heads=12, width=32, layers=4), gpt2])
def test_bf16_is_no_further_from_fp32_than_transformers_own(build):
    ids = words(2, 48)
    exact, theirs = build()(ids).logits, build().bfloat16()(ids).logits
    assert error(accelerate(build().bfloat16())(ids).logits, exact) <= error(theirs, exact)


@torch.no_grad()
def test_2048_tokens_of_alibi_in_bf16():
    ids, ours = words(1, 2048), accelerate(bloom(heads=12).bfloat16())
    exact = bloom(heads=12)(ids).logits
    prompt = ours(ids[:, :-1])
    assert error(prompt.logits[:, -256:], exact[:, -257:-1]) < 0.015
    assert error(ours(ids[:, -1:], cache=prompt.cache).logits, exact[:, -1:]) < 0.015


@torch.no_grad()
def test_scores_beyond_the_range_of_fp16():
    plain, ids = bloom(layers=1), words(1, 12)
    plain.transformer.h[0].self_attention.query_key_value.weight.view(6, 3, -1)[:, :2] *= 400
    exact = plain.half().float()(ids).logits
    assert not plain.half()(ids).logits.isfinite().all()
    ours = accelerate(plain)
    prompt = ours(ids[:, :-1])
    logits = torch.cat([prompt.logits, ours(ids[:, -1:], cache=prompt.cache).logits], dim=1)
    assert error(logits, exact) < 0.005


@pytest.mark.parametrize("build", [bloom, gpt2])
def test_each_way_of_generating_in_turn_on_one_model(build):
    ours, theirs = accelerate(build()), build()
    ids, mask = (tensor[:2] for tensor in padded_batch())
    batch, one = {"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1]}
    for options in [
        {**batch, "max_new_tokens": 150, "repetition_penalty": 1.5},  # the cache grows
        {**batch, "num_beams": 3, "num_return_sequences": 2},
        {**one, "do_sample": True, "num_return_sequences": 5},
        {**batch, "use_cache": False},
        {"input_ids": ids[:1].repeat(1, 2), "prompt_lookup_num_tokens": 3},  # crops the cache
        {"inputs_embeds": theirs.get_input_embeddings()(ids).detach(), "attention_mask": mask},
        {"input_ids": ids[:1, :1]},
    ]:
        results = []
        for model in (ours, theirs):
            torch.manual_seed(1)
            results.append(model.generate(**{"max_new_tokens": 12, **options}).tolist())
        assert results[0] == results[1], options


@torch.no_grad()
def test_the_cache_is_filled_in_place_and_moves_between_plain_and_accelerated_models():
    ours, theirs, ids = accelerate(bloom()), bloom(), words(2, 8)
    cache = DynamicCache()
    logits = [theirs(ids[:, :3], cache=cache).logits, ours(ids[:, 3:4], cache=cache).logits]
    address, fork = cache.layers[0].keys.data_ptr(), copy.deepcopy(cache)
    with pytest.warns(FutureWarning, match="past_key_values"):  # users may still pass the old name
        logits.append(ours(ids[:, 4:5], past_key_values=cache).logits)
    assert cache.layers[0].keys.data_ptr() == address and cache.layers[0].keys.shape == (2, 6, 5, 8)
    logits += [theirs(ids[:, 5:6], cache=cache).logits, ours(ids[:, 6:], cache=cache).logits]
    expected = theirs(ids).logits
    assert error(torch.cat(logits, dim=1), expected) < 1e-5
    fork.batch_select_indices(torch.tensor([1]))
    assert error(ours(ids[1:, 4:], cache=fork).logits, expected[1:, 4:]) < 1e-5
    cache.reset()
    assert error(ours(ids[:1], cache=cache).logits, expected[:1]) < 1e-5


@pytest.mark.parametrize("build", [bloom, gpt2])
def test_losses_hidden_states_tuples_and_modes(build):
    ours, theirs, ids = accelerate(build()), build(), words(2, 7)
    options = {"labels": ids, "output_hidden_states": True, "token_type_ids": ids.flip(1)}
    found, expected = ours(ids, **options), theirs(ids, **options)
    torch.testing.assert_close(found.loss, expected.loss)
    torch.testing.assert_close(found.hidden_states, expected.hidden_states)
    found.logits[:, 0] = 0  # outputs are the caller's to change
    expected = theirs(ids).logits
    torch.testing.assert_close(ours(ids, return_dict=False)[0], expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(ours(ids).logits, expected)
    torch.testing.assert_close(torch.compile(ours, backend="eager")(ids).logits, expected)


@torch.no_grad()
def test_caches_that_share_a_prefix_through_shallow_copies_stay_apart():
    ours, theirs, ids = accelerate(bloom()), bloom(), words(1, 7)
    cache = ours(ids[:, :5]).cache
    fork = copy.copy(cache)
    fork.layers = list(map(copy.copy, cache.layers))
    ours(ids[:, 5:6], cache=cache)
    ours(ids[:, :1], cache=fork)
    fork.crop(-4)
    assert error(ours(ids[:, 6:], cache=cache).logits, theirs(ids).logits[:, 6:]) < 1e-5


def test_dropping_the_model_frees_its_weights_at_once():
    model = accelerate(bloom())
    model.generate(words(1, 3), max_new_tokens=2)
    references = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        del model
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


@torch.no_grad()
def test_a_bare_model_and_another_head():
    ids = words(2, 7)
    torch.testing.assert_close(accelerate(gpt2().transformer)(ids)[0], gpt2().transformer(ids)[0])
    classifier = BloomForSequenceClassification(bloom().config).eval()
    expected = classifier(ids).logits
    torch.testing.assert_close(accelerate(classifier)(ids).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("build", [bloom, gpt2])
def test_it_stays_a_model_that_can_be_copied_saved_loaded_and_cast(build, tmp_path):
    ours, theirs, ids = accelerate(build()), build(), words(1, 5)
    before, copies = theirs(ids).logits, [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    ours.save_pretrained(tmp_path)
    copies.append(type(ours).from_pretrained(tmp_path))
    for assign in (False, True):
        for param in theirs.parameters():
            param.mul_(1.1)
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=assign)
        assert error(ours(ids).logits, theirs(ids).logits) < 1e-5
    assert error(ours.half()(ids).logits, theirs(ids).logits) < 0.003
    assert all(error(other(ids).logits, before) < 1e-5 for other in copies)
