/* The int8 and int4 formats of a matrix, which docs/quantization.md describes, and their product. */
#pragma once

#include "maths.h"

enum {
    PANEL_ROWS = 16, /* rows of the weight that are interleaved */
    GROUP = 32,      /* columns that share a scale */
    LINE = 64,       /* bytes: four columns of each row of a panel */
};

DS_STRUCT(ds_quantized_args,
    const char *x;
    const uint8_t *codes;
    const uint16_t *scales;
    char *out;
    int64_t dtype, out_dtype, bits, may_dot, rows, outputs, inputs;
);

DS_INLINE int64_t groups_in(int64_t inputs) { return (inputs + GROUP - 1) / GROUP; }
DS_INLINE int64_t panels_in(int64_t outputs) { return (outputs + PANEL_ROWS - 1) / PANEL_ROWS; }
DS_INLINE int64_t scales_in(int64_t outputs, int64_t inputs) {
    return panels_in(outputs) * groups_in(inputs) * PANEL_ROWS;
}
DS_INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

/* The nearest whole number, for |x| below 2^22. Adding ROUNDER leaves it in the low bits. */
#define ROUNDER 0x1.8p23f
DS_INLINE vec nearest(vec x) { return x + ROUNDER - ROUNDER; }

/* An int4 scale is read as one of float's 64 highest exponents, so that the last is not finite. */
#define INT4_SCALE_SHIFT 0x1p-105f
DS_INLINE vec scale_of(int bits, uvec word) {
    return bits == 8 ? (vec)(word << 16) : (vec)((word & 0xffc0) << 13 | 0x60000000) * INT4_SCALE_SHIFT;
}
DS_INLINE vec zero_of(int bits, uvec word) {
    return bits == 8 ? splat(128) : to_floats((ivec)word & 63) * 0.25f;
}

/* Times the Hadamard matrix. Each round combines the two halves, and interleaves the results. */
DS_INLINE void rotate_group(vec x[GROUP / LANES]) {
    enum { HALF = GROUP / LANES / 2 };
    UNROLLED for (int round = 1; round < GROUP; round *= 2) {
        vec sums[HALF], differences[HALF];
        for (int k = 0; k < HALF; k++) sums[k] = x[k] + x[k + HALF], differences[k] = x[k] - x[k + HALF];
        UNROLLED for (int k = 0; k < 2 * HALF; k++) x[k] = zip(sums[k / 2], differences[k / 2], k % 2);
    }
}

/* One group of one row of x, rotated and rounded to 8 bits. */
typedef struct {
    int32_t codes[GROUP / 4];
    int32_t start; /* of a sum of dot products */
    float scale;
    float shift; /* with dot products, ROUNDER times -scale; otherwise the sum of the codes */
} rounded_group;

enum { QUANTIZED_TOKENS = 128 }; /* rows of x that are taken at a time */

DS_INLINE int64_t quantized_scratch_bytes(int64_t rows, int64_t inputs) {
    return ds_min(QUANTIZED_TOKENS, ds_round_up(rows, 8)) * groups_in(inputs) * sizeof(rounded_group);
}

void DS_IN_VARIANT(quantized_product)(const ds_quantized_args *args, void *scratch, int64_t threads);
