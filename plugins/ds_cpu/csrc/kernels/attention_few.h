/* Attention for a few rows, as dot products with the cache where it lies. */
#pragma once

#include "attention_task.h"

/* A block's keys and values in the cache's own dtype, with rows of whole strips. */
typedef struct {
    const char *keys, *values;
    int64_t stride, first, count;
} block;

/* Usually that is the cache itself. Padding may hold anything, so a copy has zeros there. */
static block block_at(const plan *p, const task *t, int64_t first, int64_t count) {
    const int64_t size = ds_element_size(p->a.dtype), offset = cache_offset(p, t, first);
    const block own = {p->a.keys + offset, p->a.values + offset, p->a.head_dim * size, first, count};
    int32_t signs = 0;
    for (int64_t k = 0; k < count; k++) signs |= t->positions[first + k];
    if (signs >= 0 && count % LANES == 0 && p->a.head_dim % STRIP == 0) return own;
    char *keys = (char *)t->keys, *values = (char *)t->values;
    const block copy = {keys, values, p->pitch * size, first, count};
    memset(keys, 0, ds_round_up(count, LANES) * copy.stride);
    memset(values, 0, count * copy.stride);
    for (int64_t k = 0; k < count; k++)
        if (t->positions[first + k] >= 0) {
            memcpy(keys + k * copy.stride, own.keys + k * own.stride, own.stride);
            memcpy(values + k * copy.stride, own.values + k * own.stride, own.stride);
        }
    return copy;
}

/* The dot products of `height` rows with the block's keys. Meanwhile its values are fetched. */
DS_INLINE void score_rows(const plan *p, const task *t, int form, int height, int64_t row, block b) {
    const int64_t pitch = p->pitch, words = p->words, word_size = ds_element_size(dtype_of(form)) * per_word(form);
    const float *query = t->query + row * pitch;
    float *scores = t->scores;
    const int width = LANES / height;
    for (int64_t first = 0; first < ds_round_up(b.count, LANES); first += width) {
        vec sums[LANES] = {0};
        for (int64_t at = 0; at < words; at += LANES) {
            int64_t offset = first * b.stride + at * word_size;
            UNROLLED for (int k = 0; k < width; k++, offset += b.stride) {
                __builtin_prefetch(b.values + offset, 0, 2);
                vec key = load_words(b.keys + offset, form, 0);
                UNROLLED for (int r = 0; r < height; r++)
                    sums[r * width + k] = multiply_add(form, key, get(query, r * pitch + at), sums[r * width + k]);
            }
        }
        const vec found = lane_sums(sums);
        for (int r = 0; r < height; r++)
            memcpy(scores + r * KEYS + first, (const float *)&found + r * width, width * sizeof(float));
    }
}

/* Turns a row's scores into weights, and returns how much its earlier sums fade. */
static float weigh_row(const plan *p, task *t, int64_t r, float *scores, int64_t first, int64_t count) {
    vec highest = splat(t->top[r]), sum = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        ivec age = (int32_t)(t->slots[r] - first - at) - lane_numbers();
        ivec places = (ivec)load_words_within(t->positions + first, DS_F32, at, count);
        vec x = logits(p, get(scores, at) * (float)p->a.scale, age, places | ~first_lanes(count - at),
                       (ivec){0} + t->places[r], splat(t->slopes[r]));
        put(scores, at, x);
        highest = at_least(x, highest);
    }
    for (int width = LANES; width > 1; width /= 2)
        highest = at_least(zip(highest, highest, 0), zip(highest, highest, 1));
    for (int64_t at = 0; at < count; at += LANES) {
        vec weight = exponential(get(scores, at) - highest);
        put(scores, at, weight);
        sum += weight;
    }
    const float fade = exponential(t->top[r] - highest)[0];
    t->top[r] = highest[0], t->total[r] = t->total[r] * fade + lane_sum(sum);
    return fade;
}

/* Adds the weighted values to `height` rows. Meanwhile the next block's keys are fetched. */
DS_INLINE void mix_rows(const plan *p, const task *t, int dtype, int height, int64_t row, block b,
                        const float *fades) {
    const int64_t pitch = p->pitch, size = ds_element_size(dtype);
    const int width = height > 1 && REGISTERS == 16 ? 2 : 4;
    const float *weights = t->scores;
    for (int64_t at = 0; at < p->a.head_dim; at += width * LANES) {
        float *mixed = t->mixed + row * pitch + at;
        const char *value = b.values + at * size, *next = b.keys + KEYS * b.stride + at * size;
        vec sums[TOGETHER][4];
        for (int r = 0; r < height; r++)
            for (int n = 0; n < width; n++) sums[r][n] = get(mixed, r * pitch + n * LANES) * fades[r];
        for (int64_t k = 0; k < b.count; k++, value += b.stride, next += b.stride) {
            for (int line = 0; line < width * LANES * size; line += 64) __builtin_prefetch(next + line, 0, 2);
            UNROLLED for (int n = 0; n < width; n++) {
                vec x = load(value, dtype, n * LANES, LANES);
                UNROLLED for (int r = 0; r < height; r++)
                    sums[r][n] = fused(x, splat(weights[r * KEYS + k]), sums[r][n]);
            }
        }
        for (int r = 0; r < height; r++)
            for (int n = 0; n < width; n++) put(mixed, r * pitch + n * LANES, sums[r][n]);
    }
}

DS_INLINE void attend_rows(const plan *p, task *t, int form, int height, int64_t row, block b) {
    float fades[TOGETHER] = {0};
    score_rows(p, t, form, height, row, b);
    for (int r = 0; r < height && row + r < t->rows; r++)
        fades[r] = weigh_row(p, t, row + r, t->scores + r * KEYS, b.first, b.count);
    mix_rows(p, t, dtype_of(form), height, row, b, fades);
}

static __attribute__((noinline)) void attend_few(const plan *p, task *t, int64_t first, int64_t count) {
    const block b = block_at(p, t, first, count);
    int64_t row = 0;
    for (; row + TOGETHER - 1 <= t->rows; row += TOGETHER) /* the last of these may be a spare */
        FOR_FORM(p->form, F, attend_rows(p, t, F, TOGETHER, row, b))
    for (; row < t->rows; row++) FOR_FORM(p->form, F, attend_rows(p, t, F, 1, row, b))
}
