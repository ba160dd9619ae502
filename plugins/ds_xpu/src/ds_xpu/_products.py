"""Products with quantized weights and with experts.

A few rows are bound by reading the weights, which our kernels do once. More rows need the matrix
units, so torch multiplies them, by weights that are widened a tile at a time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_xpu._launcher import LANES, Given, cdiv, launch, scratch

FEW_ROWS = 16
TILE = 2**24  # weights that are held as floats at once
_PAIRS_PER_EXPERT = 2  # up to which sorting the tokens would save little reading
_GROUP = 32

Matrix = tuple[Tensor, ...]  # floats, or codes and scales; for experts, one of each for each


def linear(a: Given) -> None:
    _multiply(a["x"], (a["codes"], a["scales"]), a["out"])


def add_linear(a: Given) -> None:
    for suffix in ("", "2", "3"):
        codes, scales, out = (a[name + suffix] for name in ("codes", "scales", "out"))
        if out is not None and out.numel():
            _multiply(a["x"], (codes, scales), out, adds=True)


def linear_backward(a: Given) -> None:
    """A tile has every output, so that each result is rounded once."""
    grad, (panels, groups, _) = a["grad"], a["scales"].shape
    step = max(1, TILE // (panels * LANES * _GROUP))
    for first in range(0, groups, step):
        part = a["grad_x"][:, first * _GROUP : (first + step) * _GROUP]
        tile = _widened(
            grad, (a["codes"], a["scales"]), range(panels), range(groups)[first:][:step]
        )
        weight = tile[: part.shape[1], : a["outputs"]].T
        part.addmm_(grad, weight) if part.dtype == grad.dtype else part.add_(grad @ weight)


def gated_experts(a: Given) -> None:
    x, chosen, is_quantized = a["x"], a["chosen"].view(-1), "down_codes" in a
    suffixes = ("_codes", "_scales") if is_quantized else ("",)
    gate_up, down = (tuple(a[name + s] for s in suffixes) for name in ("gate_up", "down"))
    pairs, inner_size = len(chosen), a["inner_size"]
    halves, activated, results = (
        x.new_empty(pairs, size) for size in (2 * inner_size, inner_size, a["hidden_size"])
    )
    a = a | {"pairs": pairs, "halves": halves, "activated": activated, "results": results}
    # Sorting reads `chosen` on the host, which a captured graph could not repeat.
    if pairs <= _PAIRS_PER_EXPERT * a["experts"] or torch.xpu.is_current_stream_capturing():
        _multiply_few(x, gate_up, halves, chosen)
        launch("activate_halves", a)
        _multiply_few(activated, down, results, chosen)
    else:
        experts, order = chosen.sort(stable=True)
        numbers = torch.arange(a["experts"] + 1, dtype=chosen.dtype, device=x.device)
        bounds = torch.searchsorted(experts, numbers).tolist()
        _multiply_sorted(x[order // a["top_k"]], gate_up, halves, bounds)
        launch("activate_halves", a)
        _multiply_sorted(activated, down, in_order := torch.empty_like(results), bounds)
        results[order] = in_order
    launch("add_shares", a)


def _multiply_sorted(x: Tensor, matrices: Matrix, out: Tensor, bounds: list[int]) -> None:
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            _multiply(x[rows], tuple(each[expert] for each in matrices), out[rows])


def _multiply(x: Tensor, matrix: Matrix, out: Tensor, adds: bool = False) -> None:
    if len(matrix) == 1:
        torch.mm(x, matrix[0].T, out=out)
        return
    if len(x) <= FEW_ROWS:
        _multiply_few(x, matrix, out, None, adds)
        return
    panels, groups, _ = matrix[1].shape
    step = max(1, TILE // (groups * LANES * _GROUP))
    for first in range(0, panels, step):
        part = out[:, first * LANES : (first + step) * LANES]
        tile = _widened(x, matrix, range(panels)[first:][:step], range(groups))
        part.addmm_(x, tile[: x.shape[1], : part.shape[1]], beta=int(adds))


def _multiply_few(
    x: Tensor, matrix: Matrix, out: Tensor, chosen: Tensor | None, adds: bool = False
) -> None:
    (rows, inputs), (pairs, outputs) = x.shape, out.shape
    a: Given = {"device": x.device, "x": x, "rows": rows, "inputs": inputs}
    product = {"out": out, "pairs": pairs, "outputs": outputs, "fan_out": pairs // rows}
    product |= {"chosen": chosen, "experts": 1 if chosen is None else len(matrix[0])}
    if len(matrix) == 1:
        launch("multiply_vectors", a | product, weights=matrix[0])
        return
    a["groups"] = cdiv(inputs, _GROUP)
    a["rotated"] = scratch(a, rows, a["groups"], _GROUP)
    launch("rotate_groups", a)
    together = 1 if chosen is not None or rows == 1 else 4 if rows <= 4 else 8
    launch("multiply_panels", a | product | _stored(matrix), ROWS=together, adds=adds)


def _widened(like: Tensor, matrix: Matrix, panels: range, groups: range) -> Tensor:
    """Transposed, with the format's padding."""
    tile = like.new_empty(len(groups) * _GROUP, len(panels) * LANES)
    place = {"first_panel": panels[0], "first_group": groups[0], "groups": matrix[1].shape[1]}
    sizes = {"tile_panels": len(panels), "tile_groups": len(groups)}
    launch("widen", _stored(matrix) | place | sizes, device=like.device, tile=tile)
    return tile


def _stored(matrix: Matrix) -> dict[str, Any]:
    codes, scales = matrix
    return {"codes": codes, "scales": scales, "BITS": codes.shape[-3]}
