"""Where each family of decoders keeps its parts, and how its arithmetic differs from Llama's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

HOW_TO_MERGE = (
    "merge the adapter first, with peft: "
    "accelerate(AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload())"
)


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Names are attributes of the bare model, a layer, or its parts."""

    base: str  # the bare model's class in transformers
    layers: str = "layers"
    embedding_norm: str | None = None
    final_norm: str = "norm"
    positions: Literal["rotary", "rotary by layer type", "learned", "alibi"] = "rotary"
    linear: type[nn.Module] = nn.Linear
    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # an RMSNorm scales by this plus its weight

    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one layer that stacks all three
    interleaved: bool = False  # the stack runs by head, and then by query, key and value
    qk_norms: bool = False
    scale: str = "scaling"
    windows: Literal["never", "every layer", "by layer type"] = "never"
    o_proj: str = "o_proj"
    attention_output_norm: str | None = None

    mlp_norm: str = "post_attention_layernorm"
    gated: bool = True
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one layer, which stacks both if gated
    activation: str = "act_fn"
    down: str = "down_proj"
    mlp_output_norm: str | None = None
    inner_size: Callable[[Any], int] = lambda config: config.intermediate_size
    expert_size: Callable[[Any], int] | None = None  # if a layer's MLP may be a mixture

    # Settings of the config, each with the only value, besides None, that the kernels compute
    fixed: Mapping[str, object] = field(default_factory=dict)


_QWEN3 = Family("Qwen3Model", qk_norms=True, windows="by layer type")

FAMILIES = {  # by the config's model_type
    "llama": Family("LlamaModel"),
    "mistral": Family("MistralModel", windows="every layer"),
    "qwen2": Family("Qwen2Model", windows="by layer type"),
    "qwen3": _QWEN3,
    "phi3": Family(
        "Phi3Model",
        qkv=("qkv_proj",),
        windows="every layer",
        up=("gate_up_proj",),
        activation="activation_fn",
    ),
    "gemma3_text": replace(
        _QWEN3,
        base="Gemma3TextModel",
        positions="rotary by layer type",
        norm_offset=1.0,
        attention_output_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
        fixed={"use_bidirectional_attention": False, "attn_logit_softcapping": None},
    ),
    "mixtral": Family(
        "MixtralModel",
        windows="every layer",
        expert_size=lambda config: config.intermediate_size,
        fixed={"output_router_logits": False},
    ),
    "qwen3_moe": replace(
        _QWEN3,
        base="Qwen3MoeModel",
        windows="every layer",
        expert_size=lambda config: config.moe_intermediate_size,
        fixed={"output_router_logits": False},
    ),
    "gpt2": Family(
        "GPT2Model",
        layers="h",
        final_norm="ln_f",
        positions="learned",
        linear=Conv1D,
        norm="layer",
        attention_norm="ln_1",
        attention="attn",
        qkv=("c_attn",),
        o_proj="c_proj",
        mlp_norm="ln_2",
        gated=False,
        up=("c_fc",),
        activation="act",
        down="c_proj",
        inner_size=lambda config: config.n_inner or 4 * config.hidden_size,
        fixed={"add_cross_attention": False},
    ),
    "bloom": Family(
        "BloomModel",
        layers="h",
        embedding_norm="word_embeddings_layernorm",
        final_norm="ln_f",
        positions="alibi",
        norm="layer",
        attention="self_attention",
        qkv=("query_key_value",),
        interleaved=True,
        scale="inv_norm_factor",
        o_proj="dense",
        gated=False,
        up=("dense_h_to_4h",),
        activation="gelu_impl",
        down="dense_4h_to_h",
        inner_size=lambda config: 4 * config.hidden_size,
    ),
}


def family_of(model: Any) -> Family:
    if type(model).__module__.startswith("peft."):
        raise TypeError(
            f"{type(model).__name__} has an adapter, which fused kernels would skip; "
            "merge it first: accelerate(model.merge_and_unload())"
        )
    if type(model).__name__ == "OptimizedModule":
        raise TypeError("the model is compiled; call accelerate() first, and then torch.compile()")
    base: Any = model.base_model if isinstance(model, PreTrainedModel) else None
    family = None if base is None else FAMILIES.get(base.config.model_type)
    if family is None or type(base) is not getattr(transformers, family.base):
        raise TypeError(
            f"{type(model).__name__} is not a transformers model of a supported type: "
            + ", ".join(FAMILIES)
        )
    if family.base == "GPT2Model" and isinstance(model, transformers.GPT2DoubleHeadsModel):
        raise TypeError("GPT2DoubleHeadsModel is not supported")
    return family


def head_shape(config: Any) -> tuple[int, int, int]:
    """The whole model's query heads and key heads, and the size of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class Parts(tuple[str, ...]):
    """Only so that models pickled by release 0.1.0, which name it, still open."""

    def __new__(cls, *paths: str) -> Parts:
        return super().__new__(cls, paths)
