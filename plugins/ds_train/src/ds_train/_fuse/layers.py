"""Fused forwards for norms, MLPs and attention.

They call the linear layers as modules, so adapters and hooks on those work as ever.
"""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ds_train import _internals
from ds_train._fuse.functions import Attention, Gate, RmsNorm, Rotation
from ds_train._fuse.stock import (
    FusedMethod,
    can_be_skipped,
    has_hooks,
    is_bare_linear,
    product_dtype,
    suits_kernels,
)

_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
_ACTIVATIONS = {  # the ops' name for each class that they compute
    **{type(ACT2FN[name]): "silu" for name in ("silu", "swish")},
    **{type(ACT2FN[name]): "gelu_tanh" for name in _GELUS},
}
# Arguments that would change what torch's attention computes
_ATTENTION_OPTIONS = ("softcap", "position_bias", "past_key_values")


class FusedNorm(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        (x,), weight = (*args, *kwargs.values()), module.weight
        if not suits_kernels(x, weight):
            return None
        result: Tensor
        if hasattr(module, "variance_epsilon"):
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
            result = RmsNorm.apply(x, weight, module.variance_epsilon, 0.0)
        else:  # Gemma's
            result = RmsNorm.apply(x, weight, module.eps, 1.0)
        return result


class FusedMlp(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        (x,), is_stacked = (*args, *kwargs.values()), hasattr(module, "gate_up_proj")
        function = module.activation_fn if is_stacked else module.act_fn
        activation, down = _ACTIVATIONS.get(type(function)), module.down_proj
        if activation is None or not can_be_skipped(function):
            return None
        if is_stacked:
            gate, up = module.gate_up_proj(x).chunk(2, dim=-1)
        else:
            gate, up = module.gate_proj(x), module.up_proj(x)
        if not suits_kernels(gate, up) or gate.dtype != up.dtype:
            return down(function(gate) * up)
        if is_bare_linear(down) and product_dtype(down.weight) == gate.dtype:
            return Gate.apply(gate, up, activation, down.weight.to(gate.dtype))
        return down(Gate.apply(gate, up, activation, None))


class FusedAttention(FusedMethod):
    def run(
        self,
        module: Any,
        /,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None] | None:
        cos, sin = position_embeddings
        if not suits_kernels(hidden_states, cos, sin) or cos.requires_grad or sin.requires_grad:
            return None
        if any(kwargs.get(name) is not None for name in _ATTENTION_OPTIONS):
            return None
        query, key, value = _project(module, hidden_states)
        query, key = Rotation.apply(query, cos, sin), Rotation.apply(key, cos, sin)
        keys, values = key.transpose(1, 2), value.transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(
                keys.to(values.dtype), values, module.layer_idx, kwargs=kwargs
            )

        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            _internals.attention_implementation(module.config),
            sys.modules[type(module).__module__].eager_attention_forward,
        )
        dropout, weights = module.attention_dropout if module.training else 0.0, None
        is_causal = module.is_causal and kwargs.get("is_causal") is not False
        is_plain = attend is sdpa_attention_forward and is_causal and not dropout
        if is_plain and query.is_cpu and _is_whole(keys, key, cache) and _fits(attention_mask, key):
            dtype = product_dtype(value)
            inputs = query.to(dtype), key.to(dtype), value.to(dtype)
            out = Attention.apply(*inputs, module.scaling, _for_kernel(attention_mask))
        else:
            if hasattr(module, "sliding_window") or hasattr(module.config, "sliding_window"):
                owner = module if hasattr(module, "sliding_window") else module.config
                kwargs = {**kwargs, "sliding_window": owner.sliding_window}
            inputs = query.transpose(1, 2).to(values.dtype), keys.to(values.dtype), values
            out, weights = attend(
                module, *inputs, attention_mask, dropout=dropout, scaling=module.scaling, **kwargs
            )
        return module.o_proj(out.reshape(*hidden_states.shape[:-1], -1)), weights


def _project(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, as [batch, token, head, element]."""
    shape = (*x.shape[:-1], -1, module.head_dim)
    if hasattr(module, "qkv_proj"):
        counts = [module.config.num_attention_heads, *[module.num_key_value_heads] * 2]
        query, key, value = module.qkv_proj(x).view(shape).split(counts, dim=2)
        return query, key, value.contiguous()  # a saved view would keep all three alive
    query, key = module.q_proj(x).view(shape), module.k_proj(x).view(shape)
    if hasattr(module, "is_sliding") and not (
        _is_quiet(module.q_norm) and _is_quiet(module.k_norm)
    ):
        # Gemma gives its norms the heads before the tokens, which a hook could tell.
        query = module.q_norm(query.transpose(1, 2)).transpose(1, 2)
        key = module.k_norm(key.transpose(1, 2)).transpose(1, 2)
    elif hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    return query, key, module.v_proj(x).view(shape)


def _is_quiet(norm: Any) -> bool:
    return isinstance(vars(norm).get("forward"), FusedNorm) and not has_hooks(norm)


def _is_whole(cached: Tensor, key: Tensor, cache: Any) -> bool:
    """Whether this call's keys are all that there are, and the cache has left them as they were."""
    return cache is None or (type(cache) is DynamicCache and cached.shape[2] == key.shape[1])


def _fits(mask: Any, key: Tensor) -> bool:
    """transformers makes such masks for padding, windows and packed sequences."""
    batch, tokens = key.shape[:2]
    return mask is None or (
        isinstance(mask, Tensor)
        and mask.dtype == torch.bool
        and mask.shape in ((1, 1, tokens, tokens), (batch, 1, tokens, tokens))
    )


def _for_kernel(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    return mask[:, 0] if mask.stride(0) else mask[:1, 0]
