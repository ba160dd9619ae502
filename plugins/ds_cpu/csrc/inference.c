/* Spreads the inference kernels across threads. No result depends on how many there are. */
#include "ds_cpu.h"

/* `count` is the number of independent rows. */
#define SPREAD(op)                                                               \
    DS_EXPORT void ds_##op(const ds_kernels *kernels, void *args, int64_t count, \
                           int64_t threads) {                                    \
        ds_parallel(kernels->op, args, count, threads);                          \
    }

SPREAD(add_and_norm)
SPREAD(bias_gelu)
SPREAD(split_qkv)
SPREAD(masked_softmax)
SPREAD(attend)

DS_EXPORT void ds_linear(const ds_kernels *kernels, const ds_linear_args *args, int64_t threads) {
    for (int64_t row = 0; row < args->rows; row += DS_TOKENS) {
        ds_linear_args part = *args;
        part.rows = ds_min(DS_TOKENS, args->rows - row);
        part.x += row * args->inputs * ds_width(args->dtype);
        part.out += row * args->outputs * ds_width(args->dtype);
        ds_parallel(kernels->linear_pack, &part, (args->inputs + 15) / 16,
                    part.rows > 8 ? threads : 1);
        ds_parallel(kernels->linear, &part, (args->outputs - 1) / DS_OUTPUTS + 1, threads);
    }
}
