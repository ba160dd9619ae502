"""What lives from token to token, and that it notices each edit to the model."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

from ds_accel import ops
from ds_accel.contracts import Op
from ds_infer import _kernels, _step, accelerate
from support.language_models import bloom, decoder, error, gpt2, words


def counted(monkeypatch, counts, owner, name):
    original = getattr(owner, name)

    def call(*arguments, **options):
        counts[name] += 1
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


@torch.no_grad()
@pytest.mark.parametrize("build", [gpt2, bloom, decoder, lambda: decoder("mixtral")])
def test_later_tokens_make_no_buffer_and_bind_and_look_up_nothing(monkeypatch, build):
    model, token, counts = accelerate(build()).base_model, words(2, 1), Counter()
    for owner, name in [(_kernels.Kernels, "bind"), (_step.Buffers, "__init__"), (Op, "select")]:
        counted(monkeypatch, counts, owner, name)
    cache = model(words(2, 5)).cache
    first = model(token, cache=cache)[0]
    kept = first.clone()
    assert len(counts) == 3
    counts.clear()
    for _ in range(40):
        model(token, cache=cache)
    assert not counts and torch.equal(first, kept)
    for _ in range(100):  # the cache moves once
        model(token, cache=cache)
    assert counts["bind"] and not counts["__init__"] and not counts["select"]


@torch.no_grad()
def test_the_model_does_not_keep_a_cache_alive():
    model = accelerate(decoder())
    cache = model(words(1, 1)).cache
    buffer = weakref.ref(cache.layers[0].buffers[0])
    gc.disable()
    try:
        del cache
        assert buffer() is None
    finally:
        gc.enable()


def test_a_cache_crosses_inference_mode_both_ways():
    ours, ids, logits, cache = accelerate(decoder()), words(1, 4), [], None
    for index, token in enumerate(ids.split(1, dim=1)):
        with torch.inference_mode(index % 2 == 0):
            output = ours(token, cache=cache)
        cache = output.cache
        logits.append(output.logits.detach())
    assert error(torch.cat(logits, dim=1), decoder()(ids).logits.detach()) < 1e-5


@torch.no_grad()
def test_a_pin_takes_effect_between_tokens(monkeypatch):
    model, counts = accelerate(decoder()), Counter()
    cache = model(words(1, 1)).cache
    counted(monkeypatch, counts, torch, "mm")
    with ops.pin("linear", "reference"):
        model(words(1, 1), cache=cache)
    model(words(1, 1), cache=cache)
    assert counts["mm"] == 2 * 7 + 1


def assign(path, value):
    """`value` may be a function of what is there now."""

    def edit(model):
        *parents, name = path.split(".")
        for parent in parents:
            model = getattr(model, parent)
        setattr(model, name, value(getattr(model, name)) if callable(value) else value)

    return edit


def ramp(size):
    return lambda old: nn.Parameter(torch.linspace(-1, 1, size))


def mixture():
    return decoder("qwen3_moe")


def square():
    return decoder(head_dim=14, num_attention_heads=3, num_key_value_heads=3)


LAYER = "model.layers.1"
FOLLOWED = {
    "a head's bias": (gpt2, assign("lm_head.bias", ramp(211))),
    "a transposed Conv1D": (gpt2, assign("transformer.h.0.attn.c_proj.weight.data", torch.t)),
    "a transposed Linear": (square, assign(f"{LAYER}.self_attn.o_proj.weight.data", torch.t)),
    "a layer norm's eps": (gpt2, assign("transformer.ln_f.eps", 10.0)),
    "an RMSNorm's eps": (decoder, assign(f"{LAYER}.input_layernorm.variance_epsilon", 10.0)),
    "the scale": (decoder, assign(f"{LAYER}.self_attn.scaling", 2.0)),
    "BLOOM's scale": (bloom, assign("transformer.h.1.self_attention.inv_norm_factor", 2.0)),
    "a new bias": (lambda: decoder("qwen2"), assign(f"{LAYER}.mlp.up_proj.bias", ramp(53))),
    "no bias": (decoder, assign(f"{LAYER}.self_attn.v_proj.bias", None)),
    "new memory": (decoder, assign(f"{LAYER}.mlp.up_proj.weight.data", lambda old: old * 2)),
    "shared memory": (decoder, lambda model: model.share_memory().model.norm.weight.mul_(2)),
    "the activation": (decoder, assign(f"{LAYER}.mlp.act_fn", lambda old: ACT2FN["gelu_new"])),
    "the window": (lambda: decoder("mistral"), assign("config.sliding_window", 2)),
    "rotary frequencies": (decoder, assign("model.rotary_emb.inv_freq", lambda old: old * 2)),
    "experts per token": (mixture, assign(f"{LAYER}.mlp.gate.top_k", 1)),
    "renormalizing": (mixture, assign(f"{LAYER}.mlp.gate.norm_topk_prob", True)),
    "a hook on the embedding": (
        decoder,
        lambda model: model.model.embed_tokens.register_forward_hook(lambda m, x, y: -y),
    ),
}


@torch.no_grad()
@pytest.mark.parametrize("name", FOLLOWED)
def test_edits_between_tokens_that_are_followed(name):
    (build, edit), ids, results = FOLLOWED[name], words(2, 5), []
    unedited = build()(ids).logits[:, -1:]
    for model in (accelerate(build()), build()):
        cache = model(ids[:, :3]).cache
        model(ids[:, 3:4], cache=cache)
        edit(model)
        results.append(model(ids[:, 4:], cache=cache).logits)
    assert error(*results) < 1e-5 and error(results[1], unedited) > 1e-3


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


REFUSED = {
    "h.0.mlp has a hook or a replaced forward": (
        gpt2,
        assign("transformer.h.0.mlp.forward", lambda old: torch.zeros_like),
    ),
    "up_proj is a Doubled": (decoder, assign(f"{LAYER}.mlp.up_proj.__class__", lambda _: Doubled)),
    "mlp is a Identity": (decoder, assign(f"{LAYER}.mlp", lambda old: nn.Identity())),
    "act_fn is a Dropout": (decoder, assign(f"{LAYER}.mlp.act_fn", lambda old: nn.Dropout())),
    "self_attn.is_causal=False": (decoder, assign(f"{LAYER}.self_attn.is_causal", False)),
    "^is_causal=False": (decoder, lambda model: setattr(model.config, "is_causal", False)),
    "has 1 layers, not 2": (decoder, lambda model: model.model.layers.pop(1)),
    "training mode": (gpt2, lambda model: model.transformer.h[0].train()),
    "has shape": (decoder, assign(f"{LAYER}.mlp.up_proj.weight.data", lambda old: old[:9])),
    "is torch.float16": (decoder, lambda model: model.model.norm.half()),
    "not loaded": (decoder, lambda model: model.model.norm.weight.untyped_storage().resize_(0)),
    "num_experts_per_tok=9": (mixture, assign(f"{LAYER}.mlp.gate.top_k", 9)),
}


@torch.no_grad()
@pytest.mark.parametrize("message", REFUSED)
def test_edits_between_tokens_that_are_refused(message):
    (build, edit), token = REFUSED[message], words(1, 1)
    model = accelerate(build())
    cache = model(token).cache
    edit(model)
    with pytest.raises((TypeError, ValueError), match=message):
        model(token, cache=cache)
    assert cache.get_seq_length() == 1


@torch.no_grad()
def test_edits_that_reach_beyond_one_model(monkeypatch):
    model, token = accelerate(decoder()), words(1, 1)
    expected = model(token).logits
    with (
        nn.modules.module.register_module_forward_hook(lambda *arguments: None),
        pytest.raises(ValueError, match="for all modules"),
    ):
        model(token)
    assert torch.equal(copy.deepcopy(model)(token).logits, model(token).logits)
    with monkeypatch.context() as patch:
        patch.setattr(type(model.model.norm), "forward", lambda self, x: x)
        with pytest.raises(ValueError, match=r"LlamaRMSNorm\.forward is replaced"):
            model(token)
    assert torch.equal(model(token).logits, expected)
