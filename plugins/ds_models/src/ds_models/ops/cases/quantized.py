"""Conformance cases for the ops on int8 and int4 weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_accel.conformance import Case, Guards, require
from ds_accel.contracts import op_named
from ds_models.formats import FORMATS
from ds_models.formats.panels import GROUP, PANEL_ROWS, dequantize, quantize_panels, rotated

_Check = Callable[[torch.device, torch.dtype], None]


def _by_group(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[1] % GROUP)).reshape(len(x), -1, GROUP)


def _exact_in_8_bits(rows: int, inputs: int) -> Tensor:
    """Once rotated, each group has whole numbers that reach 127, so rounding changes nothing."""
    sizes = [min(GROUP, inputs - start) for start in range(0, inputs, GROUP)]
    counts = [functional.one_hot(torch.randint(size, (rows, 127)), GROUP).sum(1) for size in sizes]
    signs = rotated(torch.eye(GROUP))[torch.randint(GROUP, (rows, len(sizes)))]
    factors: Tensor = 2.0 ** torch.randint(-5, -1, (rows, len(sizes), 1))
    return (torch.stack(counts, 1) * signs * factors).flatten(1)[:, :inputs]


def _slack(dtype: torch.dtype) -> float:
    """For rounding the weights to it."""
    return max(1e-5, torch.finfo(dtype).eps / 2)


class _Cases:
    def __init__(self, format: str) -> None:
        self._format, self._bits = format, FORMATS[format].bits
        self.quantize: dict[str, _Check] = {
            "odd sizes": partial(self._fit, 37, 83),
            "whole panels and groups": partial(self._fit, 32, 96),
            "groups that are zero, tiny, huge, one-sided or not finite": self._odd_groups,
        }
        self.linear: dict[str, _Check] = {
            "one token": partial(self._product, 1, 150, 128),
            "two tokens, in odd sizes": partial(self._product, 2, 37, 83),
            "three tokens, and less than a panel and a group": partial(self._product, 3, 5, 7),
            "a small batch": partial(self._product, 13, 70, 40),
            "a prompt": partial(self._product, 137, 33, 64),
            "the extremes that would saturate 16 bits": self._extremes,
            "outliers, and rows that are zero or not finite": self._outliers,
        }
        self.add_linear: dict[str, _Check] = {
            "one matrix": partial(self._added, 1, 64, [48]),
            "three matrices, in odd sizes": partial(self._added, 131, 83, [37, 5, 16]),
        }
        self.linear_backward: dict[str, _Check] = {
            "less than a panel and a group": partial(self._backward, 1, 5, 7),
            "several scales along the outputs, in odd sizes": partial(self._backward, 11, 603, 70),
            "many tokens": partial(self._backward, 777, 20, 32),
            "outliers, and rows that are zero, tiny or not finite": self._odd_gradients,
        }
        self.embedding: dict[str, _Check] = {"rows that exist, and rows that do not": self._look_up}
        self.gated_experts: dict[str, _Check] = {
            "one token": partial(self._mix, 1, 2, 5, 64, 32, "silu", 4),
            "a prompt in odd sizes, with an index past the last expert": partial(
                self._mix, 21, 2, 3, 37, 19, "gelu_tanh", 3
            ),
        }

    def _empty(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        blocks = -(-len(weight) // PANEL_ROWS), -(-weight.shape[1] // GROUP)
        return (
            torch.zeros(*blocks, self._bits, PANEL_ROWS, 4, dtype=torch.uint8),
            torch.zeros(*blocks, PANEL_ROWS, dtype=torch.int16),
        )

    def _quantized(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = self._empty(weight)
        quantize_panels(weight, codes, scales)
        return codes, scales

    def _round_trip(self, weight: Tensor, device: torch.device) -> Tensor:
        guards = Guards(device)
        placed, codes, scales = guards.shaped(weight, *self._empty(weight))
        op_named(f"quantize[{self._format}]")(placed, codes=codes, scales=scales)
        guards.check()
        return dequantize(codes.cpu(), scales.cpu())[: len(weight), : weight.shape[1]].double()

    def _fit(self, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> None:
        weight = torch.randn(outputs, inputs).to(dtype)
        exact = _by_group(weight.double())
        # The usual way: the largest magnitude gets the last code.
        step = exact.abs().amax(-1, keepdim=True) / (2 ** (self._bits - 1) - 1)
        usual = ((exact / step).round() * step - exact).square().sum()
        ours = (self._round_trip(weight, device) - weight.double()).square().sum()
        allowed = 0.93 if self._bits == 8 else 0.65
        require(ours < allowed * usual, f"its error is {ours / usual:.2f} of an unfitted scale's")

    def _odd_groups(self, device: torch.device, dtype: torch.dtype) -> None:
        weight, info = torch.randn(8, 2 * GROUP), torch.finfo(dtype)
        weight[0], weight[1] = 0, weight[1] * max(1e-9, info.tiny)
        weight[2], weight[3], weight[4] = weight[2] * min(1e6, info.max / 8), -3, weight[4].abs()
        weight[5, 3], weight[6, 3], weight[7, 3] = 1000, math.nan, -math.inf
        exact, ours = weight.to(dtype).double(), self._round_trip(weight.to(dtype), device)
        require(not ours[6:, :GROUP].isfinite().any(), "a group that was not finite became so")
        exact[6:, :GROUP] = ours[6:, :GROUP] = 0
        allowed = exact.norm(dim=1) * 3 / 2**self._bits
        require(((ours - exact).norm(dim=1) <= allowed).all(), "a row is too far from its weights")

    def _product(
        self, rows: int, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        codes, scales = self._quantized(torch.randn(outputs, inputs))
        self._exactly(_exact_in_8_bits(rows, inputs), codes, scales, outputs, device, dtype)

    def _extremes(self, device: torch.device, dtype: torch.dtype) -> None:
        codes, scales = self._quantized(torch.randn(PANEL_ROWS, 2 * GROUP))
        codes[..., :8, :], codes[..., 8:, :] = 0, 255
        x = torch.zeros(2, 2 * GROUP)
        x[0, ::GROUP], x[1, ::GROUP] = 127 / 64, -127 / 64  # rotated, they fill their groups
        for rows in (x[:1], x[1:], x.repeat(9, 1)):
            self._exactly(rows, codes, scales, PANEL_ROWS, device, dtype)

    def _exactly(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        outputs: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        case = Case(slack=_slack(dtype), x=x, codes=codes, scales=scales, outputs=outputs)
        case.run(op_named(f"linear[{self._format}]"), device, dtype)

    def _outliers(self, device: torch.device, dtype: torch.dtype) -> None:
        """The outlier meets zeros, so an error from outside its own group would show."""
        x, weight = torch.randn(6, 3 * GROUP + 5), torch.randn(20, 3 * GROUP + 5)
        x[0, 40], x[1], x[2], weight[:, GROUP : 2 * GROUP] = 3e4, 0, x[2] * 1e-4, 0
        x[3, 0], x[4, 70], x[5, -1] = math.nan, math.inf, -math.inf
        x, (codes, scales) = x.to(dtype), self._quantized(weight)
        weight = dequantize(codes, scales)[: len(weight)].double()
        exact, info = x[:3].double() @ weight[:, : x.shape[1]].T, torch.finfo(dtype)
        half_steps = rotated(_by_group(x[:3].double())).abs().amax(-1) / 254
        allowed = half_steps @ (rotated(_by_group(weight)) / GROUP).abs().sum(-1).T
        allowed += (exact.abs() + info.smallest_normal) * info.eps
        linear = partial(op_named(f"linear[{self._format}]"), outputs=len(weight))
        stored = codes.to(device), scales.to(device)
        together = linear(x.to(device), *stored)
        for ours in (together, torch.stack([linear(row, *stored) for row in x.to(device)])):
            require(((ours[:3].cpu() - exact).abs() <= allowed).all(), "x was rounded too much")
            require(not ours[3:].isfinite().any(), "a row that was not finite became so")

    def _added(
        self, rows: int, inputs: int, outputs: list[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        given: dict[str, Any] = {"x": _exact_in_8_bits(rows, inputs)}
        for suffix, count in itertools.zip_longest(("", "2", "3"), outputs):
            made = count and (
                *self._quantized(torch.randn(count, inputs)),
                torch.randn(rows, count),
            )
            names = (f"{name}{suffix}" for name in ("codes", "scales", "out"))
            given |= zip(names, made or [None] * 3, strict=True)
        Case(slack=_slack(dtype), **given).run(
            op_named(f"add_linear[{self._format}]"), device, dtype
        )

    def _backward(
        self, rows: int, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        codes, scales = self._quantized(torch.randn(outputs, inputs) / outputs**0.5)
        case = Case(
            slack=0.02, codes=codes, scales=scales, rows=rows, outputs=outputs, inputs=inputs
        )
        case.run(op_named(f"linear_backward[{self._format}]"), device, dtype)

    def _odd_gradients(self, device: torch.device, dtype: torch.dtype) -> None:
        """The outlier meets zeros. Unrotated, its scale would drown the other gradients."""
        grad, weight = torch.randn(6, 128), torch.randn(128, 40)
        grad[0, 3], weight[3], grad[1], grad[2] = 60, 0, 0, grad[2] * 1e-3
        grad[3, 0], grad[4, 70], grad[5, -1] = math.nan, math.inf, -math.inf
        grad, (codes, scales) = grad.to(dtype), self._quantized(weight)
        exact = grad[:3].double() @ dequantize(codes, scales)[:, :40].double()
        ours, stored = torch.zeros(6, 40, device=device), (codes.to(device), scales.to(device))
        op_named(f"linear_backward[{self._format}]")(grad.to(device), *stored, ours)
        errors = (ours[:3].cpu() - exact).norm(dim=1)
        require((errors <= 0.1 * exact.norm(dim=1)).all(), "the gradient was rounded too much")
        require(not ours[3:].isfinite().any(), "a row that was not finite became so")

    def _look_up(self, device: torch.device, dtype: torch.dtype) -> None:
        codes, scales = self._quantized(torch.randn(40, 83))
        ids = torch.tensor([0, 39, 17, 17, 48, -1, 2**40])
        case = Case(ids=ids, codes=codes, scales=scales, inputs=83)
        case.run(op_named(f"embedding[{self._format}]"), device, dtype)

    def _mix(
        self,
        rows: int,
        top_k: int,
        experts: int,
        hidden_size: int,
        inner_size: int,
        activation: str,
        last_choice: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        chosen = torch.rand(rows, experts).argsort(1)[:, :top_k]
        chosen[-1, -1] = last_choice
        given = {"x": _exact_in_8_bits(rows, hidden_size), "chosen": chosen}
        shapes = {"gate_up": (2 * inner_size, hidden_size), "down": (hidden_size, inner_size)}
        for name, shape in shapes.items():
            each = [self._quantized(torch.randn(shape) / 8) for _ in range(experts)]
            given[f"{name}_codes"] = torch.stack([codes for codes, _ in each])
            given[f"{name}_scales"] = torch.stack([scales for _, scales in each])
        # The slack is for rounding the activated values to 8 bits.
        case = Case(slack=0.03, inner_size=inner_size, activation=activation, **given)
        case.run(op_named(f"gated_experts[{self._format}]"), device, dtype)


INT8, INT4 = _Cases("int8"), _Cases("int4")
