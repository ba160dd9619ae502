/* Layer norm and GELU kernels, over a range of rows. */
#include "maths.h"

/* Each op uses the fields that its declaration names. */
DS_STRUCT(ds_rows_args,
    void *x;
    const void *x_bias;
    float *residual;
    const void *weight, *bias;
    void *out;
    int64_t dtype, x_dtype, rows, hidden_size;
    double eps;
);

DS_INLINE void add_row(ds_rows_args a, int dtype, int64_t start) {
    EACH_VECTOR(a.hidden_size, {
        vec sum = load(a.x, dtype, start + at, count) + load(a.x_bias, dtype, at, count);
        store(a.residual, DS_F32, start + at, count,
              sum + load(a.residual, DS_F32, start + at, count));
    });
}

/* The mean comes first, since a sum of squares would lose the variance to a large one. */
DS_INLINE void norm_row(ds_rows_args a, const void *x, int x_dtype, int dtype, int64_t start) {
    vec sum = {0}, squares = {0};
    EACH_VECTOR(a.hidden_size, sum += load(x, x_dtype, start + at, count));
    float mean = lane_sum(sum) / a.hidden_size;
    EACH_VECTOR(a.hidden_size, {
        vec centred = load(x, x_dtype, start + at, count) - mean;
        squares += choose(first_lanes(count), centred * centred, splat(0));
    });
    float scale = 1 / sqrtf(lane_sum(squares) / a.hidden_size + (float)a.eps);
    EACH_VECTOR(a.hidden_size, {
        vec unit = (load(x, x_dtype, start + at, count) - mean) * scale;
        vec y = fused(unit, load(a.weight, dtype, at, count), load(a.bias, dtype, at, count));
        store(a.out, dtype, start + at, count, y);
    });
}

DS_INLINE void add_and_norm_row(ds_rows_args a, int dtype, int64_t start) {
    if (a.residual) add_row(a, dtype, start);
    if (a.residual || a.x_dtype == DS_F32)
        norm_row(a, a.residual ? a.residual : a.x, DS_F32, dtype, start);
    else norm_row(a, a.x, dtype, dtype, start);
}

/* With no residual it only normalises. */
static void add_and_norm(const void *args, int64_t row, int64_t end) {
    const ds_rows_args a = *(const ds_rows_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, add_and_norm_row(a, D, row * a.hidden_size))
}

DS_INLINE void gelu_row(ds_rows_args a, int dtype, int64_t start) {
    EACH_VECTOR(a.hidden_size, {
        vec x = load(a.x, dtype, start + at, count) + load(a.bias, dtype, at, count);
        store(a.x, dtype, start + at, count, gelu_tanh(x));
    });
}

static void bias_gelu(const void *args, int64_t row, int64_t end) {
    const ds_rows_args a = *(const ds_rows_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, gelu_row(a, D, row * a.hidden_size))
}

DS_ENTRY(add_layer_norm, ds_rows_args) {
    ds_each_row(add_and_norm, args, args->rows, args->hidden_size, threads);
}

DS_ENTRY(bias_gelu, ds_rows_args) {
    ds_each_row(bias_gelu, args, args->rows, args->hidden_size, threads);
}
