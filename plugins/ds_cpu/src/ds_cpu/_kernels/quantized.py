"""The ops on int8 and int4 weights. The shape of the codes tells the formats apart."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def quantize(native: Native, weight: Tensor, codes: Tensor, scales: Tensor) -> Bound:
    outputs, inputs = weight.shape
    return native.quantize(
        weight=weight,
        codes=codes,
        scales=scales,
        dtype=DTYPE_CODES[weight.dtype],
        bits=codes.shape[-3],
        outputs=outputs,
        inputs=inputs,
    )


def embedding(native: Native, ids: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> Bound:
    rows, inputs = out.shape
    return native.embedding(
        ids=ids,
        codes=codes,
        scales=scales,
        out=out,
        dtype=DTYPE_CODES[out.dtype],
        rows=rows,
        panels=len(codes),
        inputs=inputs,
    )


def linear(native: Native, x: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> Bound:
    rows, inputs = x.shape
    return native.quantized_linear(
        x=x,
        codes=codes,
        scales=scales,
        out=out,
        dtype=DTYPE_CODES[x.dtype],
        out_dtype=DTYPE_CODES[out.dtype],
        bits=codes.shape[-3],
        may_dot=bool(native.extension),
        rows=rows,
        outputs=out.shape[1],
        inputs=inputs,
    )


def gated_experts(
    native: Native,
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
) -> Bound:
    rows, top_k = chosen.shape
    return native.gated_experts(
        x=x,
        gate_up=gate_up_codes,
        down=down_codes,
        gate_up_scales=gate_up_scales,
        down_scales=down_scales,
        chosen=chosen,
        shares=shares,
        out=out,
        dtype=DTYPE_CODES[x.dtype],
        bits=down_codes.shape[-3],
        may_pair=False,
        may_dot=bool(native.extension),
        is_gelu=activation == "gelu_tanh",
        rows=rows,
        top_k=top_k,
        experts=len(down_codes),
        hidden_size=x.shape[1],
        inner_size=inner_size,
    )
