/* The gated delta rule, forward and backward.
 *
 * A state's columns do not mix, so a strip of them stays in the nearest cache while a chunk of
 * tokens goes through it one by one. That costs no more than solving for a chunk at once, and a
 * token's result does not depend on where a sequence was split. */
#include <stdatomic.h>

#include "sequences.h"

DS_STRUCT(ds_delta_args,
    const char *qkv, *a, *b, *a_log, *dt_bias, *grad;
    const int32_t *starts, *sources, *targets;
    float *states, *out, *grad_log_decay, *grad_beta;
    char *grad_qkv;
    int64_t dtype, a_log_dtype, dt_bias_dtype, tokens, heads, key_heads, key_dim, value_dim, sequences, slots;
);

enum {
    WIDTH = 4, /* vectors in a row of a strip */
    STRIP = WIDTH * LANES,
    CHUNK = 64,   /* tokens whose queries and keys are prepared at a time */
    SEGMENT = 16, /* tokens whose states the backward pass holds at a time */
};

typedef vec row[WIDTH];

typedef struct {
    float *query, *key; /* of unit length, and padded with zeros; the query has its scale too */
    float query_factor, key_factor, overlap, decay, beta;
} token;

typedef struct {
    ds_delta_args a;
    int64_t pitch, strips, channels, longest, tasks, workspace_size; /* `pitch` rows make a strip */
    char *workspaces;
    _Atomic int64_t *claimed;
} plan;

static __attribute__((noinline)) vec load_part(const void *base, int dtype, int64_t at, int64_t left) {
    if (left < LANES) return left > 0 ? load(base, dtype, at, left) : splat(0);
    return load(base, dtype, at, LANES);
}

static __attribute__((noinline)) void store_part(void *base, int dtype, int64_t at, int64_t left, vec x) {
    if (left >= LANES) store(base, dtype, at, LANES, x);
    else if (left > 0) store(base, dtype, at, left, x);
}

DS_INLINE int64_t key_column(const plan *p, int is_key, int64_t key_head) {
    return (is_key * p->a.key_heads + key_head) * p->a.key_dim;
}

DS_INLINE int64_t value_column(const plan *p, int64_t head, int64_t strip) {
    return 2 * p->a.key_heads * p->a.key_dim + head * p->a.value_dim + strip * STRIP;
}

static float normalize(const plan *p, int64_t from, float scale, float *to) {
    vec squares = {0};
    for (int64_t at = 0; at < p->pitch; at += LANES) {
        const vec x = load_part(p->a.qkv, p->a.dtype, from + at, p->a.key_dim - at);
        put(to, at, x), squares = fused(x, x, squares);
    }
    const float factor = scale / sqrtf(lane_sum(squares) + 1e-6f);
    for (int64_t at = 0; at < p->pitch; at += LANES) put(to, at, get(to, at) * factor);
    return factor;
}

static void read_keys(const plan *p, int64_t index, int64_t key_head, float *room, token *t) {
    const int64_t start = index * p->channels;
    t->query = room, t->key = room + p->pitch;
    t->query_factor = normalize(p, start + key_column(p, 0, key_head), 1 / sqrtf(p->a.key_dim), t->query);
    t->key_factor = normalize(p, start + key_column(p, 1, key_head), 1, t->key);
    vec products = {0};
    for (int64_t at = 0; at < p->pitch; at += LANES) products = fused(get(t->query, at), get(t->key, at), products);
    t->overlap = lane_sum(products);
}

static float element(const void *base, int dtype, int64_t at) { return load(base, dtype, at, 1)[0]; }

static void read_gates(const ds_delta_args *a, int64_t index, int64_t head, token *t) {
    const float x = element(a->a, a->dtype, index * a->heads + head) + element(a->dt_bias, a->dt_bias_dtype, head);
    const float rate = expf(element(a->a_log, a->a_log_dtype, head));
    t->decay = exponential(splat(-rate * (x > 20 ? x : log1pf(expf(x)))))[0];
    t->beta = 1 / (1 + expf(-element(a->b, a->dtype, index * a->heads + head)));
}

static void read_strip(const plan *p, const void *base, int dtype, int64_t at, int64_t strip, row out) {
    for (int n = 0; n < WIDTH; n++)
        out[n] = load_part(base, dtype, at + n * LANES, p->a.value_dim - strip * STRIP - n * LANES);
}

static void write_strip(const plan *p, void *base, int dtype, int64_t at, int64_t strip, const row x) {
    for (int n = 0; n < WIDTH; n++)
        store_part(base, dtype, at + n * LANES, p->a.value_dim - strip * STRIP - n * LANES, x[n]);
}

/* One token. `missed` comes as the value, and leaves as what the decayed state lacked of it. */
static void advance(int64_t rows, const token *given, const row *before, row *after, row missed, row out) {
    const token t = *given;
    row recalled = {0}, asked = {0}, delta;
    for (int64_t k = 0; k < rows; k++)
        UNROLLED for (int n = 0; n < WIDTH; n++) {
            recalled[n] = fused(splat(t.key[k]), before[k][n], recalled[n]);
            asked[n] = fused(splat(t.query[k]), before[k][n], asked[n]);
        }
    UNROLLED for (int n = 0; n < WIDTH; n++) {
        missed[n] -= t.decay * recalled[n], delta[n] = t.beta * missed[n];
        out[n] = fused(splat(t.overlap), delta[n], t.decay * asked[n]);
    }
    for (int64_t k = 0; k < rows; k++) {
        const vec key = splat(t.key[k]);
        UNROLLED for (int n = 0; n < WIDTH; n++) after[k][n] = fused(key, delta[n], t.decay * before[k][n]);
    }
}

/* Between a head's state as it is stored, and the strips from `first` up to `end`. */
static void move_state(const plan *p, float *stored, row *strips, int64_t first, int64_t end, int saves) {
    for (int64_t k = 0; k < p->a.key_dim; k++)
        for (int64_t strip = first; strip < end; strip++) {
            vec *own = strips[strip * p->pitch + k];
            float *place = stored + k * p->a.value_dim + strip * STRIP;
            if ((strip + 1) * STRIP > p->a.value_dim) {
                if (saves) write_strip(p, place, DS_F32, 0, strip, own);
                else read_strip(p, place, DS_F32, 0, strip, own);
                continue;
            }
            UNROLLED for (int n = 0; n < WIDTH; n++)
                if (saves) put(place, n * LANES, own[n]);
                else own[n] = get(place, n * LANES), fetch_ahead(place, DS_F32, n * LANES + 512);
        }
}

static void forward_task(const plan *p, int64_t sequence, int64_t head, char *workspace) {
    const ds_delta_args *a = &p->a;
    const token_range own = tokens_of(a->starts, sequence, a->tokens);
    const int64_t size = a->key_dim * a->value_dim;
    if (own.start == own.end) return;
    row *strips = (row *)workspace;
    float *keys = (float *)(strips + p->strips * p->pitch);
    float *source = state_in(a->states, a->sources[sequence], a->slots, a->heads * size);
    if (source) move_state(p, source + head * size, strips, 0, p->strips, 0);
    else memset(strips, 0, p->strips * p->pitch * sizeof(row));
    for (int64_t first = own.start; first < own.end; first += CHUNK) {
        const int64_t count = ds_min(CHUNK, own.end - first);
        token tokens[CHUNK];
        for (int64_t k = 0; k < count; k++) {
            read_keys(p, first + k, head / (a->heads / a->key_heads), keys + 2 * k * p->pitch, tokens + k);
            read_gates(a, first + k, head, tokens + k);
        }
        for (int64_t strip = 0; strip < p->strips; strip++)
            for (int64_t index = first; index < first + count; index++) {
                const int64_t value = index * p->channels + value_column(p, head, strip);
                row *state = strips + strip * p->pitch, missed, out;
                read_strip(p, a->qkv, a->dtype, value, strip, missed);
                for (int at = 0; at < STRIP; at += 16) __builtin_prefetch(a->qkv + (value + 2 * p->channels + at) * ds_element_size(a->dtype));
                advance(a->key_dim, tokens + index - first, state, state, missed, out);
                write_strip(p, a->out, DS_F32, (index * a->heads + head) * a->value_dim + strip * STRIP, strip, out);
                float *saved = state_in(a->states, a->targets[index], a->slots, a->heads * size);
                if (saved) move_state(p, saved + head * size, strips, strip, strip + 1, 1);
            }
    }
}

/* What one strip adds to a token's gradients. The query's and the key's follow each other. */
typedef struct {
    float *keys, *log_decay, *beta;
} gradients;

/* `slopes` is the gradient of the state after the token, and becomes that of the one `before`.
 * `value` comes as the gradient of the result, and leaves as that of the value. */
static void retreat(int64_t pitch, const token *given, const row *before, row *slopes, const row missed,
                    row value, gradients into) {
    const token t = *given;
    row out, delta, grad_delta = {0}, grad_value;
    memcpy(out, value, sizeof out);
    for (int64_t k = 0; k < pitch; k++)
        UNROLLED for (int n = 0; n < WIDTH; n++) grad_delta[n] = fused(splat(t.key[k]), slopes[k][n], grad_delta[n]);
    vec beta = {0}, along = {0};
    UNROLLED for (int n = 0; n < WIDTH; n++) {
        grad_delta[n] = fused(splat(t.overlap), out[n], grad_delta[n]);
        value[n] = grad_value[n] = t.beta * grad_delta[n], delta[n] = t.beta * missed[n];
        beta = fused(grad_delta[n], missed[n], beta), along = fused(delta[n], out[n], along);
    }
    const float through_delta = lane_sum(along);
    vec decay = {0};
    for (int64_t at = 0; at < pitch; at += LANES) {
        vec queries[LANES], keys[LANES];
        for (int64_t k = 0; k < LANES; k++) {
            const vec query = splat(t.query[at + k]), minus_key = splat(-t.key[at + k]);
            vec asked = {0}, written = {0}, recalled = {0}, kept = {0};
            UNROLLED for (int n = 0; n < WIDTH; n++) {
                const vec state = before[at + k][n];
                vec slope = fused(query, out[n], slopes[at + k][n]);
                asked = fused(state, out[n], asked), written = fused(slope, delta[n], written);
                recalled = fused(state, grad_value[n], recalled);
                slopes[at + k][n] = slope = t.decay * fused(minus_key, grad_value[n], slope);
                kept = fused(slope, state, kept);
            }
            queries[k] = asked, keys[k] = fused(recalled, splat(-t.decay), written), decay += kept;
        }
        const vec query = fused(lane_sums(queries), splat(t.decay), get(t.key, at) * through_delta);
        put(into.keys, at, get(into.keys, at) + query);
        put(into.keys, pitch + at, get(into.keys, pitch + at) + lane_sums(keys));
    }
    *into.log_decay += lane_sum(decay), *into.beta += lane_sum(beta);
}

typedef struct {
    token *tokens;
    float *keys, *grad_keys;
    row *checkpoints, *states, *slopes; /* the state before each segment, and those within one */
} backward_workspace;

DS_INLINE int64_t backward_bytes(const plan *p) {
    const int64_t strips = p->longest / SEGMENT + 1 + SEGMENT + 1;
    return strips * p->pitch * sizeof(row) + p->longest * (4 * p->pitch * sizeof(float) + sizeof(token));
}

static backward_workspace lay_out(const plan *p, char *workspace) {
    backward_workspace w = {.slopes = (row *)workspace};
    w.states = w.slopes + p->pitch, w.checkpoints = w.states + SEGMENT * p->pitch;
    w.keys = (float *)(w.checkpoints + (p->longest / SEGMENT + 1) * p->pitch);
    w.grad_keys = w.keys + p->longest * 2 * p->pitch;
    w.tokens = (token *)(w.grad_keys + p->longest * 2 * p->pitch);
    return w;
}

static void backward_strip(const plan *p, backward_workspace w, token_range own, int64_t head, int64_t strip) {
    const ds_delta_args *a = &p->a;
    const int64_t pitch = p->pitch, length = own.end - own.start, last = (length - 1) / SEGMENT;
    const int64_t values = own.start * p->channels + value_column(p, head, strip);
    row missed[SEGMENT], out;
    memset(w.checkpoints, 0, pitch * sizeof(row)), memset(w.slopes, 0, pitch * sizeof(row));
    for (int64_t k = 0; k < last * SEGMENT; k++) {
        row *next = w.checkpoints + (k / SEGMENT + 1) * pitch;
        read_strip(p, a->qkv, a->dtype, values + k * p->channels, strip, missed[0]);
        for (int at = 0; at < STRIP; at += 16) __builtin_prefetch(a->qkv + (values + (k + 2) * p->channels + at) * ds_element_size(a->dtype));
        advance(pitch, w.tokens + k, k % SEGMENT ? next : next - pitch, next, missed[0], out);
    }
    for (int64_t segment = last; segment >= 0; segment--) {
        const int64_t first = segment * SEGMENT, count = ds_min(SEGMENT, length - first);
        const row *start = w.checkpoints + segment * pitch;
        row grads[SEGMENT];
        for (int64_t k = 0; k < count; k++) {
            const int64_t gate = (own.start + first + k) * a->heads + head;
            read_strip(p, a->qkv, a->dtype, values + (first + k) * p->channels, strip, missed[k]);
            read_strip(p, a->grad, a->dtype, gate * a->value_dim + strip * STRIP, strip, grads[k]);
        }
        for (int64_t k = 0; k < count; k++)
            advance(pitch, w.tokens + first + k, k ? w.states + (k - 1) * pitch : start, w.states + k * pitch, missed[k], out);
        for (int64_t k = count - 1; k >= 0; k--) {
            const int64_t gate = (own.start + first + k) * a->heads + head;
            const gradients into = {w.grad_keys + (first + k) * 2 * pitch, a->grad_log_decay + gate, a->grad_beta + gate};
            retreat(pitch, w.tokens + first + k, k ? w.states + (k - 1) * pitch : start, w.slopes, missed[k], grads[k], into);
            write_strip(p, a->grad_qkv, a->dtype, values + (first + k) * p->channels, strip, grads[k]);
        }
    }
}

/* Through the division by the length. `normed` has a length of 1 / sqrt(`stretch`). */
static void store_unnormalized(const plan *p, const float *grad, const float *normed, float factor, float stretch,
                               int64_t to) {
    vec products = {0};
    for (int64_t at = 0; at < p->pitch; at += LANES) products = fused(get(grad, at), get(normed, at), products);
    const float along = lane_sum(products) * stretch;
    for (int64_t at = 0; at < p->pitch; at += LANES)
        store_part(p->a.grad_qkv, p->a.dtype, to + at, p->a.key_dim - at, (get(grad, at) - get(normed, at) * along) * factor);
}

static void backward_task(const plan *p, int64_t sequence, int64_t key_head, char *workspace) {
    const ds_delta_args *a = &p->a;
    const token_range own = tokens_of(a->starts, sequence, a->tokens);
    const int64_t length = own.end - own.start, group = a->heads / a->key_heads;
    if (!length) return;
    const backward_workspace w = lay_out(p, workspace);
    memset(w.grad_keys, 0, length * 2 * p->pitch * sizeof(float));
    for (int64_t k = 0; k < length; k++) read_keys(p, own.start + k, key_head, w.keys + 2 * k * p->pitch, w.tokens + k);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
        for (int64_t index = own.start; index < own.end; index++) {
            read_gates(a, index, head, w.tokens + index - own.start);
            a->grad_log_decay[index * a->heads + head] = a->grad_beta[index * a->heads + head] = 0;
        }
        for (int64_t strip = 0; strip < p->strips; strip++) backward_strip(p, w, own, head, strip);
    }
    for (int64_t k = 0; k < length; k++) {
        const token *t = w.tokens + k;
        const float *grad = w.grad_keys + 2 * k * p->pitch;
        const int64_t start = (own.start + k) * p->channels;
        store_unnormalized(p, grad, t->query, t->query_factor, a->key_dim, start + key_column(p, 0, key_head));
        store_unnormalized(p, grad + p->pitch, t->key, t->key_factor, 1, start + key_column(p, 1, key_head));
    }
}

static void run_tasks(const void *context, int64_t thread, int64_t end) {
    const plan *p = context;
    const int64_t each = p->tasks / p->a.sequences;
    for (int64_t task; thread < end && (task = atomic_fetch_add(p->claimed, 1)) < p->tasks;)
        (p->a.grad ? backward_task : forward_task)(p, task / each, task % each, p->workspaces + thread * p->workspace_size);
}

static void run(const ds_delta_args *a, int64_t threads) {
    _Atomic int64_t claimed = 0;
    plan p = {*a, ds_round_up(a->key_dim, LANES), (a->value_dim + STRIP - 1) / STRIP, .claimed = &claimed};
    p.channels = value_column(&p, a->heads, 0), p.tasks = a->sequences * (a->grad ? a->key_heads : a->heads);
    for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
        const token_range own = tokens_of(a->starts, sequence, a->tokens);
        p.longest = ds_max(p.longest, own.end - own.start);
    }
    const int64_t forward_bytes = p.pitch * (p.strips * sizeof(row) + CHUNK * 2 * sizeof(float));
    p.workspace_size = ds_round_up(a->grad ? backward_bytes(&p) : forward_bytes, 64);
    if (a->tokens * a->heads * a->key_dim * a->value_dim < 1 << 15) threads = 1;
    const int64_t workers = ds_min(threads, p.tasks);
    if ((p.workspaces = ds_scratch(workers * p.workspace_size))) ds_parallel(run_tasks, &p, workers, threads);
}

DS_ENTRY(gated_delta_rule, ds_delta_args) { run(args, threads); }
DS_ENTRY(gated_delta_rule_backward, ds_delta_args) { run(args, threads); }
