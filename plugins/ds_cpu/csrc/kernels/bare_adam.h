/* Adam on weights that have no master, with moments in fp32 or in the weights' dtype. */
#pragma once

#include "simd.h"

DS_INLINE void bare_lanes(ds_bare_adam_run r, ds_adam_scalars s, int dtype, int state_dtype,
                          int undo, int64_t at, int64_t count) {
    vec weight = load(r.param, dtype, at, count);
    vec first = load(r.first, state_dtype, at, count);
    vec second = load(r.second, state_dtype, at, count);
    if (undo) weight = (weight + first * s.step_size / (root(second) * s.unbias2 + s.eps)) / s.keep;
    vec grad = load(r.grad, dtype, at, count) * s.grad_factor;
    if (s.l2 != 0) grad += weight * s.l2;
    if (undo) {
        first = (first - grad * s.rest1) / (s.beta1 ? s.beta1 : 1);
        second = maximum((second - grad * s.rest2 * grad) / (s.beta2 ? s.beta2 : 1), splat(0));
    } else {
        first = first * s.beta1 + grad * s.rest1;
        second = second * s.beta2 + grad * s.rest2 * grad;
        weight = weight * s.keep - first * s.step_size / (root(second) * s.unbias2 + s.eps);
    }
    store(r.first, state_dtype, at, count, first);
    store(r.second, state_dtype, at, count, second);
    store(r.param, dtype, at, count, weight);
    if (r.copy) store(r.copy, DS_BF16, at, count, weight);
}

DS_INLINE int64_t bare_steps(ds_bare_adam_run r, ds_adam_scalars s, int dtype, int state_dtype,
                             int64_t at, int64_t end) {
    for (; at + 16 <= end; at += 16) {
        fetch_ahead(r.param, dtype, at);
        fetch_ahead(r.grad, dtype, at);
        fetch_ahead(r.first, state_dtype, at);
        fetch_ahead(r.second, state_dtype, at);
        for (int k = 0; k < 16; k += LANES) bare_lanes(r, s, dtype, state_dtype, 0, at + k, LANES);
    }
    return at;
}

static void bare_adam(const ds_bare_adam_run *run, const ds_adam_scalars *scalars, int64_t at,
                      int64_t end) {
    if (!run->undo)
        FOR_DTYPE(run->param_dtype, P,
                  at = run->state_dtype == DS_F32 ? bare_steps(*run, *scalars, P, DS_F32, at, end)
                                                  : bare_steps(*run, *scalars, P, P, at, end))
    for (; at < end; at += LANES) /* tails and undoing are rare, so they share one loop */
        bare_lanes(*run, *scalars, run->param_dtype, run->state_dtype, run->undo, at,
                   ds_min(LANES, end - at));
}
