/* What the parts of grouped_attention.c share: the call's plan, and one task of it. */
#pragma once

#include "panel.h"

DS_STRUCT(ds_attention_args,
    const char *query, *keys, *values;
    const int32_t *positions, *past;
    const float *slopes;
    char *out;
    int64_t dtype, may_pair, batch, tokens, heads, kv_heads, head_dim, capacity, span, dropped, window;
    double scale;
);

enum {
    KEYS = 64,             /* in a block */
    FEW = TILE / 4 + 2,    /* rows, up to which dot products beat a partly empty tile */
    STRIP = 4 * LANES,     /* elements of a value that one row sums at a time */
    TOGETHER = 4,          /* of a few rows, that share each load of a key or a value */
    MOST_SPLITS = 16,
};

typedef struct {
    ds_attention_args a;
    int64_t form, words, pitch; /* a key's words, and a staged row's floats */
    int64_t group, rows, tiles, splits, slot, window, workspace_size;
    float *workspaces, *partials;
    _Atomic int64_t *unclaimed;
} plan;

/* A row's query, sums and scores are at [row][...] if the rows are few, else at [...][row]. */
typedef struct {
    int64_t lane, first_row, rows; /* a lane is a sequence's key head */
    const int32_t *positions;      /* by slot */
    float *query, *mixed, *keys, *values, *scores;
    _Alignas(64) float top[TILE], total[TILE], slopes[TILE];
    _Alignas(64) int32_t slots[TILE], places[TILE];
} task;

DS_INLINE ivec get_integers(const int32_t *base, int64_t at) { return (ivec)load(base, DS_F32, at, LANES); }

DS_INLINE int64_t head_of(const plan *p, int64_t lane, int64_t row) {
    return lane % p->a.kv_heads * p->group + row % p->group;
}

/* Where a row starts in `query` and in `out`. */
DS_INLINE int64_t start_of(const plan *p, int64_t lane, int64_t row) {
    int64_t token = lane / p->a.kv_heads * p->a.tokens + row / p->group;
    return (token * p->a.heads + head_of(p, lane, row)) * p->a.head_dim;
}

DS_INLINE int64_t cache_offset(const plan *p, const task *t, int64_t slot) {
    return (t->lane * p->a.capacity + slot) * p->a.head_dim * ds_element_size(p->a.dtype);
}

/* Scaled scores with their ALiBi, and minus infinity for keys that are not seen. */
DS_INLINE vec logits(const plan *p, vec scaled, ivec age, ivec key_places, ivec own_places, vec slopes) {
    vec alibi = __builtin_convertvector(key_places - own_places, vec) * slopes;
    ivec is_seen = (age >= 0) & (age < (int32_t)p->window) & (key_places >= 0);
    return choose(is_seen, scaled + alibi, splat(-INFINITY));
}
