"""The gated delta rule in chunks, forward and backward.

A program takes some columns of one head's state through one sequence. The deltas of a chunk solve
a triangular system, so everything else is a product of matrices.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen

CHUNK = tl.constexpr(16)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, input_precision=PRECISION)


@triton.jit
def _unit(at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    x = widen(tl.load(at, inside, 0), DTYPE)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _gates(
    a: tl.tensor,
    b: tl.tensor,
    rate: tl.tensor,
    shift: tl.tensor,
    inside: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Beta, and the decays between two tokens, since the chunk's start, and up to its end."""
    x, row = widen(tl.load(a, inside, 0), DTYPE) + shift, tl.arange(0, CHUNK)
    small = tl.exp(-tl.abs(x))
    # The series keeps the digits that 1 + small would lose.
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    own = tl.where(inside, -rate * (tl.maximum(x, 0) + rest), 0)
    beta = tl.where(inside, tl.sigmoid(widen(tl.load(b, inside, 0), DTYPE)), 0)
    later = tl.where(row[:, None] > row[None, :], own[:, None], 0)
    between = tl.where(row[:, None] >= row[None, :], tl.exp(tl.cumsum(later, 0)), 0)
    return (
        beta[:, None],
        between,
        tl.exp(tl.cumsum(own, 0))[:, None],
        tl.exp(tl.sum(later, 0))[:, None],
    )


@triton.jit
def _inverse(system: tl.tensor) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, by forward substitution."""
    row = tl.arange(0, CHUNK)
    result = tl.where(row[:, None] == row[None, :], 1.0, 0.0)
    for index in range(1, CHUNK):
        is_own = row[:, None] == index
        factors = tl.sum(tl.where(is_own, system, 0), 0)
        result -= tl.where(is_own, tl.sum(factors[:, None] * result, 0)[None, :], 0)
    return result


@triton.jit
def _last(column: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None] == CHUNK - 1, column, 0))


@triton.jit
def _overlaps(key: tl.tensor, between: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    row = tl.arange(0, CHUNK)
    return tl.where(row[:, None] > row[None, :], between * _dot(key, tl.trans(key), PRECISION), 0)


@triton.jit(do_not_specialize=["slots"])
def gated_delta_rule(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    states: tl.tensor,
    out: tl.tensor | None,
    heads: tl.tensor,
    key_heads: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    A_LOG_DTYPE: tl.constexpr,
    DT_BIAS_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `out`, it only saves the state before each chunk, for the backward pass."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    row, depth = tl.arange(0, CHUNK), tl.arange(0, DEPTH)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    rate = tl.exp(widen(tl.load(a_log + head), A_LOG_DTYPE))
    shift = widen(tl.load(dt_bias + head), DT_BIAS_DTYPE)
    keys, size = key_heads * key_dim, heads * key_dim * value_dim
    states += (head * key_dim + depth[:, None]) * value_dim + column
    in_state = (depth[:, None] < key_dim) & (column < value_dim)
    state = tl.zeros([DEPTH, COLUMNS], tl.float32)
    if out is not None:
        source = tl.load(sources + sequence).to(tl.int64)
        is_known = (source >= 0) & (source < slots) & (first < end)
        state = tl.load(states + source * size, in_state & is_known, 0)
    while first < end:
        token, count = first + row, tl.minimum(end - first, CHUNK)
        if out is None:
            tl.store(states + (first // CHUNK + sequence) * size, state, in_state)
        else:  # a chunk ends where a state is to be saved
            wanted = tl.load(targets + token, token < end, -1)
            count = tl.min(tl.where((wanted >= 0) & (wanted < slots), row + 1, count))
        inside, gate = row < count, token * heads + head
        in_keys = inside[:, None] & (depth[None, :] < key_dim)
        in_values = inside[:, None] & (column < value_dim)
        own = qkv + token[:, None] * (2 * keys + heads * value_dim)
        query_at = own + head // (heads // key_heads) * key_dim + depth[None, :]
        key = _unit(query_at + keys, in_keys, DTYPE)
        value = widen(tl.load(own + 2 * keys + head * value_dim + column, in_values, 0), DTYPE)
        beta, between, since, until = _gates(a + gate, b + gate, rate, shift, inside, DTYPE)
        delta = beta * (value - since * _dot(key, state, PRECISION))
        if count > 1:  # which a step of decoding is not
            delta = _dot(_inverse(beta * _overlaps(key, between, PRECISION)), delta, PRECISION)
        if out is not None:
            query = _unit(query_at, in_keys, DTYPE) * scale
            result = since * _dot(query, state, PRECISION)
            result += _dot(between * _dot(query, tl.trans(key), PRECISION), delta, PRECISION)
            tl.store(out + gate[:, None] * value_dim + column, result, in_values)
        state = _last(since) * state + _dot(tl.trans(key), until * delta, PRECISION)
        first += count
        if out is not None:
            target = tl.load(targets + first - 1).to(tl.int64)
            tl.store(states + target * size, state, in_state & (target >= 0) & (target < slots))


@triton.jit
def gated_delta_rule_backward(
    grad: tl.tensor,
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    grad_qkv: tl.tensor,
    key_parts: tl.tensor,
    gate_parts: tl.tensor,
    heads: tl.tensor,
    key_heads: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    A_LOG_DTYPE: tl.constexpr,
    DT_BIAS_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The values' gradient is whole. Each program writes its own part of the others.

    Those of the unit query and key go to `key_parts`, and of the decay and beta to `gate_parts`.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    row, depth = tl.arange(0, CHUNK), tl.arange(0, DEPTH)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    rate = tl.exp(widen(tl.load(a_log + head), A_LOG_DTYPE))
    shift = widen(tl.load(dt_bias + head), DT_BIAS_DTYPE)
    keys, size = key_heads * key_dim, heads * key_dim * value_dim
    states += (head * key_dim + depth[:, None]) * value_dim + column
    in_state = (depth[:, None] < key_dim) & (column < value_dim)
    is_earlier = row[:, None] > row[None, :]
    first = start + (tl.cdiv(end - start, CHUNK) - 1) * CHUNK
    slopes = tl.zeros([DEPTH, COLUMNS], tl.float32)  # the gradient of the state after the chunk
    while first >= start:
        token = first + row
        inside, gate = token < end, token * heads + head
        in_keys = inside[:, None] & (depth[None, :] < key_dim)
        in_values = inside[:, None] & (column < value_dim)
        own = token[:, None] * (2 * keys + heads * value_dim)
        query_at = qkv + own + head // (heads // key_heads) * key_dim + depth[None, :]
        value_at = own + 2 * keys + head * value_dim + column
        query, key = _unit(query_at, in_keys, DTYPE), _unit(query_at + keys, in_keys, DTYPE)
        beta, between, since, until = _gates(a + gate, b + gate, rate, shift, inside, DTYPE)
        state = tl.load(states + (first // CHUNK + sequence) * size, in_state, 0)
        grad_out = widen(tl.load(grad + gate[:, None] * value_dim + column, in_values, 0), DTYPE)
        grad_out *= scale

        overlaps, recalled = _overlaps(key, between, PRECISION), since * _dot(key, state, PRECISION)
        inverse = _inverse(beta * overlaps)
        missed = widen(tl.load(qkv + value_at, in_values, 0), DTYPE) - recalled
        delta = _dot(inverse, beta * missed, PRECISION)
        missed -= _dot(overlaps, delta, PRECISION)
        scores = between * _dot(query, tl.trans(key), PRECISION)
        written = until * _dot(key, slopes, PRECISION)
        grad_delta = _dot(tl.trans(scores), grad_out, PRECISION) + written
        grad_delta = _dot(tl.trans(inverse), grad_delta, PRECISION)
        grad_value = beta * grad_delta
        tl.store(grad_qkv + value_at, narrow(grad_value, DTYPE), in_values)

        # A token's decay scales each term that begins before it, and ends at it or later.
        grad_scores = _dot(grad_out, tl.trans(delta), PRECISION)
        grad_overlaps = tl.where(is_earlier, -_dot(grad_value, tl.trans(delta), PRECISION), 0)
        terms = tl.cumsum(grad_scores * scores + grad_overlaps * overlaps, 0, reverse=True)
        terms += tl.sum(delta * written, 1)[None, :]
        from_state = grad_out * since * _dot(query, state, PRECISION) - grad_value * recalled
        decay = tl.sum(tl.where(is_earlier, terms, 0), 1) + _last(since) * tl.sum(slopes * state)
        decay += tl.cumsum(tl.sum(from_state, 1), 0, reverse=True)
        part = (gate * tl.num_programs(2) + tl.program_id(2)) * 2
        tl.store(gate_parts + part, decay, inside)
        tl.store(gate_parts + part + 1, tl.sum(grad_delta * missed, 1), inside)

        grad_scores, grad_overlaps = grad_scores * between, grad_overlaps * between
        grad_out, grad_value = grad_out * since, grad_value * since
        parts = key_parts + part[:, None] * key_dim + depth[None, :]
        result = _dot(grad_out, tl.trans(state), PRECISION) + _dot(grad_scores, key, PRECISION)
        tl.store(parts, result, in_keys)
        result = _dot(tl.trans(grad_scores), query, PRECISION)
        result += _dot(grad_overlaps + tl.trans(grad_overlaps), key, PRECISION)
        result += _dot(until * delta, tl.trans(slopes), PRECISION)
        tl.store(parts + key_dim, result - _dot(grad_value, tl.trans(state), PRECISION), in_keys)
        slopes = _last(since) * slopes + _dot(tl.trans(query), grad_out, PRECISION)
        slopes -= _dot(tl.trans(key), grad_value, PRECISION)
        first -= CHUNK
