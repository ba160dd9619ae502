#include "maths.h"

DS_STRUCT(ds_sigmoid_args,
    void *x;
    const void *gate;
    int64_t dtype, rows, size, gates;
);

DS_INLINE void gate_row(ds_sigmoid_args a, int dtype, int64_t row) {
    const vec shared = splat(load(a.gate, dtype, row * a.gates, 1)[0]);
    EACH_VECTOR(a.size, {
        const vec gate = a.gates == 1 ? shared : load(a.gate, dtype, row * a.size + at, count);
        store(a.x, dtype, row * a.size + at, count, damped(load(a.x, dtype, row * a.size + at, count), -gate));
    });
}

static void gate_rows(const void *args, int64_t row, int64_t end) {
    const ds_sigmoid_args a = *(const ds_sigmoid_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, gate_row(a, D, row))
}

DS_ENTRY(sigmoid_gate, ds_sigmoid_args) { ds_each_row(gate_rows, args, args->rows, args->size, threads); }
