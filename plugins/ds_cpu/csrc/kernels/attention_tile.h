/* Attention for a tile of rows, over a staged copy of each block of the cache. */
#pragma once

#include "attention_task.h"

/* Copies a block of keys as words, and of values as floats. Padding becomes zeros, since it may
 * hold anything. Returns whether there was any. */
DS_INLINE int stage(const plan *p, const task *t, int form, int64_t first, int64_t count) {
    const int64_t head_dim = p->a.head_dim, pitch = p->pitch, words = p->words;
    const int64_t row_size = head_dim * ds_element_size(dtype_of(form));
    const char *key = p->a.keys + cache_offset(p, t, first);
    const char *value = p->a.values + cache_offset(p, t, first);
    float *keys = t->keys, *values = t->values;
    int has_padding = 0;
    for (int64_t k = 0; k < count; k++, key += row_size, value += row_size) {
        if (t->positions[first + k] < 0) {
            memset(keys + k * pitch, 0, pitch * sizeof(float));
            memset(values + k * pitch, 0, pitch * sizeof(float));
            has_padding = 1;
            continue;
        }
        for (int64_t at = 0; at < words; at += LANES)
            put(keys, k * pitch + at, load_words_within(key, form, at, head_dim));
        for (int64_t at = 0; at < head_dim; at += LANES)
            put(values, k * pitch + at, load_words_within(value, dtype_of(form), at, head_dim));
    }
    return has_padding;
}

/* The next block's bytes, which are fetched bit by bit while this one is worked on. */
typedef struct {
    const char *keys, *values;
    int64_t done, size;
} upcoming;

DS_INLINE void fetch_lines(upcoming *next, int64_t lines) {
    for (; lines && next->done < next->size; lines--, next->done += 64) {
        __builtin_prefetch(next->keys + next->done, 0, 2);
        __builtin_prefetch(next->values + next->done, 0, 2);
    }
}

/* Turns half of a tile's scores into weights, and returns how much the earlier sums fade. */
DS_INLINE vec weigh(const plan *p, task *t, int64_t r, int64_t first, int64_t count, int is_plain) {
    float *scores = t->scores + r;
    vec top = get(t->top, r), highest[2] = {top, top}, sum = {0};
    for (int64_t k = 0; k < count && !is_plain; k++)
        put(scores, k * TILE,
            logits(p, get(scores, k * TILE), get_integers(t->slots, r) - (int32_t)(first + k),
                   (ivec){0} + t->positions[first + k], get_integers(t->places, r), get(t->slopes, r)));
    for (int64_t k = 0; k < count; k += 2) {
        highest[0] = at_least(get(scores, k * TILE), highest[0]);
        highest[1] = at_least(get(scores, ds_min(k + 1, count - 1) * TILE), highest[1]);
    }
    vec higher = at_least(highest[0], highest[1]), fade = exponential(top - higher);
    for (int64_t k = 0; k < count; k++) {
        vec weight = exponential(get(scores, k * TILE) - higher);
        put(scores, k * TILE, weight);
        sum += weight;
    }
    put(t->top, r, higher);
    put(t->total, r, fused(get(t->total, r), fade, sum));
    return fade;
}

DS_INLINE void attend_tile(const plan *p, task *t, int form, int64_t first, int64_t count,
                           int has_padding, upcoming next) {
    const int64_t pitch = p->pitch, lines = next.size / 64 / (2 * KEYS / PANEL) + 1;
    const float scale = p->a.scale;
    float *scores = t->scores, *mixed = t->mixed;
    for (int64_t k = 0; k < count; k += PANEL) {
        vec sums[PANEL][2] = {0};
        fetch_lines(&next, lines);
        multiply_panel(form, sums, t->keys + k * pitch, pitch, 1, t->query, p->words);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) put(scores, (k + n) * TILE + h * LANES, sums[n][h] * scale);
    }
    int is_plain = !has_padding && !p->a.slopes && first + count - 1 <= t->slots[0] &&
                   t->slots[TILE - 1] - first < p->window;
    vec fade[2];
    for (int h = 0; h < 2; h++) fade[h] = weigh(p, t, h * LANES, first, count, is_plain);
    for (int64_t at = 0; at < p->a.head_dim; at += PANEL) {
        vec sums[PANEL][2];
        fetch_lines(&next, lines);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) sums[n][h] = get(mixed, (at + n) * TILE + h * LANES) * fade[h];
        multiply_panel(DS_F32, sums, t->values + at, 1, pitch, scores, count);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) put(mixed, (at + n) * TILE + h * LANES, sums[n][h]);
    }
}

static __attribute__((noinline)) void attend_block(const plan *p, task *t, int64_t first, int64_t end) {
    const int64_t count = ds_min(KEYS, end - first), offset = cache_offset(p, t, first + count);
    const int64_t size = cache_offset(p, t, ds_min(first + 2 * KEYS, end)) - offset;
    const upcoming next = {p->a.keys + offset, p->a.values + offset, 0, size};
    int has_padding;
    FOR_FORM(p->form, F, has_padding = stage(p, t, F, first, count))
    FOR_WORDS(p->form, W, attend_tile(p, t, W, first, count, has_padding, next))
}
