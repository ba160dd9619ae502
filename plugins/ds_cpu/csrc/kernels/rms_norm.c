/* RMSNorm of a residual, after adding to it. */
#include "maths.h"

DS_STRUCT(ds_rms_args,
    float *residual;
    const void *weight, *x, *x_bias, *x_weight;
    void *out;
    int64_t dtype, rows, hidden_size;
    double eps, x_eps, offset;
);

DS_INLINE vec change(ds_rms_args a, int dtype, int64_t start, int64_t at, int64_t count) {
    return load(a.x, dtype, start + at, count) + load_or_zero(a.x_bias, dtype, at, count);
}

DS_INLINE void norm_row(ds_rms_args a, int dtype, int64_t start) {
    const float offset = a.offset;
    vec x_squares = {0}, squares = {0};
    if (a.x && a.x_weight)
        EACH_VECTOR(a.hidden_size, {
            vec x = change(a, dtype, start, at, count);
            x_squares = fused(x, x, x_squares);
        });
    float x_scale = inverse_rms(x_squares, a.hidden_size, a.x_eps);
    EACH_VECTOR(a.hidden_size, {
        vec sum = load(a.residual, DS_F32, start + at, count);
        if (a.x) {
            vec x = change(a, dtype, start, at, count);
            sum += a.x_weight ? x * x_scale * (load(a.x_weight, dtype, at, count) + offset) : x;
            store(a.residual, DS_F32, start + at, count, sum);
        }
        squares = fused(sum, sum, squares);
    });
    float scale = inverse_rms(squares, a.hidden_size, a.eps);
    EACH_VECTOR(a.hidden_size, {
        vec unit = load(a.residual, DS_F32, start + at, count) * scale;
        store(a.out, dtype, start + at, count, unit * (load(a.weight, dtype, at, count) + offset));
    });
}

static void norm_rows(const void *args, int64_t row, int64_t end) {
    const ds_rms_args a = *(const ds_rms_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, norm_row(a, D, row * a.hidden_size))
}

DS_ENTRY(add_rms_norm, ds_rms_args) {
    ds_each_row(norm_rows, args, args->rows, args->hidden_size, threads);
}
