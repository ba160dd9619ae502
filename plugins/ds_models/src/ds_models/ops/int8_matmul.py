"""The product of two float matrices, in integer arithmetic."""

from __future__ import annotations

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from ds_accel.conformance import Case, require
from ds_accel.contracts import Input, Op, Output, Scalar


def _reference(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, out: Tensor) -> None:
    """`a` times `b`, or their transposes.

    A kernel may rotate both along the sum, and round them to 7 bits or more with a scale for each
    512 terms. If a row of the first factor or a column of the second is not finite, neither are
    its results.
    """
    wide = torch.promote_types(a.dtype, torch.float32)
    out.copy_((a.T if transpose_a else a).to(wide) @ (b.T if transpose_b else b).to(wide))


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. A transposed view is not copied."""
    transposes = [not x.is_contiguous() and x.T.is_contiguous() for x in (a, b)]
    stored = a.T if transposes[0] else a, b.T if transposes[1] else b
    return INT8_MATMUL(*stored, *transposes, rows=len(a), columns=b.shape[1])  # type: ignore[no-any-return]


def _each_way(
    rows: int, depth: int, columns: int, device: torch.device, dtype: torch.dtype
) -> None:
    for transpose_a, transpose_b in itertools.product((False, True), repeat=2):
        a = torch.randn((depth, rows) if transpose_a else (rows, depth))
        b = torch.randn((columns, depth) if transpose_b else (depth, columns))
        transposes = {"transpose_a": transpose_a, "transpose_b": transpose_b}
        case = Case(slack=0.03, a=a, b=b, rows=rows, columns=columns, **transposes)
        case.run(INT8_MATMUL, device, dtype)


def _odd_values(device: torch.device, dtype: torch.dtype) -> None:
    """The outlier meets zeros. Unrotated, its scale would drown the other terms."""
    a, b = torch.randn(6, 128), torch.randn(128, 40)
    a[0, 3], b[3], a[1], a[2] = 60, 0, 0, a[2] * 1e-3
    a[3, 0], a[4, 70], a[5, -1] = math.nan, math.inf, -math.inf
    a, b = a.to(device, dtype), b.to(device, dtype)
    exact = a[:3].cpu().double() @ b.cpu().double()
    columns = b.T.contiguous()
    for ours in (
        int8_matmul(a, b),
        int8_matmul(a.T.contiguous().T, b),
        int8_matmul(columns, a.T.contiguous()).T,
        int8_matmul(columns, a.T).T,
    ):
        errors = (ours[:3].cpu() - exact).norm(dim=1)
        require((errors <= 0.15 * exact.norm(dim=1)).all(), "the terms were rounded too much")
        require(not ours[3:].isfinite().any(), "a row that was not finite became so")


INT8_MATMUL = Op(
    "int8_matmul",
    _reference,
    {
        "a": Input("a_rows, a_columns"),
        "b": Input("b_rows, b_columns"),
        "transpose_a": Scalar(bool, default=False),
        "transpose_b": Scalar(bool, default=False),
        "out": Output("rows, columns"),
    },
    requires={
        "(a_rows if transpose_a else a_columns) == (b_columns if transpose_b else b_rows)": (
            "a has shape ({a_rows}, {a_columns}) and b ({b_rows}, {b_columns}), which do not fit"
        ),
        "rows == (a_columns if transpose_a else a_rows)": "a does not give {rows} rows",
        "columns == (b_rows if transpose_b else b_columns)": "b does not give {columns} columns",
    },
    cases={
        "less than a vector": partial(_each_way, 3, 5, 7),
        "several scales along the sum, in odd sizes": partial(_each_way, 43, 603, 70),
        "many rows": partial(_each_way, 1033, 20, 32),
        "outliers, and rows that are zero, tiny or not finite": _odd_values,
    },
)
