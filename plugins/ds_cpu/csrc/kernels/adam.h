/* One step's numbers, as `AdamScalars` has them. */
#pragma once

#include "simd.h"

DS_STRUCT(ds_adam_scalars,
    float grad_factor, l2, keep;
    float beta1, rest1, beta2, rest2;
    float step_size, bias_correction2_rsqrt, eps;
);

DS_STRUCT(ds_adam_config, double lr, beta1, beta2, eps, l2, decay, grad_factor;);

DS_INLINE ds_adam_scalars scalars_at(const ds_adam_config *config, double step) {
    return (ds_adam_scalars){
        .grad_factor = config->grad_factor,
        .l2 = config->l2,
        .keep = 1 - config->lr * config->decay,
        .beta1 = config->beta1,
        .rest1 = 1 - config->beta1,
        .beta2 = config->beta2,
        .rest2 = 1 - config->beta2,
        .step_size = config->lr / (1 - pow(config->beta1, step)),
        .bias_correction2_rsqrt = 1 / sqrt(1 - pow(config->beta2, step)),
        .eps = config->eps,
    };
}
