"""Qwen3.5's mixtures of experts, which have a shared expert too."""

from dataclasses import replace

from ds_models.families import qwen3_5
from ds_models.parts import Experts

FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    base="Qwen3_5MoeTextModel",
    module="transformers.models.qwen3_5_moe.modeling_qwen3_5_moe",
    wrappers=("qwen3_5_moe",),
    fixed={"output_router_logits": False},
    experts=Experts(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate"),
)
