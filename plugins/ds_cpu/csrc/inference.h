/* Arguments of the inference kernels. Every field is 8 bytes, in the order that Python packs them.
 * The ops' contracts, in the core, say what each means. */
#pragma once

#include <stdint.h>

/* For layer norm, GELU and residual ops. Each uses the fields that its contract names. */
typedef struct {
    void *x;
    const void *x_bias;
    float *residual;
    const void *weight, *bias;
    void *out;
    int64_t dtype, x_dtype, width;
    double eps;
} ds_rows_args;

typedef struct {
    const void *qkv, *bias;
    void *query, *keys, *values;
    int64_t dtype, interleaved, heads, tokens, width, capacity, start;
} ds_split_args;

typedef struct {
    const float *slopes;
    const int32_t *positions;
    int64_t heads, length;
    double scale;
} ds_biases;

typedef struct {
    void *scores;
    int64_t dtype, queries;
    ds_biases biases;
} ds_softmax_args;

typedef struct {
    const void *query, *keys, *values;
    void *out;
    int64_t dtype, width, capacity;
    ds_biases biases;
} ds_attend_args;

/* Rows of x are taken DS_TOKENS at a time, and outputs are shared out DS_OUTPUTS at a time. */
enum { DS_TOKENS = 128, DS_OUTPUTS = 12 };

/* `scratch` has `inputs` floats for each row of x, counting at most DS_TOKENS rows and rounding up
 * to a multiple of 32. */
typedef struct {
    const char *x, *weight;
    char *out;
    float *scratch;
    int64_t dtype, rows, outputs, inputs;
} ds_linear_args;
