/* Adam on weights that have no master, with moments in fp32 or in the weights' dtype. */
#include "adam.h"

enum { SPAN = 16384 };

/* The gradient is of the parameter's dtype. `copy`, in bf16, may be null. */
DS_STRUCT(ds_bare_adam_run,
    void *param;
    const void *grad;
    void *exp_avg, *exp_avg_sq, *copy;
    int64_t dtype, state_dtype, undo;
);
DS_STRUCT(ds_bare_adam_args, ds_bare_adam_run run; ds_adam_scalars scalars; int64_t count;);

DS_INLINE void bare_lanes(ds_bare_adam_run r, ds_adam_scalars s, int dtype, int state_dtype,
                          int undo, int64_t at, int64_t count) {
    vec weight = load(r.param, dtype, at, count);
    vec exp_avg = load(r.exp_avg, state_dtype, at, count);
    vec exp_avg_sq = load(r.exp_avg_sq, state_dtype, at, count);
    if (undo) weight = (weight +
        exp_avg * s.step_size / (root(exp_avg_sq) * s.bias_correction2_rsqrt + s.eps)) / s.keep;
    vec grad = load(r.grad, dtype, at, count) * s.grad_factor;
    if (s.l2 != 0) grad += weight * s.l2;
    if (undo) {
        exp_avg = (exp_avg - grad * s.rest1) / (s.beta1 ? s.beta1 : 1);
        exp_avg_sq = (exp_avg_sq - grad * s.rest2 * grad) / (s.beta2 ? s.beta2 : 1);
        exp_avg_sq = maximum(exp_avg_sq, splat(0));
    } else {
        exp_avg = exp_avg * s.beta1 + grad * s.rest1;
        exp_avg_sq = exp_avg_sq * s.beta2 + grad * s.rest2 * grad;
        weight = weight * s.keep -
            exp_avg * s.step_size / (root(exp_avg_sq) * s.bias_correction2_rsqrt + s.eps);
    }
    store(r.exp_avg, state_dtype, at, count, exp_avg);
    store(r.exp_avg_sq, state_dtype, at, count, exp_avg_sq);
    store(r.param, dtype, at, count, weight);
    if (r.copy) store(r.copy, DS_BF16, at, count, weight);
}

DS_INLINE int64_t bare_steps(ds_bare_adam_run r, ds_adam_scalars s, int dtype, int state_dtype,
                             int64_t at, int64_t end) {
    for (; at + 16 <= end; at += 16) {
        fetch_ahead(r.param, dtype, at);
        fetch_ahead(r.grad, dtype, at);
        fetch_ahead(r.exp_avg, state_dtype, at);
        fetch_ahead(r.exp_avg_sq, state_dtype, at);
        for (int k = 0; k < 16; k += LANES) bare_lanes(r, s, dtype, state_dtype, 0, at + k, LANES);
    }
    return at;
}

static void bare_spans(const void *context, int64_t first_span, int64_t end_span) {
    const ds_bare_adam_args *args = context;
    const ds_bare_adam_run *run = &args->run;
    const ds_adam_scalars *scalars = &args->scalars;
    int64_t at = first_span * SPAN, end = ds_min(end_span * SPAN, args->count);
    if (!run->undo)
        FOR_DTYPE(run->dtype, P,
                  at = run->state_dtype == DS_F32 ? bare_steps(*run, *scalars, P, DS_F32, at, end)
                                                  : bare_steps(*run, *scalars, P, P, at, end))
    for (; at < end; at += LANES) /* tails and undoing are rare, so they share one loop */
        bare_lanes(*run, *scalars, run->dtype, run->state_dtype, run->undo, at,
                   ds_min(LANES, end - at));
}

DS_ENTRY(bare_adam, ds_bare_adam_args) {
    ds_parallel(bare_spans, args, (args->count + SPAN - 1) / SPAN, threads);
}
