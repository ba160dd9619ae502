/* Elementwise reductions. 16-bit values are combined in fp32 and rounded once. */
#include "simd.h"

DS_INLINE vec combine(vec a, vec b, int op) {
    if (op == DS_PRODUCT) return a * b;
    return op == DS_MIN ? minimum(a, b) : op == DS_MAX ? maximum(a, b) : a + b;
}

DS_INLINE vec finish(vec total, int n, int op) { return op == DS_AVG ? total / (float)n : total; }

DS_INLINE void reduce_lanes(void *out, const void *const *sources, int n, int dtype, int op,
                            int64_t at, int64_t count) {
    vec total = load(sources[0], dtype, at, count);
    for (int i = 1; i < n; i++) total = combine(total, load(sources[i], dtype, at, count), op);
    store(out, dtype, at, count, finish(total, n, op));
}

/* Two bfloat16 share each 32-bit lane. Masks and shifts part them, which spares every shuffle. */
DS_INLINE void reduce_bf16_pairs(void *out, const void *const *sources, int n, int op, int64_t at) {
    uvec pairs = (uvec)load(sources[0], DS_F32, at, LANES);
    vec low = (vec)(pairs << 16), high = (vec)(pairs & 0xffff0000);
    for (int i = 1; i < n; i++) {
        pairs = (uvec)load(sources[i], DS_F32, at, LANES);
        low = combine(low, (vec)(pairs << 16), op);
        high = combine(high, (vec)(pairs & 0xffff0000), op);
    }
    /* A NaN made from bfloat16 inputs has no low bits set, so rounding cannot spoil it. */
    uvec a = (uvec)finish(low, n, op), b = (uvec)finish(high, n, op);
    a += 0x7fff + (a >> 16 & 1);
    b += 0x7fff + (b >> 16 & 1);
    store(out, DS_F32, at, LANES, (vec)(a >> 16 | (b & 0xffff0000)));
}

DS_INLINE void reduce_floats(void *out, const void *const *sources, int n, int dtype, int op,
                             int64_t count) {
    int64_t at = 0;
    if (dtype == DS_BF16)
        for (; at + 2 * LANES <= count; at += 2 * LANES)
            reduce_bf16_pairs(out, sources, n, op, at / 2);
    for (; at + LANES <= count; at += LANES) reduce_lanes(out, sources, n, dtype, op, at, LANES);
    if (at < count) reduce_lanes(out, sources, n, dtype, op, at, count - at);
}

/* The other types go a block at a time, in plain loops that the compiler can vectorise. */
#define FOLD(type, combined)                                                        \
    for (int64_t at = 0; at < count; at += 256) {                                   \
        type totals[256];                                                           \
        int64_t length = ds_min(256, count - at);                                   \
        memcpy(totals, (const type *)sources[0] + at, length * sizeof(type));       \
        for (int source = 1; source < n; source++)                                  \
            for (int64_t i = 0; i < length; i++) {                                  \
                type a = totals[i], b = ((const type *)sources[source])[at + i];    \
                totals[i] = (combined);                                             \
            }                                                                       \
        memcpy((type *)out + at, totals, length * sizeof(type));                    \
    }

/* Sums and products wrap, through the unsigned type. */
#define FOLD_INTEGERS(type, wrapping)                     \
    if (op == DS_SUM) FOLD(wrapping, a + b)               \
    else if (op == DS_PRODUCT) FOLD(wrapping, a * b)      \
    else if (op == DS_MIN) FOLD(type, a < b ? a : b)      \
    else if (op == DS_MAX) FOLD(type, a > b ? a : b)      \
    else if (op == DS_BAND) FOLD(type, a & b)             \
    else if (op == DS_BOR) FOLD(type, a | b)              \
    else FOLD(type, a ^ b)

static void reduce_doubles(void *out, const void *const *sources, int n, int op, int64_t count) {
    if (op == DS_PRODUCT) FOLD(double, a * b)
    else if (op == DS_MIN) FOLD(double, a < b || a != a ? a : b)
    else if (op == DS_MAX) FOLD(double, a > b || a != a ? a : b)
    else FOLD(double, a + b)
    for (int64_t at = 0; op == DS_AVG && at < count; at++) ((double *)out)[at] /= n;
}

DS_EXPORT void DS_IN_VARIANT(reduce)(void *out, const void *const *sources, int n, int dtype,
                                     int op, int64_t count) {
    if (dtype == DS_BOOL && op == DS_SUM) op = DS_BOR; /* a bool's byte must stay 0 or 1 */
    if (dtype == DS_F64) {
        reduce_doubles(out, sources, n, op, count);
    } else if (dtype == DS_I64) {
        FOLD_INTEGERS(int64_t, uint64_t)
    } else if (dtype == DS_I32) {
        FOLD_INTEGERS(int32_t, uint32_t)
    } else if (dtype == DS_I8) {
        FOLD_INTEGERS(int8_t, uint8_t)
    } else if (dtype == DS_U8 || dtype == DS_BOOL) {
        FOLD_INTEGERS(uint8_t, uint8_t)
    } else if (n == 2 && op <= DS_AVG) {
        const void *two[] = {sources[0], sources[1]}; /* stays in registers */
        if (op == DS_SUM) FOR_DTYPE(dtype, D, reduce_floats(out, two, 2, D, DS_SUM, count))
        else FOR_DTYPE(dtype, D, reduce_floats(out, two, 2, D, DS_AVG, count))
    } else {
        FOR_DTYPE(dtype, D, reduce_floats(out, sources, n, D, op, count))
    }
}
