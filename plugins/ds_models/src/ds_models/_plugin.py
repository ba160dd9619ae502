"""The entry module: what this plugin offers."""

from __future__ import annotations

from ds_accel import Command, OpOffer, hookimpl
from ds_models.formats import FORMATS

_OPS = {  # by the module that declares them, under their names in capitals
    "layer_norm": ["layer_norm", "add_layer_norm", "bias_gelu"],
    "rowwise": ["linear", "add_rms_norm", "gated_activation", "sigmoid_gate"],
    "cached_attention": ["rotate_and_store", "paged_attention"],
    "experts": ["top_k_routing", "gated_experts"],
    "backward": ["rms_norm_backward", "rotate_heads", "gated_backward"],
    "cross_entropy": ["cross_entropy_forward", "cross_entropy_backward"],
    "int8_matmul": ["int8_matmul"],
    "attention": [
        *("attention_forward", "attention_backward"),
        *("varlen_attention_forward", "varlen_attention_backward"),
    ],
    "convolution": ["causal_conv", "causal_conv_backward"],
    "delta_rule": ["gated_delta_rule", "gated_delta_rule_backward"],
}
PLAIN_OPS = [op for names in _OPS.values() for op in names]


@hookimpl
def ds_contracts() -> list[OpOffer]:
    plain = [
        OpOffer(name=op, load=f"ds_models.ops.{module}:{op.upper()}")
        for module, names in _OPS.items()
        for op in names
    ]
    return plain + [
        OpOffer(name=op, format=name, load=f"ds_models.ops.quantized:{op}_{name}")
        for name, format in FORMATS.items()
        for op in format.ops
    ]


@hookimpl
def ds_commands() -> list[Command]:
    summary = "list the families of language models that are fused, and what each supports"
    return [Command(name="models", help=summary, load="ds_models._listing:main")]
