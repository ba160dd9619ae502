"""The ops of causal attention over a preallocated cache.

`keys` and `values` are `[batch, heads, capacity, width]`. `positions` is int32, `[batch, length]`:
each cached token's place in its sequence, or -1 for padding. `slopes` is float32, one for each
head. A key's score gains `slope * (its position - the query's)`, which is ALiBi. The queries are
the last of the `length` tokens. A query that can see no key gets zeros. The kernels are:

- `split_qkv(qkv, bias, interleaved, query, keys, values, start)`;
- `masked_softmax(scores, scale, slopes, positions)`, which updates `scores`;
- `attend(query, keys, values, scale, slopes, positions, out)`.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel._dispatch import Op
from ds_accel.ops._inference import Kernel, leading, operand
from ds_accel.ops._layout import check_disjoint, check_writable

_WIDEST_HEAD = 16384  # kernels keep a head on the stack, or in registers


def split_qkv(
    qkv: Tensor, bias: Tensor, keys: Tensor, values: Tensor, start: int, interleaved: bool = True
) -> Tensor:
    """Add the bias, write keys and values from token `start` on, and return the queries.

    `qkv` is `[batch, tokens, 3 * heads * width]`. Its last dimension runs by head, then by query,
    key and value, as in BLOOM; or the other way round if not `interleaved`, as in GPT-2. The
    queries are `[batch, heads, tokens, width]`.
    """
    qkv = leading(qkv, "qkv", 3)
    batch, tokens, _ = qkv.shape
    _, heads, capacity, width = _check_cache(keys, values, qkv)
    operand(qkv, "qkv", (batch, tokens, 3 * heads * width), qkv)
    bias = operand(bias, "bias", qkv.shape[-1:], qkv)
    if isinstance(start, bool) or not isinstance(start, int) or not 0 <= start <= capacity - tokens:
        raise ValueError(f"{tokens} tokens from {start!r} do not fit a cache of {capacity}")
    written = [(keys, "keys"), (values, "values")]
    for tensor, what in written:
        check_writable(tensor, what)
    check_disjoint([*written, (qkv, "qkv"), (bias, "bias")])
    query = qkv.new_empty(batch, heads, tokens, width)
    if query.numel():
        kernel = SPLIT_QKV.select(qkv.device, qkv.dtype)[1]
        kernel(qkv, bias, bool(interleaved), query, keys.detach(), values.detach(), start)
        torch.autograd.graph.increment_version([keys, values])
    return query


def masked_softmax(
    scores: Tensor, scale: float, slopes: Tensor | None = None, positions: Tensor | None = None
) -> Tensor:
    """The causal softmax of `scale * scores`, which are `[batch, heads, queries, length]`."""
    out = leading(scores, "scores", 4).clone()
    if out.shape[2] > out.shape[3]:
        raise ValueError(f"there are {out.shape[2]} queries but only {out.shape[3]} keys")
    slopes, positions = _biases(slopes, positions, out, out.shape[3])
    if out.numel():
        MASKED_SOFTMAX.select(out.device, out.dtype)[1](out, float(scale), slopes, positions)
    return out


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    length: int,
    scale: float,
    slopes: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attention of one token, `[batch, heads, 1, width]`, over the first `length` of the cache.

    The result is `[batch, heads * width]`.
    """
    query = leading(query, "query", 4)
    batch, heads, capacity, width = _check_cache(keys, values, query)
    operand(query, "query", (batch, heads, 1, width), query)
    if isinstance(length, bool) or not isinstance(length, int) or not 1 <= length <= capacity:
        raise ValueError(f"length must be from 1 to {capacity}, not {length!r}")
    if width > _WIDEST_HEAD:
        raise ValueError(f"heads may be {_WIDEST_HEAD} wide at most, not {width}")
    slopes, positions = _biases(slopes, positions, query, length)
    out = query.new_empty(batch, heads * width)
    if out.numel():
        kernel = ATTEND.select(query.device, query.dtype)[1]
        kernel(query, keys.detach(), values.detach(), float(scale), slopes, positions, out)
    return out


def _check_cache(keys: Tensor, values: Tensor, like: Tensor) -> torch.Size:
    for tensor, what in ((keys, "keys"), (values, "values")):
        if leading(tensor, what, 4).data_ptr() != tensor.data_ptr():
            raise ValueError(f"{what} must be the whole, contiguous cache")
        operand(tensor, what, (len(like), *keys.shape[1:]), like)
    return keys.shape


def _biases(
    slopes: Tensor | None, positions: Tensor | None, like: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    batch, heads = like.shape[:2]
    if slopes is None:
        slopes = like.new_zeros(heads, dtype=torch.float32)
    if positions is None:
        positions = torch.arange(length, dtype=torch.int32, device=like.device).expand(batch, -1)
    return (
        operand(slopes, "slopes", (heads,), like, torch.float32),
        operand(positions, "positions", (batch, length), like, torch.int32),
    )


def _reference_split(
    qkv: Tensor,
    bias: Tensor,
    interleaved: bool,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
) -> None:
    _, heads, tokens, _ = query.shape
    parts = (qkv + bias).unflatten(2, (heads, 3, -1) if interleaved else (3, heads, -1))
    targets = query, keys.narrow(2, start, tokens), values.narrow(2, start, tokens)
    for target, part in zip(targets, parts.unbind(3 if interleaved else 2), strict=True):
        target.copy_(part.transpose(1, 2))


def _reference_softmax(scores: Tensor, scale: float, slopes: Tensor, positions: Tensor) -> None:
    queries, length = scores.shape[2:]
    of_keys, of_queries = positions[:, None, None, :], positions[:, None, -queries:, None]
    future = positions.new_ones(queries, length, dtype=torch.bool).triu(length - queries + 1)
    hidden = future | (of_keys < 0)
    logits = scores.float() * scale + slopes[:, None, None] * (of_keys - of_queries)
    scores.copy_(logits.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0))


def _reference_attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    slopes: Tensor,
    positions: Tensor,
    out: Tensor,
) -> None:
    length = positions.shape[1]
    scores = query.float() @ keys[:, :, :length].float().mT
    _reference_softmax(scores, scale, slopes, positions)
    out.copy_((scores @ values[:, :, :length].float()).flatten(1))


SPLIT_QKV: Op[Kernel] = Op("split_qkv", _reference_split)
MASKED_SOFTMAX: Op[Kernel] = Op("masked_softmax", _reference_softmax)
ATTEND: Op[Kernel] = Op("attend", _reference_attend)
