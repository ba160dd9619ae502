/* The one kernel source, compiled once for each instruction set. */
#include "kernels/adam.h"
#include "kernels/attention.h"
#include "kernels/bare_adam.h"
#include "kernels/bits.h"
#include "kernels/linear.h"
#include "kernels/reduce.h"
#include "kernels/rows.h"
#include "kernels/signs.h"

#define JOIN(a, b) a##b
#define TABLE(variant) JOIN(ds_kernels_, variant)

const ds_kernels TABLE(DS_VARIANT) = {
    .adam = adam,
    .bare_adam = bare_adam,
    .sum_squares = sum_squares,
    .reduce = reduce,
    .packbits = packbits,
    .unpackbits = unpackbits,
    .corrected_squares = corrected_squares,
    .compress_signs = compress_signs,
    .average_signs = average_signs,
    .add_and_norm = add_and_norm,
    .bias_gelu = bias_gelu,
    .split_qkv = split_qkv,
    .masked_softmax = masked_softmax,
    .attend = attend,
    .linear_pack = linear_pack,
    .linear = linear,
};
