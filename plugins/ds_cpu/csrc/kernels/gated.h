/* The gated activation, which the experts use too. */
#pragma once

#include "maths.h"

DS_STRUCT(ds_gated_args,
    const void *gate, *up, *gate_bias, *up_bias;
    void *out;
    int64_t dtype, is_gelu, rows, inner_size, input_stride;
);

DS_EXPORT int64_t DS_IN_VARIANT(gated_activation)(const ds_gated_args *args, int64_t threads);
