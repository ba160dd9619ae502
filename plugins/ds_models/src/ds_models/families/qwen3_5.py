"""Qwen3.5, most of whose layers are a gated delta rule."""

from ds_models.family import Family
from ds_models.parts import DeltaRule

FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5TextModel",
    module="transformers.models.qwen3_5.modeling_qwen3_5",
    wrappers=("qwen3_5",),
    miniature=lambda config: {
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 6},
    },
    norm_offset=1.0,
    norm_keeps_dtype=True,
    recurrent=DeltaRule(),
    qk_norms="each head",
    attention_gate="q_proj",
)
