#include "gated.h"

DS_INLINE void gate_row(ds_gated_args a, int dtype, int64_t row) {
    const int64_t start = row * a.input_stride;
    EACH_VECTOR(a.inner_size, {
        vec gate = load(a.gate, dtype, start + at, count) + load_or_zero(a.gate_bias, dtype, at, count);
        vec up = load(a.up, dtype, start + at, count) + load_or_zero(a.up_bias, dtype, at, count);
        vec y = (a.is_gelu ? gelu_tanh(gate) : silu(gate)) * up;
        store(a.out, dtype, row * a.inner_size + at, count, y);
    });
}

static void gate_rows(const void *args, int64_t row, int64_t end) {
    const ds_gated_args a = *(const ds_gated_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, gate_row(a, D, row))
}

DS_ENTRY(gated_activation, ds_gated_args) {
    ds_each_row(gate_rows, args, args->rows, args->inner_size, threads);
}
