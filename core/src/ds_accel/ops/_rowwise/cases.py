"""Cases for the layer norm, GELU, residual and linear ops, against their formulas in float64."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from ds_accel.conformance import Guards, require, require_close
from ds_accel.contracts import kernel_for

_SHAPES = ((1, 1), (3, 67), (2, 1024), (9, 4099))
# Rows, outputs and inputs: on both sides of where a kernel may change its method or its tiles
_PRODUCTS = (
    *((1, 1, 1), (1, 131, 1031), (2, 7, 33), (3, 50, 64), (4, 13, 100), (7, 25, 70)),
    *((13, 1, 300), (30, 203, 515), (131, 40, 17)),
)


def _normed(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x.double() - x.double().mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + eps).sqrt() * weight + bias


def _layer_norm(mean: float, device: torch.device, dtype: torch.dtype) -> None:
    for index, shape in enumerate(_SHAPES):
        guards, x = (
            Guards(device),
            (torch.randn(shape) + mean).to((dtype, torch.float32)[index % 2]),
        )
        weight, bias = torch.randn(2, shape[1]).to(dtype)
        *inputs, out = guards.shaped(x, weight, bias, torch.zeros(shape, dtype=dtype))
        kernel_for("layer_norm", device, dtype)(*inputs, 0.01, out)
        require_close(out, _normed(x, weight, bias, 0.01), f"width {shape[1]}", 1e-5 + mean * 1e-6)
        guards.check()


def _residual(then_norm: bool, device: torch.device, dtype: torch.dtype) -> None:
    for shape in _SHAPES:
        guards, x, before = Guards(device), torch.randn(shape).to(dtype), torch.randn(shape)
        x_bias, weight, bias = torch.randn(3, shape[1]).to(dtype)
        summands, total = guards.shaped(x, x_bias, before), x.double() + x_bias + before
        if then_norm:
            *scaling, out = guards.shaped(weight, bias, torch.zeros_like(x))
            kernel_for("add_layer_norm", device, dtype)(*summands, *scaling, 0.01, out)
            require_close(out, _normed(total, weight, bias, 0.01), f"width {shape[1]}")
        else:
            kernel_for("bias_residual", device, dtype)(*summands)
        require_close(summands[2], total, f"the residual of width {shape[1]}")
        guards.check()


def _gelu(device: torch.device, dtype: torch.dtype) -> None:
    for shape in _SHAPES:
        guards, x = Guards(device), (3 * torch.randn(shape)).to(dtype)
        total = x.double() + (bias := torch.randn(shape[1]).to(dtype))
        kernel_for("bias_gelu", device, dtype)(*(placed := guards.shaped(x, bias)))
        exact = total / 2 * (1 + (math.sqrt(2 / math.pi) * (total + 0.044715 * total**3)).tanh())
        require_close(placed[0], exact, f"width {shape[1]}", 2e-6)
        guards.check()


def _gelu_extremes(device: torch.device, dtype: torch.dtype) -> None:
    x = torch.tensor([[-32768, -64, 0, 64, 32768, math.nan]], dtype=dtype, device=device)
    kernel_for("bias_gelu", device, dtype)(x, torch.zeros_like(x[0]))
    found = x[0].cpu().double()
    exact = torch.tensor([0, 0, 0, 64, 32768])
    require((found[:5] - exact).abs().max() < 1e-20 and found[5].isnan(), f"it gave {found}")


def _linear(device: torch.device, dtype: torch.dtype) -> None:
    for rows, outputs, inputs in _PRODUCTS:
        guards = Guards(device)
        x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
        placed = guards.shaped(x, weight, torch.full((rows, outputs), math.nan, dtype=dtype))
        kernel_for("linear", device, dtype)(*placed)
        require_close(placed[2], x.double() @ weight.double().T, f"{rows} x {outputs} x {inputs}")
        guards.check()


LAYER_NORM = {"widths": partial(_layer_norm, 0), "a large mean": partial(_layer_norm, 200)}
ADD_LAYER_NORM = {"widths": partial(_residual, True)}
BIAS_GELU = {"widths": _gelu, "extremes": _gelu_extremes}
BIAS_RESIDUAL = {"widths": partial(_residual, False)}
LINEAR = {"shapes": _linear}
