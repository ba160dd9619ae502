/* The two passes of an Adam step, over any number of tensors.
 *
 * The tensors are laid end to end and cut into spans whose size depends on the total alone.
 * Threads take whole spans, so no result depends on how many threads there are. */
#include "adam.h"
#include "squares.h"

enum { MAX_SPANS = 2048, SPAN_UNIT = 16384 };

DS_STRUCT(ds_adam_tables,
    int64_t count;
    const int64_t *starts; /* count + 1 running totals of the elements */
    char *const *params, *const *grads;
    float *const *masters, *const *exp_avgs, *const *exp_avg_sqs, *const *max_exp_avg_sqs;
    float *const *steps;
    int64_t param_dtype, grad_dtype;
);
DS_STRUCT(ds_norm_args, ds_adam_tables batch; double *result;);
DS_STRUCT(ds_adam_args, ds_adam_tables batch; double lr, beta1, beta2, eps, l2, decay, grad_factor;);

/* One run of elements of one parameter. `master` and `max_exp_avg_sq` may be null. */
typedef struct {
    void *param;
    const void *grad;
    float *master, *exp_avg, *exp_avg_sq, *max_exp_avg_sq;
    int param_dtype, grad_dtype;
} ds_adam_run;

typedef struct {
    const ds_adam_tables *batch;
    const ds_adam_args *config;
    int64_t span;
    double *sums;
} adam_job;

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

static int64_t total_of(const ds_adam_tables *batch) { return batch->starts[batch->count]; }

static int64_t span_size(const ds_adam_tables *batch) {
    return (total_of(batch) / ((int64_t)MAX_SPANS * SPAN_UNIT) + 1) * SPAN_UNIT;
}

static int64_t span_count(const adam_job *job) {
    return (total_of(job->batch) + job->span - 1) / job->span;
}

static int64_t tensor_at(const ds_adam_tables *batch, int64_t position) {
    int64_t low = 0, high = batch->count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (batch->starts[middle] <= position) low = middle;
        else high = middle;
    }
    return low;
}

static void sum_spans(const void *context, int64_t first_span, int64_t end_span) {
    const adam_job *job = context;
    const ds_adam_tables *batch = job->batch;
    for (int64_t span = first_span; span < end_span; span++) {
        int64_t at = span * job->span, end = ds_min(at + job->span, total_of(batch));
        double sum = 0;
        for (int64_t t = tensor_at(batch, at); at < end; t++) {
            int64_t offset = at - batch->starts[t], count = ds_min(end, batch->starts[t + 1]) - at;
            const char *grad = batch->grads[t] + offset * ds_element_size(batch->grad_dtype);
            sum += sum_squares(grad, batch->grad_dtype, count);
            at += count;
        }
        job->sums[span] = sum;
    }
}

DS_ENTRY(adam_sum_squares, ds_norm_args) {
    double sums[MAX_SPANS];
    adam_job job = {&args->batch, NULL, span_size(&args->batch), sums};
    int64_t spans = span_count(&job);
    ds_parallel(sum_spans, &job, spans, threads);
    *args->result = 0;
    for (int64_t span = 0; span < spans; span++) *args->result += sums[span];
}

static ds_adam_scalars scalars_at(const ds_adam_args *config, double step) {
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

static void update_spans(const void *context, int64_t first_span, int64_t end_span) {
    const adam_job *job = context;
    const ds_adam_tables *batch = job->batch;
    int64_t at = first_span * job->span, end = ds_min(end_span * job->span, total_of(batch));
    float step = NAN;
    ds_adam_scalars scalars;
    for (int64_t t = tensor_at(batch, at); at < end; t++) {
        int64_t offset = at - batch->starts[t], count = ds_min(end, batch->starts[t + 1]) - at;
        if (*batch->steps[t] != step) scalars = scalars_at(job->config, step = *batch->steps[t]);
        ds_adam_run run = {
            .param = batch->params[t] + offset * ds_element_size(batch->param_dtype),
            .grad = batch->grads[t] + offset * ds_element_size(batch->grad_dtype),
            .master = batch->masters ? batch->masters[t] + offset : NULL,
            .exp_avg = batch->exp_avgs[t] + offset,
            .exp_avg_sq = batch->exp_avg_sqs[t] + offset,
            .max_exp_avg_sq = batch->max_exp_avg_sqs ? batch->max_exp_avg_sqs[t] + offset : NULL,
            .param_dtype = batch->param_dtype,
            .grad_dtype = batch->grad_dtype,
        };
        adam_run(&run, &scalars, count);
        at += count;
    }
}

DS_ENTRY(adam_update, ds_adam_args) {
    if (isnan(args->grad_factor)) return;
    for (int64_t t = 0; t < args->batch.count; t++) *args->batch.steps[t] += 1;
    adam_job job = {&args->batch, args, span_size(&args->batch), NULL};
    ds_parallel(update_spans, &job, span_count(&job), threads);
}
