"""The ops on int8 and int4 weights."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.formats import FORMATS
from ds_models.formats import panels as layout
from ds_models.ops.experts import FEW_ENOUGH, mixed
from ds_models.ops.rowwise import KNOWN_ACTIVATION


def _quantize(weight: Tensor, codes: Tensor, scales: Tensor) -> None:
    """The matrix in this [format](quantization.md#formats), with each group's scale fitted to it.

    A kernel may choose other scales, if their squared error is about as low. A group that the
    format cannot hold gets a scale that is not finite.
    """
    for panels, rows in layout.pieces(scales):
        layout.quantize_panels(weight[rows], codes[panels], scales[panels])


def _linear(x: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """`x` times the transpose of a matrix in this [format](quantization.md#formats).

    A kernel may rotate each group of `x` in place of the weights, and then round it to multiples
    of 1/127 of its largest magnitude. It may instead round the weights to `dtype`. If a row of `x`
    is not finite, neither are its results.
    """
    wide = x if x.dtype == torch.float64 else x.float()
    for panels, rows in layout.pieces(scales):
        part, weight = out[:, rows], layout.dequantize(codes[panels], scales[panels])
        part.copy_(wide @ weight[: part.shape[1], : x.shape[1]].to(wide.dtype).T)


def _add_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    out: Tensor,
    codes2: Tensor | None,
    scales2: Tensor | None,
    out2: Tensor | None,
    codes3: Tensor | None,
    scales3: Tensor | None,
    out3: Tensor | None,
) -> None:
    """Adds this format's `linear` to `out`, for up to three matrices, with `x` rounded once."""
    wide = torch.promote_types(x.dtype, torch.float32)
    for each in ((codes, scales, out), (codes2, scales2, out2), (codes3, scales3, out3)):
        if each[0] is not None and each[1] is not None and each[2] is not None:
            _linear(x, each[0], each[1], product := torch.empty_like(each[2], dtype=wide))
            each[2].copy_(product.add_(each[2]))


def _linear_backward(grad: Tensor, codes: Tensor, scales: Tensor, grad_x: Tensor) -> None:
    """Adds `grad` times a matrix in this [format](quantization.md#formats) to `grad_x`.

    A kernel may rotate both along the outputs, and round them to 7 bits or more with a scale for
    each 512. If a row of `grad` is not finite, neither are its results.
    """
    total = grad_x.to(torch.promote_types(grad_x.dtype, torch.float32), copy=True)
    for panels, rows in layout.pieces(scales):
        part, weight = (
            grad[:, rows].to(total.dtype),
            layout.dequantize(codes[panels], scales[panels]),
        )
        total.addmm_(part, weight[: part.shape[1], : total.shape[1]].to(total.dtype))
    grad_x.copy_(total)


def _embedding(ids: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Rows of a matrix in this [format](quantization.md#formats).

    An id beyond the last panel gives NaN.
    """
    known = ids.clamp(0, len(codes) * layout.PANEL_ROWS - 1)
    panel, row = known // layout.PANEL_ROWS, known % layout.PANEL_ROWS
    rows = layout.dequantize_rows(codes[panel, :, :, row], scales[panel, :, row])
    out.copy_(rows[:, : out.shape[1]].masked_fill((known != ids)[:, None], math.nan))


def _gated_experts(
    x: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    down_codes: Tensor,
    down_scales: Tensor,
    inner_size: int,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    """`gated_experts`, with each product as in this format's `linear`."""

    def project(rows: Tensor, expert: int, is_down: bool) -> Tensor:
        codes, scales = (down_codes, down_scales) if is_down else (gate_up_codes, gate_up_scales)
        result = rows.new_empty(len(rows), x.shape[1] if is_down else 2 * inner_size)
        _linear(rows, codes[expert], scales[expert], result)
        return result

    out.copy_(mixed(x, project, len(down_codes), chosen, shares, activation))


def _matrix(
    kind: type[Input], format: str, outputs: str, inputs: str, name: str = "", leading: str = ""
) -> dict[str, Input]:
    blocks = f"{leading}({outputs} + 15) // 16, ({inputs} + 31) // 32"
    return {
        f"{name}codes": kind(
            f"{blocks}, {FORMATS[format].bits}, 16, 4", torch.uint8, contiguous=True
        ),
        f"{name}scales": kind(f"{blocks}, 16", torch.int16, contiguous=True),
    }


def _added(format: str, suffix: str) -> dict[str, Input]:
    operands = _matrix(Input, format, f"outputs{suffix}", "inputs")
    operands["out"] = InPlace(f"*rows, outputs{suffix}")
    default = None if suffix else ...
    return {name + suffix: replace(each, default=default) for name, each in operands.items()}


def _declare(format: str) -> tuple[Op, ...]:
    cases = f"ds_models.ops.cases.quantized:{format.upper()}"
    quantize = Op(
        "quantize",
        _quantize,
        {"weight": Input("outputs, inputs"), **_matrix(Output, format, "outputs", "inputs")},
        cases=f"{cases}.quantize",
        format=format,
        tuned_reference=True,
    )
    linear = Op(
        "linear",
        _linear,
        {
            "x": Input("*rows, inputs"),
            **_matrix(Input, format, "outputs", "inputs"),
            "out": Output("*rows, outputs"),
        },
        cases=f"{cases}.linear",
        format=format,
    )
    add_linear = Op(
        "add_linear",
        _add_linear,
        {"x": Input("*rows, inputs")}
        | _added(format, "")
        | _added(format, "2")
        | _added(format, "3"),
        cases=f"{cases}.add_linear",
        format=format,
    )
    linear_backward = Op(
        "linear_backward",
        _linear_backward,
        {
            "grad": Input("*rows, outputs"),
            **_matrix(Input, format, "outputs", "inputs"),
            "grad_x": InPlace("*rows, inputs", ("dtype", torch.float32)),
        },
        cases=f"{cases}.linear_backward",
        format=format,
    )
    gated_experts = Op(
        "gated_experts",
        _gated_experts,
        {
            "x": Input("*rows, hidden_size"),
            **_matrix(Input, format, "2 * inner_size", "hidden_size", "gate_up_", "experts, "),
            **_matrix(Input, format, "hidden_size", "inner_size", "down_", "experts, "),
            "inner_size": Scalar(int),
            "chosen": Input("*rows, top_k", torch.int32),
            "shares": Input("*rows, top_k", torch.float32),
            "activation": Scalar(str, default="silu"),
            "out": Output("*rows, hidden_size"),
        },
        requires={**KNOWN_ACTIVATION, **FEW_ENOUGH},
        cases=f"{cases}.gated_experts",
        format=format,
    )
    return quantize, linear, add_linear, linear_backward, gated_experts


quantize_int8, linear_int8, add_linear_int8, linear_backward_int8, gated_experts_int8 = _declare(
    "int8"
)
quantize_int4, linear_int4, add_linear_int4, linear_backward_int4, gated_experts_int4 = _declare(
    "int4"
)
embedding_int8 = Op(
    "embedding",
    _embedding,
    {
        "ids": Input("*rows", torch.int64),
        "codes": Input("panels, (inputs + 31) // 32, 8, 16, 4", torch.uint8, contiguous=True),
        "scales": Input("panels, (inputs + 31) // 32, 16", torch.int16, contiguous=True),
        "out": Output("*rows, inputs"),
    },
    cases="ds_models.ops.cases.quantized:INT8.embedding",
    format="int8",
    tuned_reference=True,
)
