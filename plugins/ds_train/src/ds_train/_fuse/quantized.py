"""Quantized layers with their LoRA adapters, as one function for all that share an input."""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from ds_models.formats import lora
from ds_models.formats.matrices import Quantized, add_gradient, add_products
from ds_models.formats.modules import QuantizedLinear
from ds_models.ops.backward import GATED_BACKWARD
from ds_models.ops.rowwise import GATED_ACTIVATION
from ds_train._fuse.stock import can_be_skipped, has_hooks, product_dtype, suits_kernels
from ds_train._fuse.tracing import first_order

_MOST_AT_ONCE = 3  # matrices that `add_linear` takes


class _Layer(NamedTuple):
    matrix: Quantized
    bias: Tensor | None
    factors: lora.Factors | None


def is_quantized(module: Any) -> bool:
    is_so = isinstance(getattr(module, "base_layer", module), QuantizedLinear)
    return is_so and not torch.compiler.is_compiling()


def _read(module: Any) -> _Layer | None:
    """None if calling the module would do anything more."""
    base, factors = getattr(module, "base_layer", module), None
    if not (is_quantized(module) and can_be_skipped(base)) or base.factors("weight"):
        return None
    if base is not module:
        if not lora.is_lora(module, "Linear") or has_hooks(module) or "forward" in vars(module):
            return None
        for name in lora.active_names(module):
            parts = [each[name] for each in (module.lora_dropout, module.lora_A, module.lora_B)]
            is_idle = type(parts[0]) is nn.Identity or (
                type(parts[0]) is nn.Dropout and not parts[0].training
            )
            if factors or not (is_idle and all(map(can_be_skipped, parts))):
                return None
            if not (factors := lora.factors_of(module, name)) or not suits_kernels(*factors[:2]):
                return None
    matrix = base.whole()
    return matrix and _Layer(matrix, base.bias, factors)


def project(x: Tensor, modules: Sequence[Any]) -> list[Tensor]:
    """What each of the linear modules gives."""
    read = {module: _read(module) for module in modules if is_quantized(module)}
    fused = {module: layer for module, layer in read.items() if layer and suits_kernels(x)}
    formats = {layer.matrix.format for layer in fused.values()}
    if len(formats) != 1 or len(fused) > _MOST_AT_ONCE:
        return [module(x) for module in modules]
    results = dict(zip(fused, _apply(x, None, None, list(fused.values())), strict=True))
    return [results[module] if module in results else module(x) for module in modules]


def project_gated(gate: Tensor, up: Tensor, activation: str, module: Any) -> Tensor | None:
    """The module's result for the gated activation, which is not saved. None if it is not fused."""
    layer = _read(module)
    return None if layer is None else _apply(gate, up, activation, [layer])[0]


def _apply(
    x: Tensor, up: Tensor | None, activation: str | None, layers: list[_Layer]
) -> list[Tensor]:
    dtype = product_dtype(x)
    factors = [each for layer in layers if layer.factors for each in layer.factors[:2]]
    inputs = (None if each is None else each.flatten(0, -2).to(dtype) for each in (x, up))
    with torch.autocast(x.device.type, enabled=False):
        outs = Projections.apply(*inputs, activation, layers, *factors)
    biased = (
        o if b is None else o + b.to(dtype) for o, (_, b, _) in zip(outs, layers, strict=True)
    )
    return [out.unflatten(0, x.shape[:-1]) for out in biased]


class Projections(Function):
    """`factors` has A and then B for each layer with an adapter. The A's make one product."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        activation: str,
        layers: list[_Layer],
        *factors: Tensor,
    ) -> Any:
        ctx.activation, ctx.matrices = activation, [layer.matrix for layer in layers]
        ctx.scales = {n: layer.factors.scale for n, layer in enumerate(layers) if layer.factors}
        inputs, low, outs = x if up is None else GATED_ACTIVATION(x, up, activation), None, {}
        if factors:
            low = inputs @ _stacked(factors, ctx.scales, x.dtype).T
            parts = low.split([len(a) for a in factors[::2]], 1)
            for index, part, b in zip(ctx.scales, parts, factors[1::2], strict=True):
                outs[index] = part @ b.to(x.dtype).T
        totals = [
            outs[n] if n in outs else x.new_zeros(len(x), matrix.outputs)
            for n, matrix in enumerate(ctx.matrices)
        ]
        add_products(inputs, ctx.matrices, totals)
        ctx.save_for_backward(x if factors or up is not None else None, up, low, *factors)
        return tuple(totals)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, up, low, *factors = ctx.saved_tensors
        grads, dtype = tuple(grad.contiguous() for grad in grads), grads[0].dtype
        ranks, grad_up = [len(a) for a in factors[::2]], None
        with torch.autocast(grads[0].device.type, enabled=False):
            if factors:
                pairs = zip(ctx.scales, factors[1::2], strict=True)
                grad_low = torch.cat([grads[index] @ b.to(dtype) for index, b in pairs], 1)
                grad_x = grad_low @ _stacked(factors, ctx.scales, dtype)
            else:
                grad_x = grads[0].new_zeros(len(grads[0]), ctx.matrices[0].inputs)
            if any(ctx.needs_input_grad[:2]):
                for grad, matrix in zip(grads, ctx.matrices, strict=True):
                    add_gradient(grad, matrix, grad_x)
            if up is not None:
                grad_x, grad_up, x = GATED_BACKWARD(grad_x, x, up, ctx.activation)
            found = []
            if factors:
                each = ctx.scales.items(), (grad_low.T @ x).split(ranks), low.split(ranks, 1)
                for (index, scale), grad_a, part in zip(*each, strict=True):
                    found += [grad_a * scale, grads[index].T @ part]
        return grad_x, grad_up, None, None, *found


def _stacked(factors: Sequence[Tensor], scales: dict[int, float], dtype: torch.dtype) -> Tensor:
    pairs = zip(factors[::2], scales.values(), strict=True)
    return torch.cat([a * scale for a, scale in pairs]).to(dtype)


class Projecting:
    """Stands for a module in its own code. The first call of a `shared` layer runs them all."""

    def __init__(self, module: nn.Module, shared: Sequence[str]) -> None:
        self._module, self._waiting = module, dict[str, tuple[Tensor, Tensor]]()
        self._shared = [name for name in shared if is_quantized(getattr(module, name, None))]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return functools.partial(self._call, name) if is_quantized(value) else value

    def _call(self, name: str, x: Tensor) -> Tensor:
        if name not in self._waiting or self._waiting[name][0] is not x:
            names = self._shared if name in self._shared else [name]
            results = project(x, [getattr(self._module, each) for each in names])
            self._waiting |= {each: (x, y) for each, y in zip(names, results, strict=True)}
        return self._waiting.pop(name)[1]
