"""Products with int8 and int4 weights, for a linear layer or for experts (see experts.py).

`x` is first rotated and scaled, group by group, into fp16. The codes are exact in fp16 too, so
the same products serve every dtype, and the scales are applied in fp32.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.activation import activated
from ds_cuda._kernels.floats import narrow, widen
from ds_cuda._kernels.routing import existing

GROUP = tl.constexpr(32)
PANEL_ROWS = tl.constexpr(16)


@triton.jit
def _hadamard(lane: tl.tensor) -> tl.tensor:
    """Over several groups, it rotates each by itself."""
    common = lane[:, None] & lane[None, :]
    parity = (common ^ (common >> 1) ^ (common >> 2) ^ (common >> 3) ^ (common >> 4)) & 1
    return tl.where((lane[:, None] ^ lane[None, :]) < GROUP, 1 - 2 * parity, 0).to(tl.float32)


@triton.jit
def rotate_groups(
    x: tl.tensor,
    rotated: tl.tensor,
    factors: tl.tensor,
    total_groups: tl.tensor,
    in_features: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """With an `ACTIVATION`, a row of `x` is a gate and then an up projection."""
    index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    groups, lane = tl.cdiv(in_features, GROUP), tl.arange(0, GROUP)
    element = (index % groups * GROUP)[:, None] + lane[None, :]
    inside = (index < total_groups)[:, None] & (element < in_features)
    x += (index // groups * in_features * (1 if ACTIVATION is None else 2))[:, None] + element
    values = widen(tl.load(x, inside, 0), DTYPE)
    if ACTIVATION is not None:
        values = activated(values, ACTIVATION) * widen(tl.load(x + in_features, inside, 0), DTYPE)
    values = tl.dot(values, _hadamard(lane), input_precision="ieee")
    # The sum is zero, or a NaN, which the maximum may have dropped.
    factor = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-30) / 127 + tl.sum(values * 0, axis=1)
    scaled = (values / factor[:, None]).to(tl.float16)
    tl.store(rotated + index[:, None] * GROUP + lane, scaled, (index < total_groups)[:, None])
    tl.store(factors + index, factor, index < total_groups)


@triton.jit
def _scale_and_zero(stored: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    word = stored.to(tl.int32)
    if BITS == 8:
        scale, zero = (
            (word << 16).to(tl.float32, bitcast=True),
            tl.full(word.shape, 128, tl.float32),
        )
    else:
        scale = (((word & 0xFFC0) << 13) | 0x60000000).to(tl.float32, bitcast=True) * 2.0**-105
        zero = (word & 63).to(tl.float32) * 0.25
    return scale, zero


@triton.jit
def multiply_panels(
    rotated: tl.tensor,
    factors: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor | None,
    out: tl.tensor,
    experts: tl.tensor,
    fan_out: tl.tensor,
    groups: tl.tensor,
    out_features: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A program takes one panel for one row of the result. Each of `words` is four bytes."""
    panels = tl.cdiv(out_features, PANEL_ROWS)
    pair, panel = (tl.program_id(0) // panels).to(tl.int64), tl.program_id(0) % panels
    first_block = panel.to(tl.int64) * groups
    if chosen is not None:
        first_block += existing(tl.load(chosen + pair), experts).to(tl.int64) * panels * groups
    line, row = tl.arange(0, BITS)[None, :, None], tl.arange(0, PANEL_ROWS)[None, None, :]
    sums = tl.zeros((GROUPS, BITS, PANEL_ROWS), tl.float32)
    for done in range(0, groups, GROUPS):
        group = done + tl.arange(0, GROUPS)[:, None, None]
        inside, block, own = group < groups, first_block + group, pair // fan_out * groups + group
        four = tl.load(words + (block * BITS + line) * PANEL_ROWS + row, inside, 0)
        scale, zero = _scale_and_zero(tl.load(scales + block * PANEL_ROWS + row, inside, 0), BITS)
        dots = tl.zeros_like(sums)
        for place in tl.static_range(32 // BITS):
            code = ((four >> (place % 4 * 8 + place // 4 * 4)) & (2**BITS - 1)).to(tl.float32)
            part = tl.load(
                rotated + own * GROUP + line * 4 + place % 4 + place // 4 * 16, inside, 0
            )
            dots += (code - zero) * part.to(tl.float32)
        sums += dots * (scale * tl.load(factors + own, inside, 0))
    column = panel * PANEL_ROWS + tl.arange(0, PANEL_ROWS)
    result = narrow(tl.sum(tl.sum(sums, axis=0), axis=0), DTYPE)
    tl.store(out + pair * out_features + column, result, column < out_features)


@triton.jit(do_not_specialize=["pairs"])
def multiply_blocks(
    rotated: tl.tensor,
    factors: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor | None,
    owners: tl.tensor | None,
    out: tl.tensor,
    pairs: tl.tensor,
    fan_out: tl.tensor,
    groups: tl.tensor,
    out_features: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """A program takes some columns of neighbouring rows, or of one tile from `sort_pairs`."""
    tile = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pair, panel = tile * ROWS + tl.arange(0, ROWS)[:, None], (column // PANEL_ROWS).to(tl.int64)
    if order is not None:
        if tl.load(order + tile * ROWS) < 0:
            return
        pair = tl.load(order + pair).to(tl.int64)
        panel += tl.load(owners + tile).to(tl.int64) * tl.cdiv(out_features, PANEL_ROWS)
    is_row, is_column = (pair >= 0) & (pair < pairs), column < out_features
    lane, row = tl.arange(0, GROUP), column % PANEL_ROWS
    element = lane[:, None]
    rotated += pair // fan_out * groups * GROUP + lane[None, :]
    factors += pair // fan_out * groups
    codes += ((panel * groups * BITS + element // 4 % BITS) * PANEL_ROWS + row) * 4 + element % 4
    scales += panel * groups * PANEL_ROWS + row
    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    for group in range(groups):
        code = tl.load(codes + group * BITS * PANEL_ROWS * 4, is_column, 0).to(tl.int32)
        if BITS == 4:
            code = (code >> (element // 16 * 4)) & 15
        scale, zero = _scale_and_zero(tl.load(scales + group * PANEL_ROWS, is_column, 0), BITS)
        weights = code.to(tl.float16) - zero.to(tl.float16)
        dots = tl.dot(tl.load(rotated + group * GROUP, is_row, 0), weights)
        result += dots * tl.load(factors + group, is_row, 0) * scale
    out += pair * out_features + column
    if ADDS:
        result += widen(tl.load(out, is_row & is_column, 0), DTYPE)
    tl.store(out, narrow(result, DTYPE), is_row & is_column)


@triton.jit(do_not_specialize=["rows"])
def multiply_transposed(
    grad: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    grad_x: tl.tensor,
    rows: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    DTYPE: tl.constexpr,
    SUM_DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The scales change along the sum, so a tile of weights is decoded before its product."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    groups, element, row = tl.cdiv(in_features, GROUP), column % GROUP, tl.arange(0, PANEL_ROWS)
    exists = column < groups * GROUP
    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, out_features, PANEL_ROWS):
        block = (column // GROUP).to(tl.int64) + groups * (done // 16)
        line = (block * BITS + element // 4 % BITS) * PANEL_ROWS
        code = tl.load(codes + (line + row[:, None]) * 4 + element % 4, exists, 0).to(tl.int32)
        if BITS == 4:
            code = (code >> (element // 16 * 4)) & 15
        stored = tl.load(scales + block * PANEL_ROWS + row[:, None], exists, 0)
        scale, zero = _scale_and_zero(stored, BITS)
        output = done + row[None, :]
        part = tl.load(
            grad + token * out_features + output, (token < rows) & (output < out_features), 0
        )
        result = tl.dot(widen(part, DTYPE), (code.to(tl.float32) - zero) * scale, result)
    result = tl.dot(result, _hadamard(tl.arange(0, COLUMNS)))
    inside = (token < rows) & (column < in_features)
    grad_x += token * in_features + column
    result += widen(tl.load(grad_x, inside, 0), SUM_DTYPE)
    tl.store(grad_x, narrow(result, SUM_DTYPE), inside)
