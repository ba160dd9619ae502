/* The gradients of RMSNorm. Each row's scale is worked out again. */
#include "maths.h"

DS_STRUCT(ds_rms_pass_args,
    const void *x, *grad;
    const float *weight;
    void *grad_x;
    float *grad_weight; /* null if the weight is frozen */
    int64_t dtype, rows, hidden_size;
    double eps;
);

/* Each block of rows sums its own part of the weight's gradient, whatever thread takes it. */
enum { BLOCKS = 64 };

typedef struct {
    ds_rms_pass_args a;
    float *partials;
    int64_t blocks;
} backward_job;

DS_INLINE void backward_row(ds_rms_pass_args a, int dtype, int64_t start, float *partial) {
    vec squares = {0}, products = {0};
    EACH_VECTOR(a.hidden_size, {
        vec x = load(a.x, dtype, start + at, count), grad = load(a.grad, dtype, start + at, count);
        squares = fused(x, x, squares);
        products = fused(grad * load(a.weight, DS_F32, at, count), x, products);
    });
    float scale = inverse_rms(squares, a.hidden_size, a.eps);
    float along = lane_sum(products) * scale / a.hidden_size;
    EACH_VECTOR(a.hidden_size, {
        vec unit = load(a.x, dtype, start + at, count) * scale, grad = load(a.grad, dtype, start + at, count);
        store(a.grad_x, dtype, start + at, count, (grad * load(a.weight, DS_F32, at, count) - unit * along) * scale);
        if (partial) store(partial, DS_F32, at, count, fused(grad, unit, load(partial, DS_F32, at, count)));
    });
}

static void backward_blocks(const void *context, int64_t block, int64_t end) {
    const backward_job job = *(const backward_job *)context;
    const ds_rms_pass_args a = job.a;
    for (; block < end; block++) {
        float *partial = a.grad_weight ? job.partials + block * a.hidden_size : NULL;
        if (partial) memset(partial, 0, a.hidden_size * sizeof(float));
        for (int64_t row = a.rows * block / job.blocks; row < a.rows * (block + 1) / job.blocks; row++)
            FOR_DTYPE(a.dtype, D, backward_row(a, D, row * a.hidden_size, partial))
    }
}

DS_ENTRY(rms_norm_backward, ds_rms_pass_args) {
    const int64_t size = args->hidden_size, blocks = ds_min(BLOCKS, (args->rows + 15) / 16);
    backward_job job = {*args, ds_scratch(blocks * size * sizeof(float)), blocks};
    if (!job.partials) return;
    ds_each_row(backward_blocks, &job, blocks, args->rows / blocks * size, threads);
    for (int64_t block = 0; block < blocks && args->grad_weight; block++)
        for (int64_t at = 0; at < size; at++) args->grad_weight[at] += job.partials[block * size + at];
}
