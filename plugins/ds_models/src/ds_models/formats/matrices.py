"""A quantized matrix as the ops take it, and its products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_accel.contracts import op_named
from ds_accel.tensors import FLOATS, holds_values
from ds_models.formats.panels import PANEL_ROWS, dequantize


@dataclass(frozen=True)
class Quantized:
    """A matrix, or one for each expert."""

    format: str
    codes: Tensor
    scales: Tensor
    outputs: int
    inputs: int

    def __getitem__(self, rows: slice) -> Quantized:
        """The first of the rows must start a panel."""
        panels = slice(rows.start // PANEL_ROWS, -(-rows.stop // PANEL_ROWS))
        stored = self.codes[panels], self.scales[panels]
        return Quantized(self.format, *stored, rows.stop - rows.start, self.inputs)

    def expert(self, index: int) -> Quantized:
        stored = self.codes[index], self.scales[index]
        return Quantized(self.format, *stored, self.outputs, self.inputs)

    def floats(self) -> Tensor:
        if self.scales.ndim == 4:
            return torch.stack([self.expert(index).floats() for index in range(len(self.scales))])
        return dequantize(self.codes, self.scales)[: self.outputs, : self.inputs]


def expert_operands(gate_up: Quantized, down: Quantized) -> dict[str, Any]:
    return {
        **{"gate_up_codes": gate_up.codes, "gate_up_scales": gate_up.scales},
        **{"down_codes": down.codes, "down_scales": down.scales, "inner_size": down.inputs},
    }


@torch.compiler.disable  # type: ignore[untyped-decorator]  # raw pointers cannot be traced
def product(x: Tensor, matrix: Quantized) -> Tensor:
    """`x` times the transpose."""
    _check_width(x, matrix)
    rows = x.reshape(-1, matrix.inputs)
    out = rows.new_empty((len(rows), matrix.outputs))
    run("linear", rows, matrix, out)
    return out.view(*x.shape[:-1], matrix.outputs)


def add_products(x: Tensor, matrices: Sequence[Quantized], totals: Sequence[Tensor]) -> None:
    """Adds `product` to a total for each of up to three matrices in one format."""
    for matrix in matrices:
        _check_width(x, matrix)
    each = ((m.codes, m.scales, total) for m, total in zip(matrices, totals, strict=True))
    op_named(f"add_linear[{matrices[0].format}]")(x, *(part for three in each for part in three))


def add_gradient(grad: Tensor, matrix: Quantized, total: Tensor) -> None:
    """Adds `grad` times the matrix."""
    op_named(f"linear_backward[{matrix.format}]")(grad, matrix.codes, matrix.scales, total)


def _check_width(x: Tensor, matrix: Quantized) -> None:
    if x.shape[-1:] != (matrix.inputs,):  # the op would take any size within the last group
        raise ValueError(f"the input has shape {tuple(x.shape)}, not [..., {matrix.inputs}]")


def run(name: str, given: Tensor, matrix: Quantized, out: Tensor) -> None:
    """With cold caches, an op's checks cost a twentieth of a token. Plain input needs few."""
    op, operands = op_named(f"{name}[{matrix.format}]"), (given, matrix.codes, matrix.scales)
    is_plain = (
        type(given) is Tensor
        and given.is_contiguous()
        and holds_values(given)
        and not given.requires_grad
        and given.device == matrix.codes.device == matrix.scales.device == out.device
        and out.dtype in FLOATS
        and out.numel()
    )
    if is_plain and hasattr(kernel := op.select(out.device, out.dtype)[1], "bind"):
        kernel.bind(*operands, out)()
    else:
        op(*operands, out=out)
