/* Rotary positions for one head, which inference and training share. */
#pragma once

#include "maths.h"

/* Rotates element i with element i + half. `out` may be `x`. The transpose is the backward pass. */
DS_INLINE void rotate_halves(const void *x, void *out, int dtype, const float *cos, const float *sin,
                             int64_t half, int is_transposed) {
    EACH_VECTOR(half, {
        vec low = load(x, dtype, at, count), high = load(x, dtype, half + at, count);
        vec low_sin = load(sin, DS_F32, at, count), high_sin = load(sin, DS_F32, half + at, count);
        store(out, dtype, at, count,
              low * load(cos, DS_F32, at, count) - high * (is_transposed ? -high_sin : low_sin));
        store(out, dtype, half + at, count,
              high * load(cos, DS_F32, half + at, count) + low * (is_transposed ? -low_sin : high_sin));
    });
}
