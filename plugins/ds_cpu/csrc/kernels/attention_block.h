/* Attention of some rows to one block of keys. A row is one token's query head.
 *
 * Vectors run along the keys or along a value, never along the rows. So a row goes through the same
 * arithmetic whether it is decoded alone or is part of a prompt. */
#pragma once

#include "operands.h"

DS_STRUCT(ds_attention_args,
    const char *query, *keys, *values;
    const int32_t *table, *starts, *lengths, *positions;
    const float *slopes;
    char *out;
    int64_t dtype, may_pair, tokens, heads, kv_heads, head_dim, window;
    int64_t blocks, block_size, sequences, table_width;
    double scale;
);

enum {
    KEYS = 64,                      /* at a time, from a multiple of this */
    WIDTH = REGISTERS / 8,          /* vectors in a strip */
    STRIP = WIDTH * LANES,
    HEIGHT = 6,                     /* rows that share each load of a strip */
    MOST_ROWS = 32 * HEIGHT,        /* in a task */
    LARGEST_HEAD = 4096,            /* bytes */
};

typedef struct {
    ds_attention_args a;
    int64_t form, words, pitch, group; /* a key's words, and a staged row's floats */
} shape;

/* A row's sums are followed by a vector of parts of its total, and by one with its top score. */
DS_INLINE int64_t sums_size(const shape *s) { return s->pitch + 2 * LANES; }

typedef struct {
    int64_t sequence, kv_head, first_row, rows;
    float *query, *sums;  /* [row][...] */
    float *keys, *values; /* [word][key] and [key][element] */
    int32_t slots[MOST_ROWS];
} task;

/* A key that nobody sees may hold anything, so it is read from zeros, and its place is -1. */
typedef struct {
    const char *keys[KEYS], *values[KEYS];
    _Alignas(64) int32_t places[KEYS];
} block;

static const _Alignas(64) char zeros[LARGEST_HEAD];

DS_INLINE int32_t place_of(const ds_attention_args *a, int64_t sequence, int64_t slot) {
    return a->positions ? a->positions[sequence * a->table_width * a->block_size + slot] : slot;
}

/* The keys from `first`, of which those from `oldest` up to `end` are wanted. */
static void locate(const shape *s, int64_t sequence, int64_t kv_head, int64_t first, int64_t oldest,
                   int64_t end, block *b) {
    const ds_attention_args *a = &s->a;
    const int64_t size = a->head_dim * ds_element_size(a->dtype);
    for (int k = 0; k < KEYS; k++) b->keys[k] = b->values[k] = zeros;
    memset(b->places, -1, sizeof b->places);
    end = ds_min(end, first + KEYS);
    for (int64_t slot = ds_max(first, oldest), stop; slot < end; slot = stop) {
        const int64_t entry = slot / a->block_size, number = a->table[sequence * a->table_width + entry];
        stop = ds_min(end, (entry + 1) * a->block_size);
        if (number < 0 || number >= a->blocks) continue;
        const int64_t start = ((number * a->kv_heads + kv_head - entry) * a->block_size + first) * size;
        const char *key = a->keys + start, *value = a->values + start;
        const int from = slot - first, to = stop - first;
        for (int k = from; k < to; k++) b->keys[k] = key + k * size, b->values[k] = value + k * size;
        for (int k = from; k < to; k++) b->places[k] = first + k;
        for (int k = from; k < to && a->positions; k++)
            if ((b->places[k] = place_of(a, sequence, first + k)) < 0) b->keys[k] = b->values[k] = zeros;
    }
}

/* A few rows would gain nothing from a copy of the values. */
DS_INLINE int stages_values(const shape *s, const task *t) { return t->rows > HEIGHT || s->a.head_dim % STRIP; }

/* Copies the keys as words, and their values as floats. Each load comes with a fetch
 * from further on, since fetches that come in a burst are dropped. */
DS_INLINE void stage(const shape *s, const task *t, int form, int is_whole, const block *b, const block *next) {
    const int64_t head_dim = s->a.head_dim, pitch = s->pitch, words = s->words;
    const int64_t size = ds_element_size(dtype_of(form));
    float *keys = t->keys, *values = t->values;
    for (int64_t first = 0; first < KEYS; first += LANES) {
        for (int64_t at = 0; at < words; at += LANES) {
            vec square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) {
                __builtin_prefetch(next->keys[first + k] + at * size * per_word(form), 0, 2);
                const char *key = b->keys[first + k];
                square[k] = is_whole ? load_words(key, form, at) : load_words_within(key, form, at, head_dim);
            }
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++) put(keys, (at + k) * KEYS + first, square[k]);
        }
        for (int64_t k = first; k < first + LANES && stages_values(s, t); k++) {
            const char *value = b->values[k], *upcoming = next->values[k];
            for (int64_t at = 0; at < head_dim; at += LANES) {
                __builtin_prefetch(upcoming + at * size, 0, 2);
                put(values, k * pitch + at, is_whole ? load_words(value, dtype_of(form), at)
                                                     : load_words_within(value, dtype_of(form), at, head_dim));
            }
        }
    }
}

/* `out` becomes `left` times a strip of `right`, plus itself times `fades` if there are any. */
typedef struct {
    float *out;
    const float *left, *right, *fades;
    int64_t out_pitch, left_pitch, right_pitch, depth;
    const block *own, *next; /* without `right`, the strip is that of these values from `column` */
    int64_t column;
} strip_product;

enum { STAGED = -1 }; /* in place of the values' dtype */

DS_INLINE void multiply_rows(int form, int dtype, int height, const strip_product p) {
    vec sums[HEIGHT][WIDTH];
    for (int r = 0; r < height; r++)
        for (int n = 0; n < WIDTH; n++)
            sums[r][n] = p.fades ? get(p.out, r * p.out_pitch + n * LANES) * p.fades[r] : splat(0);
    for (int64_t k = 0; k < p.depth; k++) {
        const int64_t size = ds_element_size(dtype);
        for (int64_t at = 0; dtype != STAGED && at < STRIP * size; at += 64)
            __builtin_prefetch(p.next->values[k] + p.column * size + at, 0, 2);
        vec strip[WIDTH];
        for (int n = 0; n < WIDTH; n++)
            strip[n] = dtype == STAGED ? get(p.right, k * p.right_pitch + n * LANES)
                                       : load(p.own->values[k], dtype, p.column + n * LANES, LANES);
        UNROLLED for (int r = 0; r < height; r++) {
            const vec word = splat_word(p.left + r * p.left_pitch + k);
            for (int n = 0; n < WIDTH; n++) sums[r][n] = multiply_add(form, strip[n], word, sums[r][n]);
        }
    }
    for (int r = 0; r < height; r++)
        for (int n = 0; n < WIDTH; n++) put(p.out, r * p.out_pitch + n * LANES, sums[r][n]);
}

DS_INLINE void multiply_any(int form, int dtype, int height, const strip_product *p) {
#define OF_HEIGHT(h) case h: multiply_rows(form, dtype, h, *p); break;
    switch (height) { OF_HEIGHT(1) OF_HEIGHT(2) OF_HEIGHT(3) OF_HEIGHT(4) OF_HEIGHT(5) OF_HEIGHT(HEIGHT) }
}

static __attribute__((noinline)) void multiply(int form, int height, const strip_product *p) {
    if (p->right) { FOR_WORDS(form, W, multiply_any(W, STAGED, height, p)) }
    else FOR_DTYPE(form, D, multiply_any(DS_F32, D, height, p))
}

/* Turns a row's scores into weights, and returns how much its earlier sums fade. */
DS_INLINE float weigh(const shape *s, const task *t, int64_t row, const block *b, int64_t first,
                      int64_t count, int is_all_seen, float *scores) {
    const ds_attention_args *a = &s->a;
    float *tail = t->sums + row * sums_size(s) + s->pitch;
    const vec top = get(tail, LANES);
    vec highest = top, total = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        vec x = get(scores, at) * (float)a->scale;
        const ivec places = (ivec)load(b->places, DS_F32, at, LANES);
        if (a->slopes) {
            const float slope = a->slopes[t->kv_head * s->group + (t->first_row + row) % s->group];
            x += __builtin_convertvector(places - place_of(a, t->sequence, t->slots[row]), vec) * slope;
        }
        if (!is_all_seen) {
            const ivec age = (int32_t)(t->slots[row] - first - at) - lane_numbers();
            x = choose((age >= 0) & (age < (int32_t)a->window) & (places >= 0), x, splat(-INFINITY));
        }
        put(scores, at, x);
        highest = at_least(x, highest);
    }
    for (int width = LANES; width > 1; width /= 2)
        highest = at_least(zip(highest, highest, 0), zip(highest, highest, 1));
    for (int64_t at = 0; at < count; at += LANES) {
        const vec weight = exponential(get(scores, at) - highest);
        put(scores, at, weight);
        total += weight;
    }
    const vec fade = highest[0] == top[0] ? splat(1) : exponential(top - highest);
    put(tail, 0, fused(get(tail, 0), fade, total)), put(tail, LANES, highest);
    return fade[0];
}

/* A key that a row does not see adds an exact zero, so it may as well be left out. */
static void attend(const shape *s, const task *t, const block *b, const block *next, int64_t first) {
    if (s->a.head_dim % (2 * LANES)) { FOR_FORM(s->form, F, stage(s, t, F, 0, b, next)) }
    else { FOR_FORM(s->form, F, stage(s, t, F, 1, b, next)) }
    for (int64_t k = t->slots[t->rows - 1] + 1 - first; k < KEYS && !stages_values(s, t); k++)
        for (int64_t at = 0; at < s->a.head_dim * ds_element_size(s->a.dtype); at += 64)
            __builtin_prefetch(next->values[k] + at, 0, 2); /* which the product will not reach */
    int32_t signs = 0;
    for (int k = 0; k < KEYS; k++) signs |= b->places[k];
    for (int64_t row = 0; row < t->rows; row += HEIGHT) {
        const int height = ds_min(HEIGHT, t->rows - row);
        const int64_t earliest = t->slots[row], latest = t->slots[row + height - 1];
        const int64_t count = ds_min(KEYS, latest + 1 - first);
        if (count <= 0 || earliest - (first + KEYS - 1) >= s->a.window) continue;
        const int is_all_seen = signs >= 0 && earliest >= first + KEYS - 1 && latest - first < s->a.window;
        _Alignas(64) float scores[HEIGHT * KEYS];
        float fades[HEIGHT];
        for (int64_t at = 0; at < count; at += STRIP)
            multiply(s->form, height, &(strip_product){
                .out = scores + at, .out_pitch = KEYS, .left = t->query + row * s->pitch, .left_pitch = s->pitch,
                .right = t->keys + at, .right_pitch = KEYS, .depth = s->words});
        for (int r = 0; r < height; r++)
            fades[r] = weigh(s, t, row + r, b, first, count, is_all_seen, scores + r * KEYS);
        for (int64_t at = 0; at < s->a.head_dim; at += STRIP)
            multiply(s->a.dtype, height, &(strip_product){
                .out = t->sums + row * sums_size(s) + at, .out_pitch = sums_size(s), .fades = fades,
                .left = scores, .left_pitch = KEYS, .right = stages_values(s, t) ? t->values + at : NULL,
                .right_pitch = s->pitch, .depth = count, .own = b, .next = next, .column = at});
    }
}
