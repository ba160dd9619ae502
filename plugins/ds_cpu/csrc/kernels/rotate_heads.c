/* Rotary positions for training, forward and backward. */
#include "rotation.h"

DS_STRUCT(ds_rotate_args,
    const char *x;
    const float *cos, *sin;
    char *out;
    int64_t dtype, transposed, rows, table_rows, heads, head_dim, rotary_dim;
);

DS_INLINE void rotate_row(ds_rotate_args a, int dtype, int64_t row) {
    const int64_t size = ds_element_size(dtype), table = row % a.table_rows * a.rotary_dim;
    for (int64_t head = row * a.heads; head < (row + 1) * a.heads; head++) {
        const int64_t start = head * a.head_dim * size, rest = start + a.rotary_dim * size;
        rotate_halves(a.x + start, a.out + start, dtype, a.cos + table, a.sin + table, a.rotary_dim / 2,
                      a.transposed);
        if (a.rotary_dim < a.head_dim) memcpy(a.out + rest, a.x + rest, (a.head_dim - a.rotary_dim) * size);
    }
}

static void rotate_rows(const void *args, int64_t row, int64_t end) {
    const ds_rotate_args a = *(const ds_rotate_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, rotate_row(a, D, row))
}

DS_ENTRY(rotate_heads, ds_rotate_args) {
    ds_each_row(rotate_rows, args, args->rows, args->heads * args->head_dim, threads);
}
