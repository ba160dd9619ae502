/* The sum of squares of a run of elements. */
#pragma once

#include "simd.h"

/* Every variant keeps the same 64 running sums, so all give the same bits. */
enum { SUMS = 64, SUM_BLOCK = 8192 };

DS_INLINE float block_squares(const void *data, int dtype, int64_t at, int64_t end) {
    vec sums[SUMS / LANES] = {0};
    for (; at + SUMS <= end; at += SUMS) {
        for (int k = 0; k < SUMS; k += 64 / ds_element_size(dtype))
            fetch_ahead(data, dtype, at + k + 2048);
        for (int k = 0; k < SUMS / LANES; k++) {
            vec x = load(data, dtype, at + k * LANES, LANES);
            sums[k] += x * x;
        }
    }
    float lanes[SUMS];
    memcpy(lanes, sums, sizeof lanes);
    for (int k = 0; at + k < end; k += LANES) {
        vec x = load(data, dtype, at + k, ds_min(LANES, end - at - k));
        store(lanes, DS_F32, k, LANES, load(lanes, DS_F32, k, LANES) + x * x);
    }
    for (int half = SUMS / 2; half; half /= 2)
        for (int k = 0; k < half; k++) lanes[k] += lanes[k + half];
    return lanes[0];
}

DS_INLINE double squares_typed(const void *data, int dtype, int64_t count) {
    double total = 0;
    for (int64_t at = 0; at < count && isfinite(total); at += SUM_BLOCK) {
        int64_t end = ds_min(at + SUM_BLOCK, count);
        double sum = block_squares(data, dtype, at, end);
        if (isinf(sum)) { /* finite values can overflow a float's square, but not a double's */
            sum = 0;
            for (int64_t i = at; i < end; i++) {
                double x = load(data, dtype, i, 1)[0];
                sum += x * x;
            }
        }
        total += sum;
    }
    return total;
}

static double sum_squares(const void *data, int dtype, int64_t count) {
    FOR_DTYPE(dtype, D, return squares_typed(data, D, count))
}
