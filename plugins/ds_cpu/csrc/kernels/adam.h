/* One step's numbers, as `AdamScalars` has them. */
#pragma once

#include "simd.h"

DS_STRUCT(ds_adam_scalars,
    float grad_factor, l2, keep;
    float beta1, rest1, beta2, rest2;
    float step_size, bias_correction2_rsqrt, eps;
);
