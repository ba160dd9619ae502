"""Where BLOOM and GPT-2 keep their parts, and how their arithmetic differs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import BloomModel, GPT2DoubleHeadsModel, GPT2Model, PreTrainedModel
from transformers.pytorch_utils import Conv1D

TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh")


class Parts(NamedTuple):
    """One block's modules, in the order in which they run. Or their paths, or their tensors."""

    first_norm: Any
    qkv: Any
    projection: Any
    second_norm: Any
    up: Any
    down: Any


@dataclass(frozen=True)
class Family:
    paths: Parts
    linear: type[nn.Module]
    is_bloom: bool  # ALiBi, interleaved heads, and a norm after the embedding


BLOOM = Family(
    Parts(
        *("input_layernorm", "self_attention.query_key_value", "self_attention.dense"),
        *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    ),
    nn.Linear,
    is_bloom=True,
)
GPT2 = Family(
    Parts("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"),
    Conv1D,
    is_bloom=False,
)


def family_of(model: object) -> Family:
    """Raises for any model, or any setting, whose result the fused path would not give."""
    base = model.base_model if isinstance(model, PreTrainedModel) else None
    if type(base) not in (BloomModel, GPT2Model):
        raise TypeError(f"{type(model).__name__} is not a transformers BLOOM or GPT-2 model")
    config: Any = base.config  # type: ignore[union-attr]
    if config.num_hidden_layers < 1:
        raise ValueError("the model has no layers")
    if getattr(config, "is_causal", None) is False:
        raise ValueError("is_causal=False is not supported")
    if isinstance(model, GPT2DoubleHeadsModel):
        raise TypeError("GPT2DoubleHeadsModel is not supported")
    if type(base) is BloomModel:
        if config.slow_but_exact and config.pretraining_tp > 1:
            raise ValueError("slow_but_exact is not supported: transformers drops biases with it")
        return BLOOM
    if config.add_cross_attention:
        raise ValueError("add_cross_attention is not supported")
    if config.activation_function not in TANH_GELUS:
        raise ValueError(f"activation_function={config.activation_function!r} is not supported")
    return GPT2


def score_scales(family: Family, config: Any) -> list[float]:
    """What each layer multiplies its attention scores by."""
    width, layers = config.hidden_size // config.num_attention_heads, config.num_hidden_layers
    scale = width**-0.5 if family.is_bloom or config.scale_attn_weights else 1.0
    by_depth = not family.is_bloom and config.scale_attn_by_inverse_layer_idx
    return [scale / (layer + 1 if by_depth else 1) for layer in range(layers)]


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two; further heads fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]
