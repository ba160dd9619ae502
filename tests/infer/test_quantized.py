"""Models with int8 and int4 weights."""

import copy
import gc
import math
import pickle
import re
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from ds_accel import DsAccelError, ops
from ds_infer import accelerate
from support.language_models import (
    FAMILIES,
    WORDS,
    bloom,
    check_stepwise,
    decoder,
    error,
    gpt2,
    words,
)
from support.quantized import FORMATS, pinned, with_weights_of

BUILDERS = {"gpt2": gpt2, "bloom": bloom, **{name: partial(decoder, name) for name in FAMILIES}}


@pytest.fixture(autouse=True)
def native():
    best = ops.selected_kernel("linear[int8]", "cpu", torch.float32)
    assert best.startswith("cpu-")
    with pinned(best):
        yield


def tied(**options):
    return decoder(tie_word_embeddings=True, **options)


@torch.no_grad()
def logits(model):
    return model(words(2, 7)).logits


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", BUILDERS)
def test_each_family_computes_transformers_result_for_the_stored_weights(family, format):
    plain = BUILDERS[family]()
    ours = accelerate(BUILDERS[family](), quantize=format)
    theirs = with_weights_of(ours, plain)
    # The kernel rounds activations, and the norm of a tiny delta-rule head magnifies that.
    check_stepwise(ours, theirs, 0.15 if "qwen3_5" in family else 0.05)
    with pinned("reference"):
        check_stepwise(ours, theirs)
        options = {"max_new_tokens": 5, "num_beams": 2}
        assert torch.equal(*(model.generate(words(2, 5), **options) for model in (ours, theirs)))
    floats = [name for name, p in ours.named_parameters() if p.is_floating_point() and p.ndim > 1]
    small = r"(gate|router\.proj|g_proj|in_proj_[ab]|conv|conv1d|wpe|model_projection)\.weight"
    assert all(re.search(small, name) for name in floats)
    for before, after in zip(plain.parameters(), theirs.parameters(), strict=True):
        assert error(after.data, before.data) < {"int8": 0.007, "int4": 0.1}[format]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_keeps_the_stored_bits_and_gives_what_the_dtype_argument_gives(dtype):
    ours = accelerate(tied(), quantize="int4")
    before, stored = logits(ours), ours.lm_head.weight_scales.clone()
    cast = logits(ours.to(dtype))
    assert cast.dtype == ours.dtype == dtype and error(cast, before) < 0.04
    assert torch.equal(cast, logits(accelerate(tied(), dtype=dtype, quantize="int4")))
    assert torch.equal(ours.lm_head.weight_scales, stored)
    assert ours.lm_head.weight_codes is ours.model.embed_tokens.weight_codes
    with pytest.raises(TypeError, match=r"weight_codes is torch\.float32"):
        logits(ours.type(torch.float32))


def test_the_float_weights_are_freed_and_a_tied_head_is_held_once():
    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16, "vocab_size": 256}
    model = decoder(tie_word_embeddings=True, **sizes)
    matrices = {name: p.numel() for name, p in model.named_parameters() if p.ndim > 1}
    storages = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
    accelerate(model, quantize="int4")
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    bits = sum(count * (8.5 if "embed" in name else 4.5) for name, count in matrices.items())
    assert sum(p.nbytes for p in model.parameters() if p.ndim > 1) == bits / 8


def test_copies_and_state_dicts_give_the_same_model():
    ours, other = accelerate(tied(), quantize="int4"), tied()
    for param in other.parameters():
        param.data.normal_()
    assert not torch.equal(logits(accelerate(other, quantize="int4")), logits(ours))
    assigned = copy.deepcopy(other)
    other.load_state_dict(ours.state_dict())
    assigned.load_state_dict(ours.state_dict(), assign=True)
    for same in (other, assigned, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(logits(same), logits(ours))


@pytest.mark.parametrize("strict", [True, False])
def test_other_weights_are_refused_before_any_is_loaded(strict):
    ours = accelerate(tied(), quantize="int4")
    before, own = logits(ours), ours.state_dict()
    for state, message in [
        (tied().state_dict(), "float weights cannot be loaded"),
        (
            accelerate(tied(), quantize="int8").state_dict(),
            "is int4 here, but not in the state dict",
        ),
        ({name: tensor.half() for name, tensor in own.items()}, "torch.float16"),
        (accelerate(tied(vocab_size=WORDS + 1), quantize="int4").state_dict(), r"shape \(212, 42"),
        (accelerate(decoder(), quantize="int4").state_dict(), "tied here"),
        ({name: t for name, t in own.items() if "1.mlp.up_proj.weight_s" not in name}, "up_proj"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.load_state_dict(state | {"model.norm.weight": torch.zeros(42)}, strict)
    with pytest.raises(ValueError, match="float weights cannot be loaded"):
        ours.model.layers[0].mlp.load_state_dict(tied().model.layers[0].mlp.state_dict(), strict)
    assert torch.equal(logits(ours), before)


def test_touching_a_float_weight_is_refused():
    ours = accelerate(tied(), quantize="int8")
    layer, before = ours.model.layers[0].mlp.up_proj, logits(ours)
    weight = nn.Parameter(torch.zeros(53, 42))
    for edit in (
        lambda: layer.weight.zero_(),
        lambda: layer.weight.data[3, 4].fill_(1),
        lambda: layer.weight.view(-1).mul_(2),
        lambda: setattr(layer.weight, "data", weight),
        lambda: setattr(layer, "weight", weight),
        lambda: layer.register_parameter("weight", weight),
    ):
        with pytest.raises(DsAccelError, match="quantized, so it cannot change"):
            edit()
    with pytest.raises(TypeError, match="QuantizedEmbedding"):
        ours.resize_token_embeddings(300)
    assert torch.equal(logits(ours), before)


def test_a_float_model_refuses_quantized_weights(tmp_path):
    outer = decoder()
    accelerate(outer.model, quantize="int8")
    outer.save_pretrained(tmp_path)  # the inner model cannot stop this
    with pytest.raises(RuntimeError, match="mismatch"):
        type(outer).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        decoder().load_state_dict(outer.state_dict(), strict=False)


def test_edits_that_remain_possible_are_followed():
    ours = accelerate(decoder(), quantize="int8")
    logits(ours)
    theirs, replacement = with_weights_of(ours, decoder()), nn.Linear(53, 42)
    for model in (ours, theirs):
        model.model.layers[0].mlp.up_proj.bias.data += 1
        model.model.layers[1].mlp.down_proj = replacement
        model.model.embed_tokens.register_forward_hook(lambda module, ids, out: out * 2)
    with pinned("reference"), torch.no_grad():
        check_stepwise(ours, theirs)
        x = torch.randn(3, 42)
        assert error(ours.model.layers[0].mlp(x), theirs.model.layers[0].mlp(x)) < 1e-5
    ours.model.layers[0].mlp.up_proj.weight_codes.data = torch.zeros(3, dtype=torch.uint8)
    with pytest.raises(ValueError, match="weight_codes has shape"):
        logits(ours)


def test_assisted_decoding_and_other_heads():
    ours, prompt = accelerate(tied(), quantize="int8"), words(1, 6)
    helped = ours.generate(
        prompt, max_new_tokens=9, assistant_model=accelerate(tied(), quantize="int4")
    )
    assert torch.equal(helped, ours.generate(prompt, max_new_tokens=9))
    plain = AutoModelForSequenceClassification.from_config(tied().config).eval()
    classifier = accelerate(copy.deepcopy(plain), quantize="int8")
    assert error(logits(classifier), logits(plain)) < 0.03


@pytest.mark.parametrize("token", [-1, WORDS])
def test_a_token_in_the_padding_of_the_table_raises(token):
    with pytest.raises(IndexError, match=f"no token {token}"):
        accelerate(tied(), quantize="int8")(torch.tensor([[1, token]]))


def spoil(value):
    return lambda model: model.model.layers[1].mlp.down_proj.weight.data[3, 4].fill_(value)


@pytest.mark.parametrize(
    ("edit", "format", "message"),
    [
        (lambda model: None, "int3", "quantize must be"),
        (lambda model: None, True, "quantize must be"),
        (spoil(math.nan), "int4", "layers.1.mlp.down_proj.weight has a weight of nan"),
        (spoil(-1e9), "int4", "has a weight of -1e"),
        (lambda model: setattr(model.model.embed_tokens, "max_norm", 9), "int8", "embedding"),
        (lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head)), "int8", "lm_head"),
    ],
)
def test_refusals_change_nothing(edit, format, message):
    edit(model := decoder())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        accelerate(model, quantize=format)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
