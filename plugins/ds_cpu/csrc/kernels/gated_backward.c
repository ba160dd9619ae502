/* The gradients of the gated activation. It also gives the activation again, which then need not be saved. */
#include "maths.h"

DS_STRUCT(ds_gated_backward_args,
    const void *gate, *up, *grad;
    void *grad_gate, *grad_up, *out;
    int64_t dtype, is_gelu, rows, inner_size;
);

DS_INLINE void backward_row(ds_gated_backward_args a, int dtype, int64_t start) {
    EACH_VECTOR(a.inner_size, {
        vec gate = load(a.gate, dtype, start + at, count), up = load(a.up, dtype, start + at, count);
        vec grad = load(a.grad, dtype, start + at, count);
        /* Both activations are gate * share, where share is 1 / (1 + e^power). */
        vec share = damped(splat(1), a.is_gelu ? gelu_power(gate) : -gate), activated = gate * share;
        vec power_slope = a.is_gelu ? gelu_power_slope(gate) : splat(-1);
        vec slope = share - activated * (1 - share) * power_slope;
        store(a.grad_gate, dtype, start + at, count, grad * up * slope);
        store(a.grad_up, dtype, start + at, count, grad * activated);
        store(a.out, dtype, start + at, count, activated * up);
    });
}

static void backward_rows(const void *args, int64_t row, int64_t end) {
    const ds_gated_backward_args a = *(const ds_gated_backward_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, backward_row(a, D, row * a.inner_size))
}

DS_ENTRY(gated_backward, ds_gated_backward_args) {
    ds_each_row(backward_rows, args, args->rows, args->inner_size, threads);
}
