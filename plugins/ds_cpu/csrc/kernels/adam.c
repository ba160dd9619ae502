/* The two passes of an Adam step, over any number of tensors. */
#include "adam.h"
#include "spans.h"
#include "squares.h"

DS_STRUCT(ds_norm_args, ds_tensors all; char *const *grads; int64_t grad_dtype; double *result;);
DS_STRUCT(ds_adam_args,
    ds_tensors all;
    char *const *params, *const *grads;
    float *const *masters, *const *exp_avgs, *const *exp_avg_sqs, *const *max_exp_avg_sqs;
    float *const *steps;
    int64_t param_dtype, grad_dtype;
    ds_adam_config config;
);

/* One run of elements of one parameter. `master` and `max_exp_avg_sq` may be null. */
typedef struct {
    void *param;
    const void *grad;
    float *master, *exp_avg, *exp_avg_sq, *max_exp_avg_sq;
    int param_dtype, grad_dtype;
} ds_adam_run;

typedef struct {
    const ds_norm_args *args;
    double *sums;
} norm_job;

DS_INLINE void adam_lanes(ds_adam_run r, ds_adam_scalars s, int param_dtype, int grad_dtype,
                          int64_t at, int64_t count) {
    vec weight = load(r.param, param_dtype, at, count);
    if (param_dtype != DS_F32) {
        /* A master that no longer rounds to its parameter is stale: the user wrote the latter. */
        vec master = load(r.master, DS_F32, at, count);
        weight = choose(rounded(master, param_dtype) == weight, master, weight);
    }
    vec grad = load(r.grad, grad_dtype, at, count) * s.grad_factor;
    if (s.l2 != 0) grad += weight * s.l2;
    vec exp_avg = load(r.exp_avg, DS_F32, at, count) * s.beta1 + grad * s.rest1;
    vec exp_avg_sq = load(r.exp_avg_sq, DS_F32, at, count) * s.beta2 + grad * s.rest2 * grad;
    store(r.exp_avg, DS_F32, at, count, exp_avg);
    store(r.exp_avg_sq, DS_F32, at, count, exp_avg_sq);
    if (r.max_exp_avg_sq) {
        exp_avg_sq = maximum(load(r.max_exp_avg_sq, DS_F32, at, count), exp_avg_sq);
        store(r.max_exp_avg_sq, DS_F32, at, count, exp_avg_sq);
    }
    weight = weight * s.keep -
        exp_avg * s.step_size / (root(exp_avg_sq) * s.bias_correction2_rsqrt + s.eps);
    if (param_dtype != DS_F32) store(r.master, DS_F32, at, count, weight);
    store(r.param, param_dtype, at, count, weight);
}

DS_INLINE void adam_typed(ds_adam_run r, ds_adam_scalars s, int param_dtype, int grad_dtype,
                          int64_t count) {
    int64_t at = 0;
    for (; at + 16 <= count; at += 16) {
        fetch_ahead(r.param, param_dtype, at);
        fetch_ahead(r.grad, grad_dtype, at);
        fetch_ahead(r.exp_avg, DS_F32, at);
        fetch_ahead(r.exp_avg_sq, DS_F32, at);
        if (param_dtype != DS_F32) fetch_ahead(r.master, DS_F32, at);
        for (int k = 0; k < 16; k += LANES)
            adam_lanes(r, s, param_dtype, grad_dtype, at + k, LANES);
    }
    for (; at < count; at += LANES)
        adam_lanes(r, s, param_dtype, grad_dtype, at, ds_min(LANES, count - at));
}

static void adam_run(const ds_adam_run *run, const ds_adam_scalars *scalars, int64_t count) {
    FOR_DTYPE(run->param_dtype, P,
              FOR_DTYPE(run->grad_dtype, G, adam_typed(*run, *scalars, P, G, count)))
}

static void sum_spans(const void *context, int64_t first_span, int64_t end_span) {
    const norm_job *job = context;
    const ds_norm_args *args = job->args;
    for (int64_t span = first_span; span < end_span; span++) {
        double sum = 0;
        EACH_PIECE(p, args->all, span, span + 1) {
            const char *grad = args->grads[p.tensor] + p.offset * ds_element_size(args->grad_dtype);
            sum += sum_squares(grad, args->grad_dtype, p.count);
        }
        job->sums[span] = sum;
    }
}

DS_ENTRY(adam_sum_squares, ds_norm_args) {
    double sums[MAX_SPANS];
    int64_t spans = span_count(args->all);
    ds_parallel(sum_spans, &(norm_job){args, sums}, spans, threads);
    *args->result = 0;
    for (int64_t span = 0; span < spans; span++) *args->result += sums[span];
}

static void update_spans(const void *context, int64_t first_span, int64_t end_span) {
    const ds_adam_args *args = context;
    float step = NAN;
    ds_adam_scalars scalars;
    EACH_PIECE(p, args->all, first_span, end_span) {
        int64_t t = p.tensor, offset = p.offset;
        if (*args->steps[t] != step) scalars = scalars_at(&args->config, step = *args->steps[t]);
        ds_adam_run run = {
            .param = args->params[t] + offset * ds_element_size(args->param_dtype),
            .grad = args->grads[t] + offset * ds_element_size(args->grad_dtype),
            .master = args->masters ? args->masters[t] + offset : NULL,
            .exp_avg = args->exp_avgs[t] + offset,
            .exp_avg_sq = args->exp_avg_sqs[t] + offset,
            .max_exp_avg_sq = args->max_exp_avg_sqs ? args->max_exp_avg_sqs[t] + offset : NULL,
            .param_dtype = args->param_dtype,
            .grad_dtype = args->grad_dtype,
        };
        adam_run(&run, &scalars, p.count);
    }
}

DS_ENTRY(adam_update, ds_adam_args) {
    if (isnan(args->config.grad_factor)) return;
    for (int64_t t = 0; t < args->all.count; t++) *args->steps[t] += 1;
    ds_parallel(update_spans, args, span_count(args->all), threads);
}
