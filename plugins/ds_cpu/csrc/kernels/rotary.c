/* Biases, norms and rotary positions for each head, on its way to the queries or the cache. */
#include "rotation.h"

DS_STRUCT(ds_rotary_args,
    const void *query, *key, *value, *query_bias, *key_bias, *value_bias;
    const void *query_weight, *key_weight, *value_weight;
    const float *rotation;
    const int32_t *slots;
    void *keys, *values, *out;
    int64_t dtype, tokens, heads, kv_heads, head_dim, blocks, block_size, rotary_dim, parts;
    double eps, offset;
);

enum { QUERY, KEY, VALUE };

DS_INLINE void normalize(const ds_rotary_args *a, int dtype, const void *weight, float *x) {
    vec squares = {0};
    for (int64_t at = 0; at < a->head_dim; at += LANES)
        squares = fused(load(x, DS_F32, at, LANES), load(x, DS_F32, at, LANES), squares);
    float scale = inverse_rms(squares, a->head_dim, a->eps), offset = a->offset;
    EACH_VECTOR(a->head_dim, {
        vec unit = load(x, DS_F32, at, LANES) * scale;
        store(x, DS_F32, at, LANES, unit * (load(weight, dtype, at, count) + offset));
    });
}

DS_INLINE void rotate(const ds_rotary_args *a, int64_t row, float *x) {
    const float *cos = a->rotation + row * a->rotary_dim;
    rotate_halves(x, x, DS_F32, cos, cos + a->tokens * a->rotary_dim, a->rotary_dim / 2, 0);
}

DS_INLINE void place_heads(const ds_rotary_args *a, int dtype, int part, int64_t row) {
    const void *source = part == QUERY ? a->query : part == KEY ? a->key : a->value;
    const void *bias = part == QUERY ? a->query_bias : part == KEY ? a->key_bias : a->value_bias;
    const void *weight = part == QUERY ? a->query_weight : part == KEY ? a->key_weight : a->value_weight;
    void *target = part == QUERY ? a->out : part == KEY ? a->keys : a->values;
    const int64_t heads = part == QUERY ? a->heads : a->kv_heads, head_dim = a->head_dim;
    const int64_t block = a->slots[row] / a->block_size, slot = a->slots[row] % a->block_size;
    float x[head_dim + LANES];
    for (int64_t head = 0; source && head < heads; head++) {
        int64_t column = (head * a->parts + part % a->parts) * head_dim;
        int64_t from = row * heads * a->parts * head_dim + column;
        int64_t to = part == QUERY ? row * heads + head : (block * heads + head) * a->block_size + slot;
        EACH_VECTOR(head_dim, store(x, DS_F32, at, LANES, load(source, dtype, from + at, count)));
        if (bias) EACH_VECTOR(head_dim, {
            store(x, DS_F32, at, LANES, load(x, DS_F32, at, LANES) + load(bias, dtype, column + at, count));
        });
        if (weight) normalize(a, dtype, weight, x);
        if (a->rotation && part != VALUE) rotate(a, row, x);
        EACH_VECTOR(head_dim,
                    store(target, dtype, to * head_dim + at, count, load(x, DS_F32, at, LANES)));
    }
}

static void place_rows(const void *args, int64_t row, int64_t end) {
    const ds_rotary_args a = *(const ds_rotary_args *)args;
    const int64_t size = a.heads * a.head_dim;
    for (; row < end; row++)
        if (a.slots[row] < 0 || a.slots[row] >= a.blocks * a.block_size)
            fill_with_nan((char *)a.out + row * size * ds_element_size(a.dtype), a.dtype, size);
        else
            UNROLLED for (int part = QUERY; part <= VALUE; part++)
                FOR_DTYPE(a.dtype, D, place_heads(&a, D, part, row))
}

DS_ENTRY(rotate_and_store, ds_rotary_args) {
    ds_each_row(place_rows, args, args->tokens, 2 * args->heads * args->head_dim, threads);
}
