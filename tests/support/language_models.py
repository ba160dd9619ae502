"""Random decoders in which every weight matters, and a comparison with transformers."""

import copy
from functools import partial

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BloomConfig,
    BloomForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
)

DECODER_OPS = (
    *("linear", "layer_norm", "add_layer_norm", "bias_gelu", "add_rms_norm", "gated_activation"),
    *("rotate_and_store", "paged_attention", "top_k_routing", "gated_experts"),
    *("sigmoid_gate", "causal_conv", "gated_delta_rule"),
)
WORDS = 211
COMMON = {"vocab_size": WORDS, "eos_token_id": None, "bos_token_id": 1, "pad_token_id": 0}


def _shaken(kind, config):
    """transformers starts biases at 0 and norms at 1, which would hide their misuse."""
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, param in model.named_parameters():
        if param.ndim == 1:
            param.data.normal_(name.endswith("weight"), 0.2)
        else:
            param.data.normal_(0, config.get_text_config().hidden_size ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.normal_(1, 0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            module.weight.data.normal_(0, 0.5)
        if hasattr(module, "A_log"):  # from a long memory to a short one
            module.A_log.data.copy_(torch.linspace(-4, 1, len(module.A_log)))
    return model


def bloom(heads=6, width=8, layers=2, **options):
    shape = {"hidden_size": heads * width, "n_head": heads, "n_layer": layers}
    return _shaken(BloomForCausalLM, BloomConfig(**shape, **COMMON, **options))


def gpt2(heads=5, width=8, layers=2, **options):
    shape = {"n_embd": heads * width, "n_head": heads, "n_layer": layers, "n_positions": 256}
    return _shaken(GPT2LMHeadModel, GPT2Config(**shape, **COMMON, **options))


_SIZES = {
    **{"hidden_size": 42, "intermediate_size": 53, "num_hidden_layers": 2, "rms_norm_eps": 0.01},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10},
}
_MIXED_LAYERS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_LAYERS = {
    **{"num_hidden_layers": 3, "attention_bias": True, "partial_rotary_factor": 0.6},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 7, "linear_value_head_dim": 5},
}
FAMILIES = {  # each with what sets it apart switched on
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **_MIXED_LAYERS},
    "qwen3": {"use_sliding_window": True, "attention_bias": True, **_MIXED_LAYERS},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.6},
    "gemma3_text": {"query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0, **_MIXED_LAYERS},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 6},
    "qwen3_moe": {
        **{"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19},
        **{"mlp_only_layers": [0], "norm_topk_prob": False},
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **_MIXED_LAYERS},
    "granite": {
        **{"embedding_multiplier": 3.5, "residual_multiplier": 0.22, "logits_scaling": 1.7},
        **{"attention_multiplier": 0.45, "attention_bias": True, "mlp_bias": True},
    },
    "olmo2": {"attention_bias": True},
    "olmo3": _MIXED_LAYERS,
    "ministral3": {
        "sliding_window": 5,
        "max_position_embeddings": 512,
        "rope_parameters": {
            **{"rope_type": "yarn", "rope_theta": 100.0, "factor": 128.0},
            **{"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.3},
        },
    },
    "qwen3_5_text": _DELTA_LAYERS,
    "qwen3_5_moe_text": {
        **{"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19},
        **{"shared_expert_intermediate_size": 23, "linear_conv_kernel_dim": 2, **_DELTA_LAYERS},
    },
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        **{"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        **{"vocab_size_per_layer_input": WORDS, "hidden_size_per_layer_input": 9},
        **{"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 19},
        **{"enable_moe_block": True, "final_logit_softcapping": 3.0, "attention_bias": True},
    },
    "lfm2": {
        **{"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
        **{"norm_eps": 0.01, "block_multiple_of": 7},
    },
    "lfm3": {
        **{"num_hidden_layers": 3, "layer_types": ["sliding_attention", "conv", "full_attention"]},
        **{"sliding_window": 4, "attention_bias": True, "head_dim": 12},
    },
}
RECURRENT = ("qwen3_5_text", "qwen3_5_moe_text", "lfm2", "lfm3")


def _settings(family):
    return copy.deepcopy(_SIZES | COMMON | FAMILIES.get(family, {}))


_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 42, "num_position_embeddings": 16}
TOWERS = {  # with the text model that each holds
    "gemma3": ("gemma3_text", _TOWER),
    "mistral3": ("ministral3", _TOWER),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "lfm2_vl": ("lfm2", _TOWER),
    "lfm3_vl": ("lfm3", _TOWER | {"num_key_value_heads": 2, "layer_types": ["conv"]}),
}


def with_a_tower(kind):
    """A model as it is published. Token 5 stands for a part of an image."""
    text, tower = TOWERS[kind]
    config = AutoConfig.for_model(
        kind,
        text_config={"model_type": text, **_settings(text)},
        vision_config=dict(tower),
        **{f"image_token_{'index' if kind in ('gemma3', 'mistral3') else 'id'}": 5},
        **{"mm_tokens_per_image": 4, "projector_hidden_size": 8, "video_token_id": 4},
    )
    build = partial(AutoModelForImageTextToText.from_config, experts_implementation="eager")
    return _shaken(build, config)


def decoder(family="llama", **options):
    """A Llama-like model in odd sizes."""
    config = AutoConfig.for_model(family, **_settings(family) | options)
    # torch's grouped product, the default for experts, takes only aligned sizes.
    return _shaken(
        partial(AutoModelForCausalLM.from_config, experts_implementation="eager"), config
    )


def words(*shape):
    return torch.randint(1, WORDS, shape, generator=torch.Generator().manual_seed(sum(shape)))


def padded_batch(length=9):
    """Rows that are whole, padded on the left, padded on the right, and nothing but padding."""
    mask = torch.ones(4, length, dtype=torch.long)
    mask[1, :4] = mask[2, -4:] = mask[3] = 0
    return words(4, length), mask


def error(ours, theirs):
    return ((ours.cpu().double() - theirs).norm() / theirs.double().norm()).item()


@torch.no_grad()
def check_stepwise(ours, theirs, tolerance=1e-5):
    """A prompt, two more tokens and then single ones, against one pass of the plain model."""
    ids, mask = padded_batch()
    ids = ids.clamp(min=6)  # the others may stand for images
    expected = theirs(ids, attention_mask=mask).logits
    cache, pieces = None, []
    for start, end in [(0, 5), (5, 7), (7, 8), (8, 9)]:
        output = ours(ids[:, start:end], attention_mask=mask[:, :end], cache=cache)
        cache = output.cache
        pieces.append(output.logits.cpu())
    logits, sees_a_token = torch.cat(pieces, dim=1), mask.cumsum(1) > 0
    if theirs.config.get_text_config().model_type in RECURRENT:  # whose states pass over padding
        sees_a_token = mask > 0
    assert logits.isfinite().all()
    assert error(logits[sees_a_token], expected[sees_a_token]) < tolerance
