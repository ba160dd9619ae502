// Attention, over a paged cache or over packed sequences. A sub-group works by itself, with its
// lanes along a head. Those of a work-group take neighbouring queries, and share keys in the cache.

constexpr float LOWEST = -3e38f;  // finite, so that a row with nothing to see makes no NaN

// One head's elements, of which each lane has DEPTH.
template <int DEPTH> struct Head {
    float x[DEPTH] = {};

    template <typename T> static Head at(Array<T> heads, i64 index, i64 size) {
        Head head;
        EACH(d, DEPTH) if (d * LANES + lane() < size) head.x[d] = heads[index * size + d * LANES + lane()];
        return head;
    }
    template <typename T> void store(Array<T> heads, i64 index, i64 size, float factor) const {
        EACH(d, DEPTH) if (d * LANES + lane() < size) heads[index * size + d * LANES + lane()] = x[d] * factor;
    }
    float dot(const Head &other) const {
        float total = 0;
        EACH(d, DEPTH) total += x[d] * other.x[d];
        return sum(sub_group(), total);
    }
    void add(const Head &other, float factor) { EACH(d, DEPTH) x[d] += other.x[d] * factor; }
};

// An online softmax for ROWS queries that share a key head.
template <int ROWS, int DEPTH> struct Mixture {
    Head<DEPTH> queries[ROWS], mixed[ROWS];
    float tops[ROWS], totals[ROWS] = {};

    Mixture() { EACH(r, ROWS) tops[r] = LOWEST; }

    // Each lane gives one key's index, or -1, and what is added to its scores: -INF hides it.
    template <typename T>
    __attribute__((always_inline)) void take(Array<T> keys, Array<T> values, i64 size, float scale, i64 own,
                                             const float (&biases)[ROWS]) {
        float weights[ROWS] = {};
        for (int n = 0; n < LANES; n++) {
            const i64 index = from_lane(own, n);
            if (index < 0) continue;
            const auto key = Head<DEPTH>::at(keys, index, size);
            EACH(r, ROWS) {
                const float score = queries[r].dot(key);
                if (lane() == n) weights[r] = score;
            }
        }
        EACH(r, ROWS) {
            const float score = own < 0 || biases[r] == -INF ? -INF : weights[r] * scale + biases[r];
            const float top = highest(sub_group(), sycl::fmax(tops[r], score)), fade = sycl::exp(tops[r] - top);
            weights[r] = sycl::exp(score - top);
            tops[r] = top, totals[r] = totals[r] * fade + sum(sub_group(), weights[r]);
            EACH(d, DEPTH) mixed[r].x[d] *= fade;
        }
        for (int n = 0; n < LANES; n++) {
            const i64 index = from_lane(own, n);
            if (index < 0) continue;  // padding is never read, since a weight of zero would not hide a NaN
            const auto value = Head<DEPTH>::at(values, index, size);
            EACH(r, ROWS) mixed[r].add(value, from_lane(weights[r], n));
        }
    }
};

template <typename A, typename X, typename B, typename W, typename T>
INLINE void finish_head(const A &a, int part, i64 token, i64 head, X source, B bias, W weight, T target, i64 to) {
    const i64 size = a.head_dim, own = (head * a.parts + part % a.parts) * size, half = a.rotary_dim / 2;
    const i64 start = token * (part ? a.kv_heads : a.heads) * a.parts * size + own;
    const auto biased = [&](i64 i) { return source[start + i] + bias.or_zero(own + i); };
    float squares = 0;
    if (weight) FOR_LANES(i, size) squares += biased(i) * biased(i);
    const float scale = inverse_rms(sub_group(), squares, size, a.eps);
    const auto normed = [&](i64 i) { return weight ? biased(i) * scale * (weight[i] + a.offset) : biased(i); };
    FOR_LANES(i, size) {
        float x = normed(i);
        if (a.rotation && part < 2 && i < a.rotary_dim) {
            const float across = i < half ? -normed(i + half) : normed(i - half);
            x = x * a.rotation[token * a.rotary_dim + i] + across * a.rotation[(a.tokens + token) * a.rotary_dim + i];
        }
        target[to * size + i] = x;
    }
}

KERNEL(rotate_and_store, cdiv(tokens * (heads + 2 * kv_heads), SUB_GROUPS)) {
    const i64 each = a.heads + 2 * a.kv_heads, token = global_sub_group_id() / each, n = global_sub_group_id() % each;
    if (token >= a.tokens) return;
    const i64 slot = a.slots[token], head = (n - a.heads) % a.kv_heads, row = token * a.heads + n;
    const i64 cached = (slot / a.block_size * a.kv_heads + head) * a.block_size + slot % a.block_size;
    if (slot < 0 || slot >= a.blocks * a.block_size) {
        if (n < a.heads) FOR_LANES(i, a.head_dim) a.out[row * a.head_dim + i] = NOT_A_NUMBER;
    } else if (n < a.heads) {
        finish_head(a, 0, token, n, a.query, a.query_bias, a.query_weight, a.out, row);
    } else if (n < a.heads + a.kv_heads) {
        if (a.key) finish_head(a, 1, token, head, a.key, a.key_bias, a.key_weight, a.keys, cached);
    } else if (a.value) {
        finish_head(a, 2, token, head, a.value, a.value_bias, a.value_weight, a.values, cached);
    }
}

// A row is one token's query head, and a tile's rows share a key head. With `partials`, the keys
// are split among sub-groups, and each leaves its sums, its top score and its total there.
KERNEL(paged_attention, cdiv(tiles * splits * kv_heads, SUB_GROUPS)) {
    constexpr int ROWS = A::ROWS;
    const i64 id = global_sub_group_id(), tile = id % a.tiles, split = id / a.tiles % a.splits;
    const i64 kv_head = id / a.tiles / a.splits, sharing = a.heads / a.kv_heads;
    const auto first_tile = [&](i64 i) { return a.starts[i] * sharing / ROWS + i; };  // always enough
    const i64 sequence = search(a.sequences, tile, first_tile), first_token = a.starts[sequence];
    const i64 count = std::min<i64>(a.starts[sequence + 1], a.tokens) - first_token, length = a.lengths[sequence];
    const i64 first_row = (tile - first_tile(sequence)) * ROWS, capacity = a.table_width * a.block_size;
    if (kv_head >= a.kv_heads || first_token < 0 || first_row < 0 || first_row >= count * sharing) return;
    const bool fits = count <= length && length <= capacity;
    const auto position = [&](int key) { return a.positions ? a.positions[sequence * capacity + key] : key; };

    Mixture<ROWS, A::DEPTH> mixture;
    i64 rows[ROWS];
    int own_keys[ROWS], own_positions[ROWS];
    float slopes[ROWS];
    EACH(r, ROWS) {
        const i64 row = sycl::min(first_row + r, count * sharing - 1), head = kv_head * sharing + row % sharing;
        rows[r] = (first_token + row / sharing) * a.heads + head, own_keys[r] = length - count + row / sharing;
        own_positions[r] = fits ? position(own_keys[r]) : 0, slopes[r] = a.slopes.or_zero(head);
        mixture.queries[r] = Head<A::DEPTH>::at(a.query, rows[r], a.head_dim);
    }
    // The splits share the keys that are in use, which only the device knows.
    const i64 oldest = std::max<i64>(own_keys[0] - a.window + 1, 0), newest = fits ? own_keys[ROWS - 1] : -1;
    const i64 share = cdiv(newest + 1 - oldest, a.splits * LANES) * LANES, begin = oldest + split * share;
    for (i64 first = begin; first < begin + share && first <= newest; first += LANES) {
        const int key = first + lane(), block_size = a.block_size, place = key <= newest ? position(key) : -1;
        const i64 block = place < 0 ? -1 : a.table[sequence * a.table_width + key / block_size];
        const i64 index = block < 0 || block >= a.blocks ? -1 : (block * a.kv_heads + kv_head) * block_size + key % block_size;
        float biases[ROWS];
        EACH(r, ROWS) biases[r] = key > own_keys[r] || own_keys[r] - key >= a.window ? -INF : slopes[r] * (place - own_positions[r]);
        mixture.take(a.keys, a.values, a.head_dim, a.scale, index, biases);
    }
    EACH(r, ROWS) {
        const float total = fits ? mixture.totals[r] : NOT_A_NUMBER;
        const i64 entry = rows[r] * a.splits + split;
        if (first_row + r >= count * sharing) continue;
        if (!a.partials) {
            mixture.mixed[r].store(a.out, rows[r], a.head_dim, total == 0 ? 0 : 1 / total);
        } else {
            mixture.mixed[r].store(a.partials, entry, a.head_dim, 1);
            if (!lane()) a.tops[entry] = mixture.tops[r], a.totals[entry] = total;
        }
    }
}

KERNEL(merge_splits, tokens * heads, items_for(head_dim)) {
    const i64 begin = group_id() * a.splits, end = begin + a.splits;
    float top = LOWEST;
    for (i64 entry = begin; entry < end; entry++) top = sycl::fmax(top, a.tops[entry]);
    FOR_ITEMS(i, 0, a.head_dim) {
        float mixed = 0, total = 0;
        for (i64 entry = begin; entry < end; entry++) {
            const float fade = sycl::exp(a.tops[entry] - top);
            mixed += a.partials[entry * a.head_dim + i] * fade, total += a.totals[entry] * fade;
        }
        a.out[group_id() * a.head_dim + i] = total == 0 ? 0 : mixed / total;
    }
}

// With packed sequences, a token is counted over the whole batch.
template <typename A> INLINE i64 first_key(const A &a, i64 token) {
    const i64 place = token % a.tokens;
    return token - place + std::clamp<i64>(a.first_keys[token], 0, place);
}

KERNEL(varlen_attention_forward, cdiv(cdiv(batch * tokens * heads, kv_heads * ROWS) * kv_heads, SUB_GROUPS)) {
    constexpr int ROWS = A::ROWS;
    const i64 sharing = a.heads / a.kv_heads, count = a.batch * a.tokens * sharing, tiles = cdiv(count, ROWS);
    const i64 first_row = global_sub_group_id() % tiles * ROWS, kv_head = global_sub_group_id() / tiles;
    if (kv_head >= a.kv_heads) return;
    Mixture<ROWS, A::DEPTH> mixture;
    i64 rows[ROWS], tokens[ROWS], firsts[ROWS];
    EACH(r, ROWS) {
        const i64 row = sycl::min(first_row + r, count - 1);
        tokens[r] = row / sharing, firsts[r] = first_key(a, tokens[r]);
        rows[r] = tokens[r] * a.heads + kv_head * sharing + row % sharing;
        mixture.queries[r] = Head<A::DEPTH>::at(a.query, rows[r], a.head_dim);
    }
    for (i64 first = firsts[0]; first <= tokens[ROWS - 1]; first += LANES) {
        const i64 key = first + lane();
        float biases[ROWS];
        EACH(r, ROWS) biases[r] = firsts[r] <= key && key <= tokens[r] ? 0 : -INF;
        mixture.take(a.key, a.value, a.head_dim, a.scale, key <= tokens[ROWS - 1] ? key * a.kv_heads + kv_head : -1, biases);
    }
    EACH(r, ROWS) {
        if (first_row + r >= count) continue;
        mixture.mixed[r].store(a.out, rows[r], a.head_dim, 1 / mixture.totals[r]);
        if (!lane()) a.log_sums[rows[r]] = mixture.tops[r] + sycl::log(mixture.totals[r]);
    }
}

// It leaves each row's product of its result and its gradient in `alongs`, for the next kernel.
KERNEL(differentiate_queries, cdiv(batch * tokens * heads, SUB_GROUPS)) {
    using H = Head<A::DEPTH>;
    const i64 row = global_sub_group_id(), token = row / a.heads, size = a.head_dim;
    if (token >= a.batch * a.tokens) return;
    const i64 kv_head = row % a.heads / (a.heads / a.kv_heads);
    const H query = H::at(a.query, row, size), grad = H::at(a.grad, row, size);
    const float along = grad.dot(H::at(a.out, row, size)), log_sum = a.log_sums[row];
    H total;
    for (i64 n = first_key(a, token); n <= token; n++) {
        const H key = H::at(a.key, n * a.kv_heads + kv_head, size), value = H::at(a.value, n * a.kv_heads + kv_head, size);
        total.add(key, sycl::exp(query.dot(key) * a.scale - log_sum) * (grad.dot(value) - along));
    }
    total.store(a.grad_query, row, size, a.scale);
    if (!lane()) a.alongs[row] = along;
}

KERNEL(differentiate_keys, cdiv(batch * tokens * kv_heads, SUB_GROUPS)) {
    using H = Head<A::DEPTH>;
    const i64 count = a.batch * a.tokens, own = global_sub_group_id() % count, kv_head = global_sub_group_id() / count;
    if (kv_head >= a.kv_heads) return;
    const i64 index = own * a.kv_heads + kv_head, sharing = a.heads / a.kv_heads, size = a.head_dim;
    const i64 place = own % a.tokens, end = own - place + a.tokens;
    const H key = H::at(a.key, index, size), value = H::at(a.value, index, size);
    H key_total, value_total;
    for (i64 token = own; token < end && a.first_keys[token] <= place; token++)
        for (i64 n = 0, row = token * a.heads + kv_head * sharing; n < sharing; n++, row++) {
            const H query = H::at(a.query, row, size), grad = H::at(a.grad, row, size);
            const float weight = sycl::exp(query.dot(key) * a.scale - a.log_sums[row]);
            value_total.add(grad, weight), key_total.add(query, weight * (grad.dot(value) - a.alongs[row]));
        }
    key_total.store(a.grad_key, index, size, a.scale), value_total.store(a.grad_value, index, size, 1);
}
