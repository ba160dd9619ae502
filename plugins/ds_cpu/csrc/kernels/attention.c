/* The attention kernels, over a range of rows: one for each batch, head and token. */
#include <float.h>

#include "maths.h"

DS_STRUCT(ds_split_args,
    const void *qkv, *bias;
    void *query, *keys, *values;
    int64_t dtype, interleaved, batch, heads, tokens, head_dim, capacity, start;
);
DS_STRUCT(ds_biases,
    const float *slopes;
    const int32_t *positions;
    int64_t batch, heads, length;
    double scale;
);
DS_STRUCT(ds_softmax_args, void *scores; int64_t dtype, queries; ds_biases biases;);
DS_STRUCT(ds_attend_args,
    const void *query, *keys, *values;
    void *out;
    int64_t dtype, head_dim, capacity;
    ds_biases biases;
);

DS_INLINE void split_row(ds_split_args a, int dtype, int64_t row) {
    int64_t token = row % a.tokens, lane = row / a.tokens, head = lane % a.heads;
    int64_t source = (lane / a.heads * a.tokens + token) * 3 * a.heads * a.head_dim;
    for (int part = 0; part < 3; part++) {
        void *target = part == 0 ? a.query : part == 1 ? a.keys : a.values;
        int64_t to = (part ? lane * a.capacity + a.start + token : row) * a.head_dim;
        int64_t from = (a.interleaved ? head * 3 + part : part * a.heads + head) * a.head_dim;
        EACH_VECTOR(a.head_dim, {
            vec x = load(a.qkv, dtype, source + from + at, count);
            store(target, dtype, to + at, count, x + load(a.bias, dtype, from + at, count));
        });
    }
}

static void split_qkv(const void *args, int64_t row, int64_t end) {
    const ds_split_args a = *(const ds_split_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, split_row(a, D, row))
}

/* One query's view of the keys. */
typedef struct {
    const int32_t *positions;
    int32_t own;
    float slope, scale;
} sight;

DS_INLINE sight sight_of(ds_biases b, int64_t lane, int64_t token) {
    const int32_t *positions = b.positions + lane / b.heads * b.length;
    return (sight){positions, positions[token], b.slopes[lane % b.heads], b.scale};
}

/* Scaled scores with their ALiBi, and minus infinity for padding and unused lanes. */
DS_INLINE vec logits(sight s, vec scores, int64_t at, int64_t count) {
    ivec places = (ivec)load(s.positions, DS_F32, at, count);
    vec alibi = __builtin_convertvector(places - s.own, vec) * s.slope;
    return choose((places >= 0) & first_lanes(count), scores * s.scale + alibi, splat(-INFINITY));
}

DS_INLINE void softmax_row(ds_softmax_args a, int dtype, int64_t row) {
    int64_t length = a.biases.length, seen = length - a.queries + row % a.queries + 1;
    char *x = (char *)a.scores + row * length * ds_element_size(dtype);
    sight s = sight_of(a.biases, row / a.queries, seen - 1);
    vec highest = splat(-FLT_MAX), sum = {0};
    EACH_VECTOR(seen, highest = maximum(highest, logits(s, load(x, dtype, at, count), at, count)));
    float top = lane_max(highest);
    /* fp32 keeps its exponentials; 16 bits would round them twice, so there they are redone. */
    EACH_VECTOR(seen, {
        vec weight = exponential(logits(s, load(x, dtype, at, count), at, count) - top);
        if (dtype == DS_F32) store(x, dtype, at, count, weight);
        sum += weight;
    });
    float total = lane_sum(sum), share = total ? 1 / total : 0;
    EACH_VECTOR(seen, {
        vec weight = load(x, dtype, at, count);
        if (dtype != DS_F32) weight = exponential(logits(s, weight, at, count) - top);
        store(x, dtype, at, count, weight * share);
    });
    memset(x + seen * ds_element_size(dtype), 0, (length - seen) * ds_element_size(dtype));
}

static void masked_softmax(const void *args, int64_t row, int64_t end) {
    const ds_softmax_args a = *(const ds_softmax_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, softmax_row(a, D, row))
}

/* One pass over the cache, a block of keys at a time, rescaling when the top score rises. */
DS_INLINE void attend_row(ds_attend_args a, int dtype, int64_t row) {
    enum { KEYS = 128 };
    const int64_t head_dim = a.head_dim;
    float query[head_dim + LANES], mixed[head_dim + LANES], weights[KEYS], top = -FLT_MAX, total = 0;
    sight s = sight_of(a.biases, row, a.biases.length - 1);
    memset(mixed, 0, sizeof mixed);
    EACH_VECTOR(head_dim,
                store(query, DS_F32, at, LANES, load(a.query, dtype, row * head_dim + at, count)));
    for (int64_t first = 0; first < a.biases.length; first += KEYS) {
        int64_t keys = ds_min(KEYS, a.biases.length - first);
        int64_t start = (row * a.capacity + first) * head_dim;
        for (int64_t key = 0, from = start; key < keys; key++, from += head_dim) {
            vec dot = {0};
            EACH_VECTOR(head_dim, {
                fetch_ahead(a.keys, dtype, from + at);
                __builtin_prefetch((const char *)a.values + (from + at) * ds_element_size(dtype));
                dot = fused(load(a.keys, dtype, from + at, count), load(query, DS_F32, at, LANES),
                            dot);
            });
            weights[key] = lane_sum(dot);
        }
        vec highest = splat(top), sum = {0};
        EACH_VECTOR(keys, {
            vec x = logits(s, load(weights, DS_F32, at, count), first + at, count);
            store(weights, DS_F32, at, LANES, x);
            highest = maximum(highest, x);
        });
        float fade = exponential(splat(top - lane_max(highest)))[0];
        top = lane_max(highest);
        for (int64_t at = 0; at < keys; at += LANES) {
            vec weight = exponential(load(weights, DS_F32, at, LANES) - top);
            store(weights, DS_F32, at, LANES, weight);
            sum += weight;
        }
        total = total * fade + lane_sum(sum);
        for (int64_t at = 0; at < head_dim; at++) mixed[at] *= fade;
        for (int64_t key = 0, from = start; key < keys; key++, from += head_dim) {
            if (weights[key] == 0) continue;
            EACH_VECTOR(head_dim, {
                vec value = load(a.values, dtype, from + at, count);
                store(mixed, DS_F32, at, LANES,
                      fused(value, splat(weights[key]), load(mixed, DS_F32, at, LANES)));
            });
        }
    }
    float share = total ? 1 / total : 0;
    EACH_VECTOR(head_dim, store(a.out, dtype, row * head_dim + at, count,
                             load(mixed, DS_F32, at, LANES) * share));
}

static void attend(const void *args, int64_t row, int64_t end) {
    const ds_attend_args a = *(const ds_attend_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, attend_row(a, D, row))
}

DS_ENTRY(split_qkv, ds_split_args) {
    int64_t rows = args->batch * args->heads * args->tokens;
    ds_each_row(split_qkv, args, rows, 3 * args->head_dim, threads);
}

DS_ENTRY(masked_softmax, ds_softmax_args) {
    const ds_biases *b = &args->biases;
    ds_each_row(masked_softmax, args, b->batch * b->heads * args->queries, b->length, threads);
}

DS_ENTRY(attend, ds_attend_args) {
    const ds_biases *b = &args->biases;
    ds_each_row(attend, args, b->batch * b->heads, b->length * args->head_dim, threads);
}
