"""What is not supported raises, and changes nothing."""

import copy

import pytest
import torch
from torch import nn
from transformers import DynamicCache, StaticCache
from transformers.activations import ACT2FN

from ds_accel import DsAccelError
from ds_infer import accelerate
from support.language_models import bloom, gpt2, words


class Adapted(nn.Linear):
    pass


def changed(change):
    model = bloom()
    change(model.transformer.h[1].mlp)
    return model


def with_a_meta_head():
    model = bloom(tie_word_embeddings=False)
    model.lm_head.to("meta")
    return model


def facts(model):
    params = [(p.dtype, p.stride(), p.data_ptr()) for p in model.parameters()]
    return params, [(m.training, sorted(vars(m))) for m in model.modules()]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (
            lambda: nn.Linear(2, 2),
            {},
            "Linear is not a transformers model of a supported type: llama, ",
        ),
        (lambda: gpt2(activation_function="relu"), {}, "activation_function='relu'"),
        (lambda: gpt2(add_cross_attention=True), {}, "add_cross_attention"),
        (lambda: bloom(slow_but_exact=True, pretraining_tp=2), {}, "slow_but_exact"),
        (lambda: bloom(is_causal=False), {}, "is_causal=False"),
        (lambda: changed(lambda m: m.add_module("gelu_impl", ACT2FN["gelu"])), {}, "would skip"),
        (with_a_meta_head, {"dtype": torch.bfloat16}, "lm_head.weight is .* not loaded"),
        (lambda: bloom().double(), {}, "float64"),
        (lambda: bloom().to("meta"), {}, "not loaded"),
        (lambda: changed(nn.Module.half), {}, "h.1.mlp.dense_h_to_4h.weight is torch.float16"),
        (lambda: changed(lambda m: m.register_forward_hook(print)), {}, "h.1.mlp has a hook"),
        (lambda: changed(lambda m: m.add_module("dense_h_to_4h", Adapted(48, 192))), {}, "adapter"),
        (lambda: changed(lambda m: m.add_module("dense_h_to_4h", nn.Linear(48, 9))), {}, "shape"),
        (
            lambda: changed(lambda m: m.add_module("gelu_impl", nn.ReLU())),
            {},
            "gelu_impl is a ReLU",
        ),
        (lambda: accelerate(bloom()), {}, "already accelerated"),
        (gpt2, {"dtype": torch.int8}, "int8"),
        (gpt2, {"tensor_parallel": 2}, "True or False"),
    ],
)
def test_unsupported_models_and_options(build, options, message):
    model = build()
    before = facts(model)
    with pytest.raises((TypeError, ValueError), match=message):
        accelerate(model, **options)
    assert facts(model) == before


def test_training():
    model, ids = accelerate(bloom().train()), words(1, 4)
    before = facts(model)
    with pytest.raises(DsAccelError, match="inference only"):
        model.train()
    for result in (model(ids, labels=ids).loss, model.transformer(ids)[0].sum()):
        with pytest.raises(DsAccelError, match="inference only"):
            result.backward()
    assert facts(model) == before and not model.eval().training
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "output_attentions=True is not supported"),
        ({"is_causal": False}, "is_causal=False is not supported"),
        ({"encoder_hidden_states": torch.ones(2, 1, 40)}, "encoder_hidden_states"),
        ({"attention_mask": torch.ones(2, 1)}, "must cover the cached tokens"),
        ({"attention_mask": torch.ones(2, 1, 1, 4)}, "attention_mask has shape"),
        ({"input_ids": words(3, 1)}, "the cache's batch"),
        ({"input_ids": words(2, 0)}, "at least one token"),
        ({"input_ids": words(2, 254)}, "at most 256 tokens"),
        ({"input_ids": None}, "exactly one"),
        ({"cache": StaticCache(gpt2().config, 9)}, "not StaticCache"),
        ({"cache": DynamicCache([(torch.ones(2, 5, 1, 8),) * 2])}, "2 layers"),
        (
            {
                "cache": None,
                "use_cache": False,
                "input_ids": words(1, 3),
                "position_ids": torch.tensor([[0, 1, 0]]),
            },
            "packed",
        ),
    ],
)
def test_bad_calls_leave_the_cache_good(options, message):
    model, token = accelerate(gpt2()), words(2, 1)
    cache = model(words(2, 3)).cache
    expected = model(token, cache=copy.deepcopy(cache)).logits
    with pytest.raises((TypeError, ValueError), match=message):
        model(**{"input_ids": token, "cache": cache, **options})
    assert torch.equal(model(token, cache=cache).logits, expected)


def test_a_later_change_that_fusing_would_skip_is_noticed():
    model, ids = accelerate(bloom()), words(1, 4)
    expected = model(ids).logits
    with (
        model.transformer.h[0].register_forward_hook(print),
        pytest.raises(ValueError, match="hook"),
    ):
        model(ids)
    assert torch.equal(model(ids).logits, expected)
    model.transformer.h[0].mlp.dense_h_to_4h = Adapted(48, 192)
    with pytest.raises(TypeError, match="adapter"):
        model(ids)
