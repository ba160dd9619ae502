/* The product of `linear`, for kernels that are made of several. */
#pragma once

#include "operands.h"

DS_STRUCT(ds_linear_args,
    const char *x, *weight;
    char *out;
    int64_t dtype, out_dtype, may_pair, rows, outputs, inputs;
);

enum { TOKENS = 128 }; /* rows of x that are taken at a time */

DS_INLINE int64_t product_scratch_bytes(int64_t rows, int64_t inputs) {
    return ds_min(TOKENS, ds_round_up(rows, TILE)) * ds_round_up(inputs, 2 * LANES) * sizeof(float);
}

void DS_IN_VARIANT(product)(const ds_linear_args *args, float *scratch, int64_t threads);
