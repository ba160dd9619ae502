/* The one kernel source, compiled once for each instruction set. */
#include "kernels/adam.h"
#include "kernels/bare_adam.h"
#include "kernels/bits.h"
#include "kernels/reduce.h"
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
};
