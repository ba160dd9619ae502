"""Fused forwards for the layers that have a state in place of attention."""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_models import stock
from ds_models.ops.convolution import MAX_WIDTH
from ds_models.ops.delta_rule import MAX_KEY_DIM
from ds_train._fuse.functions import RmsNorm
from ds_train._fuse.layers import gate_and_project
from ds_train._fuse.quantized import project
from ds_train._fuse.recurrent_functions import CausalConv, GatedDeltaRule
from ds_train._fuse.stock import (
    FusedMethod,
    can_be_skipped,
    has_kernels,
    product_dtype,
    suits_kernels,
)

STARTS = "sequence_starts"  # a keyword that travels with a packed pass: places in its flat tokens


class _Tokens(NamedTuple):
    """A batch as the ops take it: flat, and without its padding."""

    shape: tuple[int, int]
    starts: Tensor
    rows: Tensor | None

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, starts: Tensor | None) -> _Tokens:
        batch, length, _ = x.shape
        if starts is None:
            starts = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
        if mask is None:
            return cls((batch, length), starts, None)
        real = mask.flatten() != 0
        return cls((batch, length), pad(real.cumsum(0), (1, 0))[starts].int(), real.nonzero()[:, 0])

    def flat(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.rows is None else x.flatten(0, 1)[self.rows]

    def batched(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:]).index_copy(0, self.rows, x)
        return torch.unflatten(x, 0, self.shape)


class FusedRecurrence(FusedMethod):
    """Packed sequences stay apart even where the module's own code runs."""

    def own(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (starts := kwargs.pop(STARTS, None)) is None:
            return super().own(module, *args, **kwargs)
        given = stock.by_name(module, args, kwargs)
        x, forward = given["hidden_states"], type(module).forward
        pieces = (x.flatten(0, 1)[None, a:b] for a, b in itertools.pairwise(starts.tolist()))
        return torch.cat([forward(module, piece) for piece in pieces], 1).view(x.shape)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        given = stock.by_name(module, args, kwargs)
        x, mask, cache = (given.get(name) for name in ("hidden_states", "attention_mask", "cache"))
        conv = getattr(module, self.family.recurrent.conv)
        if not (
            isinstance(x, Tensor)
            and x.numel()
            and suits_kernels(x, conv.weight)
            and conv.weight.shape[2] <= MAX_WIDTH
            and has_kernels("convolution", x.device, product_dtype(x))
            and not given.keys() & {"cache_params", "past_key_values"}  # which a decorator renames
            and (cache is None or _is_empty(cache, module.layer_idx))
            and self.takes(module, x)
        ):
            return None
        return self.mix(module, x, _Tokens.of(x, mask, given.get(STARTS)), cache)

    def takes(self, module: Any, x: Tensor) -> bool:
        return True

    def mix(self, module: Any, x: Tensor, tokens: _Tokens, cache: Any) -> Tensor:
        raise NotImplementedError

    def convolve(
        self, module: Any, x: Tensor, tokens: _Tokens, cache: Any, activated: bool
    ) -> Tensor:
        """It takes a batch, and gives flat tokens."""
        conv, flat = getattr(module, self.family.recurrent.conv), tokens.flat(x)
        if cache is not None:
            inputs, width = tokens.batched(flat).mT, conv.weight.shape[2]
            cache.update_conv_state(inputs, module.layer_idx, conv_kernel_size=width)
        weight, bias = conv.weight[:, 0].to(x.dtype), conv.bias
        bias = None if bias is None else bias.to(x.dtype)
        return CausalConv.apply(flat, weight, bias, activated, tokens.starts)  # type: ignore[no-any-return]


def _is_empty(cache: Any, layer: int) -> bool:
    return not (cache.has_previous_state(layer, 0) or cache.is_recording_past(layer))


class FusedShortConv(FusedRecurrence):
    def mix(self, module: Any, x: Tensor, tokens: _Tokens, cache: Any) -> Tensor:
        names = self.family.recurrent
        before, after, x = project(x, [getattr(module, names.in_proj)])[0].chunk(3, -1)
        mixed = tokens.batched(self.convolve(module, before * x, tokens, cache, activated=False))
        return project(after * mixed, [getattr(module, names.out_proj)])[0]


class FusedDeltaRule(FusedRecurrence):
    def takes(self, module: Any, x: Tensor) -> bool:
        return (
            module.activation in ("silu", "swish")
            and module.head_k_dim <= MAX_KEY_DIM
            and suits_kernels(module.A_log, module.dt_bias)
            and all(has_kernels(part, x.device, product_dtype(x)) for part in _DELTA_PARTS)
        )

    def mix(self, module: Any, x: Tensor, tokens: _Tokens, cache: Any) -> Tensor:
        names = self.family.recurrent
        layers = [getattr(module, n) for n in (names.qkv, names.gate, names.beta, names.decay)]
        qkv, gate, b, a = project(x, layers)
        qkv = self.convolve(module, qkv, tokens, cache, activated=True)
        mixed, states = GatedDeltaRule.apply(
            qkv,
            *(tokens.flat(each).to(qkv.dtype) for each in (a, b)),
            *(module.A_log.float(), module.dt_bias.float(), tokens.starts),
            [module.num_k_heads, module.head_k_dim, module.head_v_dim],
            cache is not None,
        )
        if cache is not None:
            cache.update_recurrent_state(states, module.layer_idx)
        mixed, norm = tokens.batched(mixed), getattr(module, names.norm)
        out_proj = getattr(module, names.out_proj)
        if not (can_be_skipped(norm) and norm.activation == "silu" and suits_kernels(norm.weight)):
            gated = norm(mixed.flatten(0, 2), gate.reshape(-1, module.head_v_dim))
            return out_proj(gated.view(gate.shape))  # type: ignore[no-any-return]
        dtype = torch.promote_types(mixed.dtype, norm.weight.dtype)
        normed = RmsNorm.apply(mixed.to(dtype), norm.weight.to(dtype), norm.variance_epsilon, 0.0)
        return gate_and_project(gate, normed.flatten(2).to(gate.dtype), "silu", out_proj)  # type: ignore[no-any-return]


_DELTA_PARTS = ("delta rule", "norm", "gate")
