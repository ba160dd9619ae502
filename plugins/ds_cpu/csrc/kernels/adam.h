/* The two passes of an Adam step over one run of elements. */
#pragma once

#include "simd.h"

DS_INLINE void adam_lanes(ds_adam_run r, ds_adam_scalars s, int param_dtype, int grad_dtype,
                          int64_t at, int64_t count) {
    vec weight = load(r.param, param_dtype, at, count);
    if (param_dtype != DS_F32) {
        /* A master that no longer rounds to its parameter is stale: the user wrote the latter. */
        vec master = load(r.master, DS_F32, at, count);
        weight = choose(rounded(master, param_dtype) == weight, master, weight);
    }
    vec grad = load(r.grad, grad_dtype, at, count) * s.grad_factor;
    if (s.l2 != 0) grad += weight * s.l2;
    vec first = load(r.first, DS_F32, at, count) * s.beta1 + grad * s.rest1;
    vec second = load(r.second, DS_F32, at, count) * s.beta2 + grad * s.rest2 * grad;
    store(r.first, DS_F32, at, count, first);
    store(r.second, DS_F32, at, count, second);
    if (r.peak) {
        second = maximum(load(r.peak, DS_F32, at, count), second);
        store(r.peak, DS_F32, at, count, second);
    }
    weight = weight * s.keep - first * s.step_size / (root(second) * s.unbias2 + s.eps);
    if (param_dtype != DS_F32) store(r.master, DS_F32, at, count, weight);
    store(r.param, param_dtype, at, count, weight);
}

DS_INLINE void adam_typed(ds_adam_run r, ds_adam_scalars s, int param_dtype, int grad_dtype,
                          int64_t count) {
    int64_t at = 0;
    for (; at + 16 <= count; at += 16) {
        fetch_ahead(r.param, param_dtype, at);
        fetch_ahead(r.grad, grad_dtype, at);
        fetch_ahead(r.first, DS_F32, at);
        fetch_ahead(r.second, DS_F32, at);
        if (param_dtype != DS_F32) fetch_ahead(r.master, DS_F32, at);
        for (int k = 0; k < 16; k += LANES)
            adam_lanes(r, s, param_dtype, grad_dtype, at + k, LANES);
    }
    for (; at < count; at += LANES)
        adam_lanes(r, s, param_dtype, grad_dtype, at, ds_min(LANES, count - at));
}

static void adam(const ds_adam_run *run, const ds_adam_scalars *scalars, int64_t count) {
    FOR_DTYPE(run->param_dtype, P,
              FOR_DTYPE(run->grad_dtype, G, adam_typed(*run, *scalars, P, G, count)))
}

/* Every variant keeps the same 64 running sums, so all give the same bits. */
enum { SUMS = 64, SUM_BLOCK = 8192 };

DS_INLINE float block_squares(const void *data, int dtype, int64_t at, int64_t end) {
    vec sums[SUMS / LANES] = {0};
    for (; at + SUMS <= end; at += SUMS) {
        for (int k = 0; k < SUMS; k += 64 / ds_width(dtype)) fetch_ahead(data, dtype, at + k + 2048);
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
