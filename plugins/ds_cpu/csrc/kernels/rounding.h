/* Rounding the operands of a product to bytes, with one scale for up to DEPTH terms of a sum.
 * The terms are rotated first, TURN at a time, which spreads an outlier among them. */
#pragma once

#include "bytes.h"
#include "quantized.h"

enum {
    TURN = 64,
    DEPTH = 512,
    PER_GROUP = GROUP / LANES,
    BYTE_CODES = -1, /* in place of a dtype */
};

typedef struct {
    int largest, offset; /* a byte is `offset` plus a code of at most this magnitude */
} code_range;

/* DEPTH rows of GROUP columns: floats, or bytes that stand for `factor * byte + shift`. */
typedef struct {
    _Alignas(64) uint8_t values[DEPTH * GROUP * sizeof(float)];
    float factors[DEPTH], shifts[DEPTH];
    vec turned[DEPTH];
} column_group;

/* From magnitudes' bits. It is a NaN if they were not all finite. */
DS_INLINE vec step_for(ivec most, int largest) {
    const vec size = (vec)larger_integers(most, (ivec)splat(0x1p-100f));
    return size * (1.0f / largest) + (size - size);
}

/* `depth` neighbouring terms, of which those past `count` are zeros. Returns their scale. */
DS_INLINE float round_row(const char *row, int dtype, int64_t count, int64_t depth, code_range range,
                          int32_t *words, float *sum_of_codes) {
    vec turned[DEPTH / LANES], total = {0};
    ivec most = {0};
    for (int64_t at = 0; at < depth; at += TURN) {
        vec x[2 * PER_GROUP];
        if (at + TURN <= count)
            UNROLLED for (int k = 0; k < 2 * PER_GROUP; k++) x[k] = load(row, dtype, at + k * LANES, LANES);
        else
            for (int64_t k = 0, from = at; k < 2 * PER_GROUP; k++, from += LANES)
                x[k] = from < count ? load(row, dtype, from, ds_min(LANES, count - from)) : splat(0);
        rotate_group(x), rotate_group(x + PER_GROUP);
        UNROLLED for (int k = 0; k < PER_GROUP; k++) {
            const vec sum = x[k] + x[PER_GROUP + k], difference = x[k] - x[PER_GROUP + k];
            turned[at / LANES + k] = sum, turned[at / LANES + PER_GROUP + k] = difference;
            most = larger_integers(most, larger_integers(magnitudes(sum), magnitudes(difference)));
        }
    }
    const vec step = step_for(largest_lane(most), range.largest), inverse = splat(1 / step[0]);
    const vec rounder = splat(ROUNDER + range.offset);
    for (int64_t at = 0; at < depth; at += LANES) {
        const vec shifted = fused(turned[at / LANES], inverse, rounder);
        const bvec codes = low_bytes((ivec)shifted);
        memcpy((char *)words + at, &codes, LANES);
        total += shifted - rounder;
    }
    *sum_of_codes = lane_sum(total);
    return step[0];
}

DS_INLINE void rotate_eight(vec x[8]) {
    UNROLLED for (int gap = 1; gap < 8; gap *= 2)
        UNROLLED for (int k = 0; k < 8; k++)
            if (!(k & gap)) {
                const vec first = x[k], second = x[k + gap];
                x[k] = first + second, x[k + gap] = first - second;
            }
}

/* One vector of the group's columns, into words of four rows that lie `stride` apart. Returns
 * their scales. The Hadamard matrix of 64 is that of 8, twice over. */
DS_INLINE vec round_columns(column_group *g, int dtype, int part, int64_t depth, code_range range,
                            uvec *words, int stride, vec *sums_of_codes) {
    ivec most = {0};
    for (int64_t first = 0; first < depth; first += TURN) {
        vec x[8];
        for (int64_t row = first; row < first + TURN; row += 8) {
            UNROLLED for (int k = 0; k < 8; k++) {
                const int64_t at = (row + k) * GROUP + part * LANES;
                x[k] = dtype != BYTE_CODES ? load(g->values, dtype, at, LANES)
                                           : fused(to_floats(from_bytes(g->values + at)),
                                                   splat(g->factors[row + k]), splat(g->shifts[row + k]));
            }
            rotate_eight(x);
            UNROLLED for (int k = 0; k < 8; k++) g->turned[row + k] = x[k];
        }
        for (int64_t row = first; row < first + 8; row++) {
            UNROLLED for (int k = 0; k < 8; k++) x[k] = g->turned[row + 8 * k];
            rotate_eight(x);
            UNROLLED for (int k = 0; k < 8; k++) most = larger_integers(most, magnitudes(g->turned[row + 8 * k] = x[k]));
        }
    }
    const vec step = step_for(most, range.largest), inverse = 1 / step, rounder = splat(ROUNDER + range.offset);
    vec totals[4] = {0};
    for (int64_t row = 0; row < depth; row += 4) {
        uvec four = {0};
        UNROLLED for (int k = 0; k < 4; k++) {
            const vec shifted = fused(g->turned[row + k], inverse, rounder);
            four |= ((uvec)shifted & 0xff) << 8 * k;
            totals[k] += shifted - rounder;
        }
        words[row / 4 * stride] = four;
    }
    *sums_of_codes = totals[0] + totals[1] + totals[2] + totals[3];
    return step;
}

/* A corner of a matrix, with zeros past its `rows` and `columns`. The strides are in elements. */
DS_INLINE void gather_columns(const char *corner, int dtype, int64_t stride, int64_t rows, int64_t columns,
                              int64_t depth, column_group *g) {
    const int64_t size = ds_element_size(dtype), bytes = GROUP * size;
    if (rows < depth || columns < GROUP) memset(g->values, 0, depth * bytes);
    for (int64_t row = 0; row < ds_min(rows, depth); row++) {
        const char *from = corner + row * stride * size;
        if (columns >= GROUP) memcpy(g->values + row * bytes, from, bytes);
        else memcpy(g->values + row * bytes, from, columns * size);
    }
}

/* One group of one panel of a quantized matrix. */
DS_INLINE void unpack_panel(const uint8_t *codes, const uint16_t *scales, int bits, int64_t row, column_group *g) {
    enum { PER_LINE = PANEL_ROWS / LANES, COUNT = 8 * PER_LINE };
    for (int line = 0; line < bits; line++) __builtin_prefetch(codes + (bits + line) * LINE, 0, 2);
    __builtin_prefetch(scales + 2 * PANEL_ROWS, 0, 2);
    vec words[COUNT], next[COUNT];
    UNROLLED for (int k = 0; k < bits * PER_LINE; k++) {
        const uvec stored = (uvec)load(codes, DS_F32, k * LANES, LANES);
        words[k] = (vec)(bits == 8 ? stored : stored & 0x0f0f0f0f);
        if (bits == 4) words[COUNT / 2 + k] = (vec)(stored >> 4 & 0x0f0f0f0f);
    }
    UNROLLED for (int round = 0; round < 3; round++) { /* from [line][row] to [row][line] */
        UNROLLED for (int k = 0; k < COUNT; k++) next[k] = zip(words[k / 2], words[COUNT / 2 + k / 2], k % 2);
        UNROLLED for (int k = 0; k < COUNT; k++) words[k] = next[k];
    }
    UNROLLED for (int k = 0; k < COUNT; k++) store(g->values + row * GROUP, DS_F32, k * LANES, LANES, words[k]);
    for (int k = 0; k < PANEL_ROWS; k += LANES) {
        hvec stored;
        memcpy(&stored, scales + k, sizeof stored);
        const vec scale = scale_of(bits, extend(stored));
        store(g->factors, DS_F32, row + k, LANES, scale);
        store(g->shifts, DS_F32, row + k, LANES, -scale * zero_of(bits, extend(stored)));
    }
}
