"""Fused forwards for norms, MLPs, experts and attention.

They call float linear layers as modules, so adapters and hooks on those work as ever.
"""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ds_accel
from ds_accel import DsAccelError
from ds_models import stock
from ds_models.ops.attention import mask_from
from ds_models.ops.experts import by_expert
from ds_train import _internals
from ds_train._fuse import int8, quantized, varlen
from ds_train._fuse.functions import Attention, Gate, RmsNorm, Rotation, gated_linear, linear
from ds_train._fuse.stock import (
    FusedMethod,
    can_be_skipped,
    has_kernels,
    is_bare_linear,
    product_dtype,
    suits_kernels,
)

_REGISTERED = AttentionInterface()
_TORCH_ATTENTION = torch.nn.functional.scaled_dot_product_attention


class FusedNorm(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        (x,) = (*args, *kwargs.values())
        weight = module.weight if getattr(module, "with_scale", True) else x.new_ones(x.shape[-1])
        dtype = torch.promote_types(x.dtype, weight.dtype)
        if not (suits_kernels(x, weight) and has_kernels("norm", x.device, dtype)):
            return None
        eps = getattr(module, stock.eps_name(module))
        # Gemma's heads come before the tokens, but do not lie that way in memory.
        order = (1, 2) if x.ndim == 4 and not x.is_contiguous() else (0, 0)
        inputs = x.transpose(*order).to(dtype), weight.to(dtype)
        result: Tensor = RmsNorm.apply(*inputs, eps, self.family.norm_offset).transpose(*order)
        return result.to(x.dtype) if self.family.norm_keeps_dtype else result


class FusedMlp(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        (x,), family = (*args, *kwargs.values()), self.family
        function = getattr(module, family.activation) if family.activation else silu
        down = getattr(module, family.down)
        if not (activation := _activation(function, x)):
            return None
        projected = quantized.project(x, [getattr(module, name) for name in family.up])
        gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
        if not suits_kernels(gate, up) or gate.dtype != up.dtype:
            return down(function(gate) * up)
        return gate_and_project(gate, up, activation, down)


def gate_and_project(gate: Tensor, up: Tensor, activation: str, down: Any) -> Any:
    if quantized.is_quantized(down):
        result = quantized.project_gated(gate, up, activation, down)
        if result is not None:
            return result
    elif is_bare_linear(down) and product_dtype(down.weight) == gate.dtype:
        return gated_linear(gate, up, activation, down.weight, int8.is_used_by(down))
    return down(Gate.apply(gate, up, activation, None, False))


class FusedExperts(FusedMethod):
    """Each expert's tokens go through a fused MLP of their own."""

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if torch.compiler.is_compiling() or ds_accel.get_accelerator().supports_grouped_mm():
            return None
        x, chosen, shares = (*args, *kwargs.values())
        implementation = getattr(module.config, stock.IMPLEMENTATIONS["experts"], None)
        activation = stock.is_plain("experts", implementation) and _activation(module.act_fn, x)
        gate_up, down = module.gate_up_proj, module.down_proj  # with an adapter, these are computed
        if not (activation and x.numel() and suits_kernels(x, gate_up, down)):
            return None
        halves, downs = gate_up.reshape(2 * len(down), -1, x.shape[1]).unbind(), down.unbind()

        in_int8 = int8.is_used_by(module)

        def mlp(tokens: Tensor, expert: int) -> Any:
            own = halves[2 * expert : 2 * expert + 2]
            gate, up = (linear(tokens, half, in_int8) for half in own)
            return gated_linear(gate, up, activation, downs[expert], in_int8)

        return by_expert(x, chosen, shares, mlp)


def _activation(function: Any, x: Tensor) -> str | None:
    is_served = suits_kernels(x) and has_kernels("gate", x.device, product_dtype(x))
    if function is silu:
        return "silu" if is_served else None
    return stock.activation_of(function) if is_served and can_be_skipped(function) else None


class FusedAttention(FusedMethod):
    """The family's own code, which finds our rotation and our attention under its usual names."""

    def learn(self, kind: Any) -> None:
        super().learn(kind)
        own = inspect.unwrap(kind.forward)
        interface = AttentionInterface()  # what is set on an instance holds for it alone
        interface["sdpa"] = functools.partial(_attend, self.family)
        names = {name: value for name, value in own.__globals__.items() if name != "__name__"}
        names["ALL_ATTENTION_FUNCTIONS"] = interface
        if rotate := names.get("apply_rotary_pos_emb"):
            takes_one = [*inspect.signature(rotate).parameters][1] == "cos"
            ours = _rotate_one if takes_one else _rotate
            names["apply_rotary_pos_emb"] = functools.partial(ours, rotate)
        self.learned = types.FunctionType(
            own.__code__, names, None, own.__defaults__, own.__closure__
        )
        self.learned.__kwdefaults__ = own.__kwdefaults__

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:  # a decorator of the class's own forward renames it
            return None
        shares_keys = hasattr(module, "is_kv_shared_layer") and module.config.num_kv_shared_layers
        if shares_keys and _internals.is_inside_custom_function():
            raise DsAccelError(
                "reentrant checkpointing would drop the gradients of keys and values that layers "
                "share; give it use_reentrant=False"
            )
        if quantized.is_quantized(getattr(module, self.family.o_proj)):
            module = quantized.Projecting(module, self.family.qkv)
        return self.learned(module, *args, **kwargs)


def _rotate(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Queries and keys are [batch, head, token, element]."""
    if not (suits_kernels(query) and _rotates(key, cos, sin)):
        return own(query, key, cos, sin)
    return [Rotation.apply(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key)]


def _rotate_one(own: Any, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    is_served = unsqueeze_dim == 2 and _rotates(x, cos, sin)  # so the tokens come before the heads
    return Rotation.apply(x, cos, sin) if is_served else own(x, cos, sin, unsqueeze_dim)


def _rotates(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    is_served = suits_kernels(x, cos, sin) and has_kernels("rotation", x.device, x.dtype)
    return is_served and not (cos.requires_grad or sin.requires_grad)


def _attend(
    family: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> Any:
    (batch, _, tokens, head_dim), dtype = query.shape, product_dtype(value)
    is_plain = (
        _REGISTERED["sdpa"] is sdpa_attention_forward
        and torch.nn.functional.scaled_dot_product_attention is _TORCH_ATTENTION
        and key.shape[2] == tokens  # so the cache held nothing
        and not options.get("dropout")
        and all(options.get(name) is None for name in ("softcap", "position_bias"))
        and suits_kernels(query, key, value)
    )
    visible = varlen.first_keys_in(mask, module, family)
    if visible is None or not (is_plain and has_kernels("varlen attention", query.device, dtype)):
        mask = mask if visible is None else mask_from(visible)[:, None]
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        # transformers makes such masks for padding, windows and packed sequences.
        shapes = (1, 1, tokens, tokens), (batch, 1, tokens, tokens)
        is_dense = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape in shapes
        is_plain = is_plain and (is_causal if mask is None else is_dense)
        if not (is_plain and has_kernels("attention", query.device, dtype)):
            return _REGISTERED["sdpa"](module, query, key, value, mask, **options)
        visible = None if mask is None else mask[:, 0] if mask.stride(0) else mask[:1, 0]
    # A saved view of a stacked projection would keep all three parts alive.
    inputs = [x.transpose(1, 2).to(dtype).contiguous() for x in (query, key, value)]
    scale = head_dim**-0.5 if options.get("scaling") is None else options["scaling"]
    return Attention.apply(*inputs, scale, visible), None
