// Products of a few rows with a matrix, which are bound by reading it, and the steps of a mixture
// of experts. With `chosen`, result `n` is row `n / fan_out` of x times expert `chosen[n]`.

template <typename A> INLINE i64 expert_of(const A &a, i64 pair) {
    const i64 expert = a.chosen ? a.chosen[pair] : 0;
    return 0 <= expert && expert < a.experts ? expert : -1;
}

KERNEL(multiply_vectors, cdiv(pairs * outputs, SUB_GROUPS)) {
    const i64 pair = global_sub_group_id() / a.outputs, output = global_sub_group_id() % a.outputs;
    if (pair >= a.pairs || expert_of(a, pair) < 0) return;
    const i64 x = pair / a.fan_out * a.inputs, weights = (expert_of(a, pair) * a.outputs + output) * a.inputs;
    float total = 0;
    FOR_LANES(i, a.inputs) total += a.x[x + i] * a.weights[weights + i];
    total = sum(sub_group(), total);
    if (!lane()) a.out[pair * a.outputs + output] = total;
}

KERNEL(activate_halves, pairs * cdiv(inner_size, BLOCK)) {
    const Span s(a.inner_size);
    FOR_ITEMS(i, s.start + s.begin, s.start + s.end)
        a.activated[i] = Activated(a.halves[s.start + i], a.activation).value * a.halves[s.start + i + a.inner_size];
}

KERNEL(add_shares, rows * cdiv(hidden_size, BLOCK)) {
    const Span s(a.hidden_size);
    FOR_ITEMS(i, s.begin, s.end) {
        float total = 0;
        for (i64 pair = s.row * a.top_k; pair < (s.row + 1) * a.top_k; pair++)
            total += expert_of(a, pair) < 0 ? NOT_A_NUMBER : a.results[pair * a.hidden_size + i] * a.shares[pair];
        a.out[s.start + i] = total;
    }
}

// Quantized weights, in the formats of docs/quantization.md. A panel has as many rows as a
// sub-group has lanes, so each lane reads its own row's words, and together they read 64 bytes.
constexpr int GROUP = 32;

// A lane's group of rotated weights, without their scale, which is returned.
template <typename A> INLINE float decode(const A &a, i64 block, float (&weights)[GROUP]) {
    const unsigned word = (unsigned short)a.scales[block * LANES + lane()];
    const float zero = A::BITS == 8 ? 128 : (word & 63) / 4.f;
    EACH(n, A::BITS) {
        const unsigned codes = Array<unsigned>{a.codes.address}[(block * A::BITS + n) * LANES + lane()];
        EACH(k, 4) {
            weights[4 * n + k] = (codes >> 8 * k & ((1 << A::BITS) - 1)) - zero;
            if constexpr (A::BITS == 4) weights[16 + 4 * n + k] = (codes >> (8 * k + 4) & 15) - zero;
        }
    }
    return A::BITS == 8 ? float_of(word << 16) : float_of((word & 0xffc0) << 13 | 0x60000000) * 0x1p-105f;
}

// The Hadamard matrix is symmetric, so rotating x's groups stands for rotating every weight.
KERNEL(rotate_groups, cdiv(rows * groups, SUB_GROUPS)) {
    const i64 id = global_sub_group_id(), column = id % a.groups * GROUP + lane(), row = id / a.groups;
    if (row >= a.rows) return;
    float x[2];
    EACH(h, 2) {
        x[h] = column + h * LANES < a.inputs ? float(a.x[row * a.inputs + column + h * LANES]) : 0;
        EACH(step, 4) x[h] = permute_group_by_xor(sub_group(), x[h], 1 << step) + (lane() >> step & 1 ? -x[h] : x[h]);
    }
    a.rotated[id * GROUP + lane()] = x[0] + x[1], a.rotated[id * GROUP + LANES + lane()] = x[0] - x[1];
}

// A work-group takes a panel and ROWS results for each of its rows. The sub-groups share its groups.
KERNEL(multiply_panels, cdiv(pairs, ROWS) * cdiv(outputs, LANES), ITEMS, ROWS * ITEMS) {
    constexpr int ROWS = A::ROWS;
    const i64 tiles = cdiv(a.pairs, ROWS), panel = group_id() / tiles, first = group_id() % tiles * ROWS;
    const i64 expert = expert_of(a, first), blocks = (expert * cdiv(a.outputs, LANES) + panel) * a.groups;
    float totals[ROWS] = {}, weights[GROUP];
    i64 starts[ROWS];
    EACH(r, ROWS) starts[r] = sycl::min(first + r, a.pairs - 1) / a.fan_out * a.groups;
    for (i64 g = sub_group_id(); g < a.groups && expert >= 0; g += SUB_GROUPS) {
        const float scale = decode(a, blocks + g, weights);
        EACH(r, ROWS) {
            float total = 0;
            EACH(k, GROUP) total += a.rotated[(starts[r] + g) * GROUP + k] * weights[k];
            totals[r] += total * scale;
        }
    }
    EACH(r, ROWS) local[r * ITEMS + item_id()] = totals[r];
    group_barrier(group());
    const i64 r = sub_group_id(), output = panel * LANES + lane(), at = (first + r) * a.outputs + output;
    if (r >= ROWS || first + r >= a.pairs || output >= a.outputs) return;
    float total = a.adds ? float(a.out[at]) : 0;
    EACH(n, SUB_GROUPS) total += local[r * ITEMS + n * LANES + lane()];
    a.out[at] = total;
}

// Some panels and groups as floats, for torch to multiply. `tile` is transposed, so stores coalesce.
KERNEL(widen, cdiv(tile_panels * tile_groups, SUB_GROUPS)) {
    const i64 panel = global_sub_group_id() % a.tile_panels, g = global_sub_group_id() / a.tile_panels;
    if (g >= a.tile_groups) return;
    float weights[GROUP];
    const float scale = decode(a, (a.first_panel + panel) * a.groups + a.first_group + g, weights);
    EACH(step, 5) EACH(k, GROUP) {
        if (k >> step & 1) continue;
        const float low = weights[k], high = weights[k + (1 << step)];
        weights[k] = low + high, weights[k + (1 << step)] = low - high;
    }
    EACH(k, GROUP) a.tile[((g * GROUP + k) * a.tile_panels + panel) * LANES + lane()] = weights[k] * scale;
}
