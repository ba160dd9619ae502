// The ops of recurrent layers. A state stays in registers while its sequence's tokens go by.

struct Sequence {
    i64 begin, end;
    template <typename A> Sequence(const A &a, i64 n)
        : begin(sycl::max(a.starts[n], 0)), end(std::min<i64>(a.starts[n + 1], a.tokens)) {}
};

// One channel of one sequence.
template <int WIDTH> struct Window {
    i64 sequence, channel;
    float inputs[WIDTH] = {}, weights[WIDTH], bias;

    template <typename A> bool open(const A &a) {
        sequence = group_id() / cdiv(a.channels, ITEMS), channel = group_id() % cdiv(a.channels, ITEMS) * ITEMS + item_id();
        if (channel >= a.channels) return false;
        EACH(k, WIDTH) weights[k] = a.weight[channel * WIDTH + k];
        bias = a.bias.or_zero(channel);
        return true;
    }
    float advance(float x) {
        float total = bias;
        EACH(k, WIDTH) inputs[k] = k + 1 < WIDTH ? inputs[k + 1] : x, total += inputs[k] * weights[k];
        return total;
    }
};

KERNEL(causal_conv, sequences * cdiv(channels, ITEMS)) {
    Window<A::WIDTH> w;
    if (!w.open(a)) return;
    const Sequence s(a, w.sequence);
    const auto state = [&](i64 slot, int k) -> float & { return a.states[(slot * A::WIDTH + k) * a.channels + w.channel]; };
    const i64 source = a.sources[w.sequence];
    if (0 <= source && source < a.slots) EACH(k, A::WIDTH) w.inputs[k] = state(source, k);
    for (i64 token = s.begin; token < s.end; token++) {
        const float total = w.advance(a.x[token * a.channels + w.channel]);
        const i64 target = a.targets[token];
        a.out[token * a.channels + w.channel] = a.activated ? Activated(total, silu).value : total;
        if (0 <= target && target < a.slots) EACH(k, A::WIDTH) state(target, k) = w.inputs[k];
    }
}

// `partials` gets each sequence's gradients of the weights, and then of the bias.
KERNEL(causal_conv_backward, sequences * cdiv(channels, ITEMS)) {
    constexpr int WIDTH = A::WIDTH;
    Window<WIDTH> w;
    if (!w.open(a)) return;
    const Sequence s(a, w.sequence);
    float sums[WIDTH + 1] = {}, pending[WIDTH + 1] = {};  // an input's gradient is whole as it leaves the window
    for (i64 token = s.begin; token < s.end + WIDTH - 1; token++) {
        float slope = 0;
        if (token < s.end) {
            const float total = w.advance(a.x[token * a.channels + w.channel]);
            slope = a.grad[token * a.channels + w.channel] * (a.activated ? Activated(total, silu).slope : 1);
        }
        EACH(k, WIDTH) sums[k] += slope * w.inputs[k], pending[k] = pending[k + 1] + slope * w.weights[k];
        sums[WIDTH] += slope;
        if (token - WIDTH + 1 >= s.begin) a.grad_x[(token - WIDTH + 1) * a.channels + w.channel] = pending[0];
    }
    EACH(k, WIDTH + 1) a.partials[(w.sequence * (WIDTH + 1) + k) * a.channels + w.channel] = sums[k];
}

// What the delta rule needs of each token and head, found before the tokens must go in order.
enum { DECAY, BETA, QUERY_FACTOR, KEY_FACTOR, GATES };

template <typename A> INLINE i64 row_size(const A &a) { return 2 * a.key_heads * a.key_dim + a.heads * a.value_dim; }

// Where a token's query (0) or key (1) starts in `qkv`.
template <typename A> INLINE i64 vector_at(const A &a, i64 token, int part, i64 key_head) {
    return token * row_size(a) + (part * a.key_heads + key_head) * a.key_dim;
}

KERNEL(delta_gates, cdiv(tokens * heads, SUB_GROUPS)) {
    const i64 id = global_sub_group_id(), token = id / a.heads, head = id % a.heads;
    if (token >= a.tokens) return;
    EACH(part, 2) {
        const i64 start = vector_at(a, token, part, head / (a.heads / a.key_heads));
        float squares = 0;
        FOR_LANES(i, a.key_dim) squares += a.qkv[start + i] * a.qkv[start + i];
        const float factor = sycl::rsqrt(sum(sub_group(), squares) + 1e-6f);
        if (!lane()) a.gates[id * GATES + QUERY_FACTOR + part] = factor;
    }
    if (lane()) return;
    const float x = a.a[id] + a.dt_bias[head], softplus = x > 20 ? x : sycl::log1p(sycl::exp(x));
    a.gates[id * GATES + DECAY] = sycl::exp(-sycl::exp(float(a.a_log[head])) * softplus);
    a.gates[id * GATES + BETA] = sigmoid(a.b[id]);
}

// Columns of a state do not affect each other. A sub-group takes COLUMNS, with its lanes along
// the key, and a work-group takes a tile of neighbouring ones.
template <typename A> struct Strip {
    static constexpr int DEPTH = A::DEPTH, COLUMNS = A::COLUMNS;
    using Vector = float[DEPTH];
    using State = Vector[COLUMNS];
    const A &a;
    const i64 tile = group_id() % a.tiles, head = group_id() / a.tiles % a.heads, sequence = group_id() / a.tiles / a.heads;
    const i64 column = (tile * SUB_GROUPS + sub_group_id()) * COLUMNS, key_head = head / (a.heads / a.key_heads);

    bool has(int c) const { return column + c < a.value_dim; }
    i64 result_at(i64 token, int c) const { return (token * a.heads + head) * a.value_dim + column + c; }
    i64 value_at(i64 token, int c) const { return vector_at(a, token, 2, 0) + head * a.value_dim + column + c; }
    float gate(i64 token, int which) const { return a.gates[(token * a.heads + head) * GATES + which]; }
    void load_unit(i64 token, int part, Vector &to) const {
        const i64 start = vector_at(a, token, part, key_head) + lane();
        const float factor = gate(token, QUERY_FACTOR + part);
        EACH(d, DEPTH) to[d] = d * LANES + lane() < a.key_dim ? a.qkv[start + d * LANES] * factor : 0;
    }
    void exchange(State &state, i64 slot, bool saves) const {
        EACH(d, DEPTH) EACH(c, COLUMNS) {
            if (d * LANES + lane() >= a.key_dim || !has(c)) continue;
            float &stored = a.states[((slot * a.heads + head) * a.key_dim + d * LANES + lane()) * a.value_dim + column + c];
            if (saves) stored = state[c][d];
            else state[c][d] = stored;
        }
    }
    // For the backward pass, the state before each CHUNK of a sequence is kept.
    i64 checkpoint(const Sequence &s, i64 token) const { return s.begin / A::CHUNK + sequence + (token - s.begin) / A::CHUNK; }
    static float dot(const Vector &x, const Vector &y) {
        float total = 0;
        EACH(d, DEPTH) total += x[d] * y[d];
        return sum(sub_group(), total);
    }
};

// With `misses`, it leaves checkpoints and each `value - key @ S` in place of the results.
KERNEL(gated_delta_rule, sequences * heads * tiles) {
    const Strip<A> strip{a};
    const Sequence s(a, strip.sequence);
    if (!strip.has(0)) return;
    typename Strip<A>::State state = {};
    typename Strip<A>::Vector query, key;
    const i64 source = a.sources ? a.sources[strip.sequence] : -1;
    if (0 <= source && source < a.slots) strip.exchange(state, source, false);
    for (i64 token = s.begin; token < s.end; token++) {
        if (a.misses && (token - s.begin) % A::CHUNK == 0) strip.exchange(state, strip.checkpoint(s, token), true);
        strip.load_unit(token, 0, query), strip.load_unit(token, 1, key);
        const float decay = strip.gate(token, DECAY), beta = strip.gate(token, BETA);
        EACH(c, A::COLUMNS) {
            if (!strip.has(c)) continue;
            const float miss = a.qkv[strip.value_at(token, c)] - decay * strip.dot(key, state[c]);
            EACH(d, A::DEPTH) state[c][d] = state[c][d] * decay + key[d] * (beta * miss);
            const float result = strip.dot(query, state[c]) * a.scale;
            if (!lane()) (a.misses ? a.misses : a.out)[strip.result_at(token, c)] = a.misses ? miss : result;
        }
        const i64 target = a.targets ? a.targets[token] : -1;
        if (0 <= target && target < a.slots) strip.exchange(state, target, true);
    }
}

// Each token's state is built again from a checkpoint, since undoing a strong decay would lose it.
// `parts` gets each tile's gradients of the unit query, the unit key, the log decay and beta.
KERNEL(gated_delta_rule_backward, sequences * heads * tiles, ITEMS, SUB_GROUPS * (2 * DEPTH * LANES + 2)) {
    constexpr int DEPTH = A::DEPTH, SIZE = 2 * DEPTH * LANES + 2;
    const Strip<A> strip{a};
    const Sequence s(a, strip.sequence);
    typename Strip<A>::State slopes = {};
    for (i64 token = s.end - 1; token >= s.begin; token--) {
        typename Strip<A>::State state = {};
        typename Strip<A>::Vector query, key, grad_query = {}, grad_key = {};
        strip.exchange(state, strip.checkpoint(s, token), false);
        for (i64 earlier = token - (token - s.begin) % A::CHUNK; earlier < token; earlier++) {
            strip.load_unit(earlier, 1, key);
            const float decay = strip.gate(earlier, DECAY), beta = strip.gate(earlier, BETA);
            EACH(c, A::COLUMNS) {
                const float delta = strip.has(c) ? beta * a.misses[strip.result_at(earlier, c)] : 0;
                EACH(d, DEPTH) state[c][d] = state[c][d] * decay + key[d] * delta;
            }
        }
        strip.load_unit(token, 0, query), strip.load_unit(token, 1, key);
        const float decay = strip.gate(token, DECAY), beta = strip.gate(token, BETA);
        float grad_log_decay = 0, grad_beta = 0;
        EACH(c, A::COLUMNS) {
            const float grad = strip.has(c) ? a.grad[strip.result_at(token, c)] * a.scale : 0;
            const float miss = strip.has(c) ? a.misses[strip.result_at(token, c)] : 0;
            EACH(d, DEPTH) slopes[c][d] += query[d] * grad;
            const float grad_delta = strip.dot(key, slopes[c]), grad_value = beta * grad_delta;
            EACH(d, DEPTH) {
                const float decayed = state[c][d] * decay, slope = slopes[c][d] - key[d] * grad_value;
                grad_query[d] += (decayed + key[d] * (beta * miss)) * grad;
                grad_key[d] += slopes[c][d] * (beta * miss) - decayed * grad_value;
                grad_log_decay += slope * decayed, slopes[c][d] = slope * decay;
            }
            grad_beta += grad_delta * miss;
            if (!lane() && strip.has(c)) a.grad_qkv[strip.value_at(token, c)] = grad_value;
        }
        float *own = local + sub_group_id() * SIZE;
        EACH(d, DEPTH) own[d * LANES + lane()] = grad_query[d], own[(DEPTH + d) * LANES + lane()] = grad_key[d];
        grad_log_decay = sum(sub_group(), grad_log_decay);
        if (!lane()) own[SIZE - 2] = grad_log_decay, own[SIZE - 1] = grad_beta;
        group_barrier(group());
        FOR_ITEMS(i, 0, SIZE) {
            float total = 0;
            EACH(n, SUB_GROUPS) total += local[n * SIZE + i];
            a.parts[((token * a.heads + strip.head) * a.tiles + strip.tile) * SIZE + i] = total;
        }
        group_barrier(group());
    }
}

// Sums the parts of a query's or a key's gradient, and takes them back through its norm.
KERNEL(delta_norm_backward, cdiv(tokens * key_heads * 2, SUB_GROUPS)) {
    constexpr int SIZE = 2 * A::DEPTH * LANES + 2;
    const i64 id = global_sub_group_id(), part = id % 2, key_head = id / 2 % a.key_heads, token = id / 2 / a.key_heads;
    if (token >= a.tokens) return;
    const i64 sharing = a.heads / a.key_heads, first = token * a.heads + key_head * sharing;
    const i64 start = vector_at(a, token, part, key_head) + lane();
    const float factor = a.gates[first * GATES + QUERY_FACTOR + part];
    float units[A::DEPTH], slopes[A::DEPTH] = {}, along = 0;
    EACH(d, A::DEPTH) {
        for (i64 n = first * a.tiles; n < (first + sharing) * a.tiles; n++)
            slopes[d] += a.parts[n * SIZE + (part * A::DEPTH + d) * LANES + lane()];
        units[d] = d * LANES + lane() < a.key_dim ? a.qkv[start + d * LANES] * factor : 0;
        along += units[d] * slopes[d];
    }
    along = sum(sub_group(), along);
    EACH(d, A::DEPTH) if (d * LANES + lane() < a.key_dim) a.grad_qkv[start + d * LANES] = (slopes[d] - units[d] * along) * factor;
}
