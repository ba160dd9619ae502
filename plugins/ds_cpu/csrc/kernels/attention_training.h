/* What attention's forward and backward passes share.
 *
 * A lane is a sequence's key head, and its rows are the queries that share that head, token by
 * token. A task takes evenly spaced tiles of one lane's rows through blocks of its keys. Vectors
 * run along the rows, so the softmax needs no sums across a vector. */
#pragma once

#include <stdatomic.h>

#include "panel.h"

DS_STRUCT(ds_attention_pass_args,
    const char *query, *key, *value, *grad;
    const uint8_t *mask; /* null for a causal one */
    const int32_t *first_keys; /* of each token in a causal one, or null */
    char *out, *grad_query, *grad_key, *grad_value;
    float *log_sums;
    int64_t dtype, may_pair, batch, masks, tokens, heads, kv_heads, head_dim;
    double scale;
);

enum { KEYS = 64 }; /* in a block */

typedef struct {
    ds_attention_pass_args a;
    int64_t form, words, pitch; /* a head's words, and a staged row's floats */
    int64_t group, rows, lanes, splits, padded_tokens, workspace_size;
    float *workspaces, *partials;
    _Atomic int64_t *claimed;
} pass;

typedef struct {
    int64_t rows, sequence;
    int64_t tokens[TILE], heads[TILE];    /* of each row; a head counts over the whole tensor */
    _Alignas(64) uint32_t seen[2][TILE]; /* a bit for each key of the current block */
} tile;

DS_INLINE pass plan_pass(const ds_attention_pass_args *a, int64_t threads) {
    pass p = {.a = *a, .form = form_of(a->dtype, a->may_pair), .group = a->heads / a->kv_heads};
    p.words = words_in(a->head_dim, p.form), p.pitch = ds_round_up(a->head_dim, TILE);
    p.rows = a->tokens * p.group, p.lanes = a->batch * a->kv_heads;
    p.padded_tokens = ds_round_up(a->tokens, KEYS);
    /* Few lanes are split until the threads get equal shares. */
    for (p.splits = 1; p.lanes * p.splits < 4 * threads && p.lanes * p.splits % threads;) p.splits++;
    p.splits = ds_min(p.splits, (p.rows + TILE - 1) / TILE);
    return p;
}

DS_INLINE float *carve(float **workspace, int64_t floats) { return (*workspace += floats) - floats; }

/* In bytes, for the keys, the values and their gradients. */
DS_INLINE int64_t key_offset(const pass *p, int64_t lane, int64_t token) {
    int64_t head = (lane / p->a.kv_heads * p->a.tokens + token) * p->a.kv_heads + lane % p->a.kv_heads;
    return head * p->a.head_dim * ds_element_size(p->a.dtype);
}

DS_INLINE int64_t row_offset(const pass *p, const tile *t, int64_t row) {
    return t->heads[row] * p->a.head_dim * ds_element_size(p->a.dtype);
}

DS_INLINE void open_tile(const pass *p, tile *t, int64_t lane, int64_t first_row) {
    t->rows = ds_min(TILE, p->rows - first_row), t->sequence = lane / p->a.kv_heads;
    const int64_t first_head = t->sequence * p->a.tokens * p->a.heads + lane % p->a.kv_heads * p->group;
    int64_t token = first_row / p->group, member = first_row % p->group;
    for (int64_t row = 0; row < t->rows; row++) {
        t->tokens[row] = token, t->heads[row] = first_head + token * p->a.heads + member;
        if (++member == p->group) member = 0, token++;
    }
}

DS_INLINE int64_t first_key(const pass *p, const tile *t, int64_t token) {
    const int64_t given = p->a.first_keys ? p->a.first_keys[t->sequence * p->a.tokens + token] : 0;
    return given < 0 ? 0 : given;
}

DS_INLINE int64_t start_of_keys(const pass *p, const tile *t) { return first_key(p, t, t->tokens[0]) / KEYS * KEYS; }

DS_INLINE uint64_t lowest_bits(int64_t count) { return count <= 0 ? 0 : count >= KEYS ? ~0ull : (1ull << count) - 1; }

DS_INLINE int64_t end_of_keys(const pass *p, const tile *t) {
    return p->a.mask ? p->a.tokens : t->tokens[t->rows - 1] + 1;
}

DS_INLINE uint64_t keys_seen(const pass *p, const tile *t, int64_t token, int64_t first) {
    if (!p->a.mask) return lowest_bits(token + 1 - first) & ~lowest_bits(first_key(p, t, token) - first);
    const uint8_t *row = p->a.mask + (t->sequence % p->a.masks * p->a.tokens + token) * p->a.tokens + first;
    uint64_t flags[KEYS / 8] = {0}, bits = 0;
    if (first + KEYS <= p->a.tokens) memcpy(flags, row, KEYS);
    else memcpy(flags, row, p->a.tokens - first);
    /* The product gathers the lowest bit of each byte in its top byte. */
    for (int k = 0; k < KEYS / 8; k++) bits |= flags[k] * 0x0102040810204080 >> 56 << 8 * k;
    return bits;
}

/* How many of a block's keys to visit, in whole panels. `is_masked` says if some row misses one. */
DS_INLINE int64_t open_block(const pass *p, tile *t, int64_t first, int *is_masked) {
    uint64_t bits = 0, by_any = 0, by_all = ~0ull;
    for (int64_t row = 0; row < TILE; row++) {
        if (row >= t->rows) bits = 0;
        else if (!row || t->tokens[row] != t->tokens[row - 1]) bits = keys_seen(p, t, t->tokens[row], first);
        t->seen[0][row] = bits, t->seen[1][row] = bits >> 32;
        by_any |= bits, by_all &= bits;
    }
    *is_masked = by_all != ~0ull;
    return by_any ? ds_round_up(KEYS - __builtin_clzll(by_any), PANEL) : 0;
}

DS_INLINE vec masked(const tile *t, int64_t key, int half, vec scores) {
    uvec seen = (uvec)load(t->seen[key / 32], DS_F32, half * LANES, LANES);
    return choose((ivec)(seen << (uint32_t)(31 - key % 32)) >> 31, scores, splat(-INFINITY));
}

/* Two values in each word, rounded to bfloat16. */
DS_INLINE vec paired(vec first, vec second) {
    return (vec)(((uvec)first + 0x8000) >> 16 | (((uvec)second + 0x8000) & 0xffff0000));
}

/* Floats from a row of `head_dim` elements. A null row, and what is past its end, read as zeros. */
DS_INLINE vec floats_of(const pass *p, const char *row, int form, int64_t at) {
    return row && at < p->a.head_dim ? load_words_within(row, dtype_of(form), at, p->a.head_dim) : splat(0);
}

/* As [key][word], for products that sum over a head's elements. */
DS_INLINE void stage_keys(const pass *p, int form, const char *source, int64_t lane, float *to) {
    for (int64_t key = 0; key < p->a.tokens; key++, to += p->pitch) {
        const char *row = source + key_offset(p, lane, key);
        for (int64_t at = 0; at < p->words; at += LANES) put(to, at, load_words_within(row, form, at, p->a.head_dim));
    }
    memset(to, 0, (p->padded_tokens - p->a.tokens) * p->pitch * sizeof(float));
}

/* As [word of keys][element], for products that sum over the keys. */
DS_INLINE void stage_key_words(const pass *p, int form, const char *source, int64_t lane, float *to) {
    for (int64_t key = 0; key < p->padded_tokens; key += per_word(form), to += p->pitch) {
        const char *row = key < p->a.tokens ? source + key_offset(p, lane, key) : NULL;
        const char *next = key + 1 < p->a.tokens ? source + key_offset(p, lane, key + 1) : NULL;
        for (int64_t at = 0; at < p->pitch; at += LANES) {
            vec x = floats_of(p, row, form, at);
            put(to, at, form == PAIRS ? paired(x, floats_of(p, next, form, at)) : x);
        }
    }
}

/* A tile's rows as [word][row]. */
DS_INLINE void stage_columns(const pass *p, const tile *t, int form, const char *source, float *to) {
    for (int64_t row = 0; row < TILE; row += LANES)
        for (int64_t at = 0; at < p->words; at += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++)
                square[k] = row + k < t->rows
                    ? load_words_within(source + row_offset(p, t, row + k), form, at, p->a.head_dim) : splat(0);
            transpose(square);
            for (int k = 0; k < LANES; k++) put(to, (at + k) * TILE + row, square[k]);
        }
}

/* Stores [element][row] sums as a tile's rows, each times its factor. */
static __attribute__((noinline)) void store_columns(const pass *p, const tile *t, const float *sums,
                                                    const vec factors[2], char *target) {
    for (int64_t row = 0; row < t->rows; row += LANES)
        for (int64_t at = 0; at < p->a.head_dim; at += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++) square[k] = get(sums, (at + k) * TILE + row) * factors[row / LANES];
            transpose(square);
            for (int64_t k = 0; k < ds_min(LANES, t->rows - row); k++) {
                char *to = target + row_offset(p, t, row + k);
                if (at + LANES <= p->a.head_dim) store(to, p->a.dtype, at, LANES, square[k]);
                else store(to, p->a.dtype, at, p->a.head_dim - at, square[k]);
            }
        }
}

/* The left operand of a product: word k of its row n is at words[n * by_row + k * by_depth]. */
typedef struct {
    const float *words;
    int64_t rows, by_row, by_depth;
} matrix;

DS_INLINE void multiply_words(int form, matrix left, const float *right, int64_t depth, float *sums,
                              int64_t pitch, const vec *kept) {
    for (int64_t row = 0; row < left.rows; row += PANEL, sums += PANEL * pitch) {
        vec panel[PANEL][2] = {0};
        multiply_panel(form, panel, left.words + row * left.by_row, left.by_row, left.by_depth, right, depth);
        UNROLLED for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) {
                const int64_t at = n * pitch + h * LANES;
                put(sums, at, kept ? fused(get(sums, at), kept[h], panel[n][h]) : panel[n][h]);
            }
    }
}

/* sums[row][TILE] = left x right[depth][TILE], plus the old sums times `kept` if that is given. */
static __attribute__((noinline)) void multiply(const pass *p, matrix left, const float *right, int64_t depth,
                                               float *sums, int64_t pitch, const vec *kept) {
    FOR_WORDS(p->form, W, multiply_words(W, left, right, depth, sums, pitch, kept))
}
