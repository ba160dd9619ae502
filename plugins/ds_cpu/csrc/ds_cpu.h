/* Types shared by the dispatcher and the kernels. The Python side mirrors them with ctypes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "inference.h"

/* Raise with any change to an exported function or structure, here and in _library.py. */
#define DS_ABI 7

#define DS_EXPORT __attribute__((visibility("default")))
#define DS_INLINE static inline __attribute__((always_inline))

enum { DS_F32, DS_BF16, DS_F16, /* only for reductions: */ DS_F64, DS_I64, DS_I32, DS_I8, DS_U8, DS_BOOL };
enum { DS_SUM, DS_AVG, DS_MIN, DS_MAX, DS_PRODUCT, /* only for integers: */ DS_BAND, DS_BOR, DS_BXOR };

DS_INLINE int64_t ds_width(int dtype) {
    if (dtype >= DS_I8) return 1;
    return dtype == DS_BF16 || dtype == DS_F16 ? 2 : dtype == DS_F64 || dtype == DS_I64 ? 8 : 4;
}
DS_INLINE int64_t ds_min(int64_t a, int64_t b) { return a < b ? a : b; }
DS_INLINE int64_t ds_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* One run of elements of one parameter. `master` and `peak` (AMSGrad) may be null. */
typedef struct {
    void *param;
    const void *grad;
    float *master, *first, *second, *peak;
    int param_dtype, grad_dtype;
} ds_adam_run;

typedef struct {
    float grad_factor, l2, keep;
    float beta1, rest1, beta2, rest2;
    float step_size, unbias2, eps;
} ds_adam_scalars;

/* Adam with no master. The gradient is of the parameter's dtype; `copy`, in bf16, may be null. */
typedef struct {
    void *param;
    const void *grad;
    void *first, *second, *copy;
    int64_t param_dtype, state_dtype, undo;
} ds_bare_adam_run;

/* Compressing reads `values` and fills one row of bits and one scale. Averaging is the reverse. */
typedef struct {
    void *values;
    float *error, *scales;
    uint8_t *bits;
    int64_t dtype, count, rows, row_bytes;
    int64_t counted; /* the elements that the scale is spread over */
} ds_signs_run;

typedef void ds_work(void *context, int64_t begin, int64_t end);

/* What kernels.c provides, once for each instruction set. All are single-threaded. */
typedef struct {
    void (*adam)(const ds_adam_run *, const ds_adam_scalars *, int64_t count);
    void (*bare_adam)(const ds_bare_adam_run *, const ds_adam_scalars *, int64_t at, int64_t end);
    double (*sum_squares)(const void *, int dtype, int64_t count);
    /* Combines the sources in order. `out` may be one of them. */
    void (*reduce)(void *out, const void *const *sources, int n, int dtype, int op, int64_t count);
    void (*packbits)(const void *values, uint8_t *bits, int dtype, int64_t count);
    void (*unpackbits)(const uint8_t *bits, void *values, int dtype, int64_t count);
    double (*corrected_squares)(const ds_signs_run *, int64_t at, int64_t end);
    void (*compress_signs)(const ds_signs_run *, int64_t at, int64_t end);
    void (*average_signs)(const ds_signs_run *, int64_t at, int64_t end);
    ds_work *add_and_norm, *bias_gelu, *split_qkv, *masked_softmax, *attend, *linear_pack, *linear;
} ds_kernels;

/* Runs work(context, begin, end) on an even share of [0, count) in each of up to `threads`. */
void ds_parallel(ds_work *work, void *context, int64_t count, int64_t threads);
