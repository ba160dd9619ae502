"""`add_rms_norm`."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def add_rms_norm(
    native: Native,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    x: Tensor | None,
    x_bias: Tensor | None,
    x_weight: Tensor | None,
    x_eps: float,
    out: Tensor,
) -> Bound:
    rows, hidden_size = residual.shape
    return native.add_rms_norm(
        residual=residual,
        weight=weight,
        x=x,
        x_bias=x_bias,
        x_weight=x_weight,
        out=out,
        dtype=DTYPE_CODES[out.dtype],
        rows=rows,
        hidden_size=hidden_size,
        eps=eps,
        x_eps=x_eps,
        offset=offset,
    )
