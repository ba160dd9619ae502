"""What is not supported raises, and changes nothing."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.activations import ACT2FN

import ds_models
from ds_accel import DsAccelError
from ds_infer import accelerate
from support.language_models import bloom, decoder, gpt2, words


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


def gemma(**options):
    return decoder("gemma3_text", **options)


def with_its_own_attention():
    AttentionInterface.register("mine", print)
    model = decoder()
    model.set_attn_implementation("mine")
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
            "Linear is not a transformers model of a supported type: .*llama, ",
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
        (lambda: decoder(hidden_act="gelu"), {}, "hidden_act='gelu'"),
        (lambda: gpt2(activation_function="silu"), {}, "activation_function='silu'"),
        (lambda: gemma(hidden_activation="relu"), {}, "hidden_activation='relu'"),
        (lambda: gemma(attn_logit_softcapping=50.0), {}, "attn_logit_softcapping=50.0"),
        (lambda: gemma(use_bidirectional_attention=True), {}, "use_bidirectional_attention=True"),
        (lambda: decoder("mixtral", output_router_logits=True), {}, "output_router_logits=True"),
        (lambda: decoder("qwen2", use_sliding_window=False), {}, "sliding_window=None"),
        (lambda: decoder("qwen3", layer_types=["chunked_attention"] * 2), {}, "layer_types"),
        (lambda: decoder(num_key_value_heads=4), {}, "num_key_value_heads=4"),
        (lambda: decoder(head_dim=1026), {}, "head_dim may be 1024 at most"),
        (with_its_own_attention, {}, "attention implementation 'mine'"),
        (decoder, {"capture_graph": True}, "cpu has none"),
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


@torch.no_grad()
def test_an_adapter_is_refused_with_a_way_to_merge_it_that_works(tmp_path):
    decoder().save_pretrained(tmp_path / "base")
    base, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), words(1, 6)
    wrapped = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    wrapped.save_pretrained(folder := tmp_path / "adapter")
    expected = wrapped(ids).logits
    with pytest.raises(TypeError, match=r"accelerate\(model.merge_and_unload\(\)\)"):
        accelerate(wrapped)
    with pytest.raises(TypeError, match=r"ds_models.load\(folder\)"):
        accelerate(AutoModelForCausalLM.from_pretrained(folder))
    for model in (wrapped.merge_and_unload(), ds_models.load(folder)):
        found = accelerate(model)(ids).logits
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_cache_that_has_dropped_tokens_which_the_model_sees():
    model = accelerate(decoder("mistral", sliding_window=8))
    cache = model(words(1, 5), cache=DynamicCache(config=decoder("mistral").config)).cache
    with pytest.raises(ValueError, match="keeps only 3 of 5 tokens"):
        model(words(1, 1), cache=cache)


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
        ({"output_router_logits": True}, "output_router_logits=True is not supported"),
        ({"position_ids": torch.zeros(2, 2, dtype=torch.long)}, "position_ids has shape"),
        ({"attention_mask": {"full_attention": None}}, "must be a tensor"),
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
