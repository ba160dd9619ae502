/* Vector functions that the inference and training kernels share. */
#pragma once

#include "simd.h"

/* Runs a statement with `at` and `count` over [0, total): whole vectors, then the tail. */
#define EACH_VECTOR(total, ...)                                                 \
    do {                                                                        \
        int64_t at = 0;                                                         \
        for (const int64_t count = LANES; at + LANES <= (total); at += LANES) { \
            __VA_ARGS__;                                                        \
        }                                                                       \
        const int64_t count = (total) - at;                                     \
        if (count) {                                                            \
            __VA_ARGS__;                                                        \
        }                                                                       \
    } while (0)

DS_INLINE ivec lane_numbers(void) {
    ivec numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

DS_INLINE ivec first_lanes(int64_t count) { return lane_numbers() < (int32_t)count; }

DS_INLINE float lane_sum(vec x) {
    typedef float quad __attribute__((vector_size(16)));
    quad parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    for (int k = 1; k < LANES / 4; k++) parts[0] += parts[k];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

DS_INLINE float lane_max(vec x) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) x = maximum(zip(x, x, 0), zip(x, x, 1));
    return x[0];
}

/* Lane i of the result is the sum of x[i]. It overwrites x. */
DS_INLINE vec lane_sums(vec x[LANES]) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int k = 0; k < half; k++) x[k] = zip(x[k], x[k + half], 0) + zip(x[k], x[k + half], 1);
    return x[0];
}

DS_INLINE void transpose(vec x[LANES]) {
#if defined(DS_ISA_AVX2) /* where a zip takes two instructions */
    vec pairs[8], quads[8];
    for (int k = 0; k < 8; k += 2)
        pairs[k] = _mm256_unpacklo_ps(x[k], x[k + 1]), pairs[k + 1] = _mm256_unpackhi_ps(x[k], x[k + 1]);
    for (int k = 0; k < 8; k += 2) {
        const vec low = pairs[k / 4 * 4 + k / 2 % 2], high = pairs[k / 4 * 4 + k / 2 % 2 + 2];
        quads[k] = _mm256_shuffle_ps(low, high, 0x44), quads[k + 1] = _mm256_shuffle_ps(low, high, 0xee);
    }
    for (int k = 0; k < 4; k++) {
        x[k] = _mm256_permute2f128_ps(quads[k], quads[k + 4], 0x20);
        x[k + 4] = _mm256_permute2f128_ps(quads[k], quads[k + 4], 0x31);
    }
    return;
#endif
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) zipped[k] = zip(x[k / 2], x[k / 2 + LANES / 2], k % 2);
        UNROLLED for (int k = 0; k < LANES; k++) x[k] = zipped[k];
    }
}

/* The same as `load`, for a tensor that may be absent. */
DS_INLINE vec load_or_zero(const void *base, int dtype, int64_t at, int64_t count) {
    return base ? load(base, dtype, at, count) : splat(0);
}

/* e^x for x <= 88, within 2e-7. It keeps a NaN. Below -60 it gives 0, so that no product with it
 * is subnormal, which is slow. */
DS_INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f; /* adding it leaves a whole number in the low bits */
    vec shifted = fused(x, splat(0x1.715476p0f), splat(rounder)), n = shifted - rounder;
    /* log(2) in two parts, the first short enough that n times it is exact */
    vec r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));
    vec series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    for (int k = 0; k < 7; k++) series = fused(series, r, splat(terms[k]));
    return choose(x < -60, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

/* x / (1 + e^power), which both activations are. */
DS_INLINE vec damped(vec x, vec power) {
    return choose(power > 80, splat(0), x / (1 + exponential(power)));
}

DS_INLINE vec silu(vec x) { return damped(x, -x); }

/* (1 + tanh(u)) / 2 is 1 / (1 + e^-2u). */
#define GELU_FACTOR (-2 * 0.7978845608f)
DS_INLINE vec gelu_power(vec x) { return x * fused(x * x, splat(GELU_FACTOR * 0.044715f), splat(GELU_FACTOR)); }
DS_INLINE vec gelu_power_slope(vec x) { return fused(x * x, splat(3 * GELU_FACTOR * 0.044715f), splat(GELU_FACTOR)); }
DS_INLINE vec gelu_tanh(vec x) { return damped(x, gelu_power(x)); }

/* What RMSNorm multiplies by, given the squares of `count` elements. */
DS_INLINE float inverse_rms(vec squares, int64_t count, double eps) {
    return 1 / sqrtf(lane_sum(squares) / count + (float)eps);
}

/* All ones is a NaN in every dtype. */
DS_INLINE void fill_with_nan(void *out, int dtype, int64_t count) {
    memset(out, 0xff, count * ds_element_size(dtype));
}
