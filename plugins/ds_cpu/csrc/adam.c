/* Spreads one Adam step, over any number of tensors, across threads.
 *
 * The tensors are laid end to end and cut into spans whose size depends on the total alone.
 * Threads take whole spans, so no result depends on how many threads there are. */
#include <math.h>

#include "ds_cpu.h"

enum { MAX_SPANS = 2048, SPAN_UNIT = 16384 };

typedef struct {
    int64_t count;
    const int64_t *starts; /* count + 1 running totals of the elements */
    char *const *params, *const *grads;
    float *const *masters, *const *firsts, *const *seconds, *const *peaks, *const *steps;
    int64_t param_dtype, grad_dtype;
} ds_adam_batch;

typedef struct {
    double lr, beta1, beta2, eps, l2, decay, grad_factor;
} ds_adam_config;

typedef struct {
    const ds_kernels *kernels;
    const ds_adam_batch *batch;
    const ds_adam_config *config;
    int64_t span;
    double *sums;
} adam_job;

static int64_t total_of(const ds_adam_batch *batch) { return batch->starts[batch->count]; }

static int64_t span_size(const ds_adam_batch *batch) {
    return (total_of(batch) / ((int64_t)MAX_SPANS * SPAN_UNIT) + 1) * SPAN_UNIT;
}

static int64_t span_count(const adam_job *job) {
    return (total_of(job->batch) + job->span - 1) / job->span;
}

static int64_t tensor_at(const ds_adam_batch *batch, int64_t position) {
    int64_t low = 0, high = batch->count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (batch->starts[middle] <= position) low = middle;
        else high = middle;
    }
    return low;
}

static void sum_spans(void *context, int64_t first_span, int64_t end_span) {
    const adam_job *job = context;
    const ds_adam_batch *batch = job->batch;
    for (int64_t span = first_span; span < end_span; span++) {
        int64_t at = span * job->span, end = ds_min(at + job->span, total_of(batch));
        double sum = 0;
        for (int64_t t = tensor_at(batch, at); at < end; t++) {
            int64_t offset = at - batch->starts[t], count = ds_min(end, batch->starts[t + 1]) - at;
            sum += job->kernels->sum_squares(
                batch->grads[t] + offset * ds_width(batch->grad_dtype), batch->grad_dtype, count);
            at += count;
        }
        job->sums[span] = sum;
    }
}

DS_EXPORT void ds_adam_sum_squares(const ds_kernels *kernels, const ds_adam_batch *batch,
                                   double *result, int64_t threads) {
    double sums[MAX_SPANS];
    adam_job job = {kernels, batch, NULL, span_size(batch), sums};
    int64_t spans = span_count(&job);
    ds_parallel(sum_spans, &job, spans, threads);
    *result = 0;
    for (int64_t span = 0; span < spans; span++) *result += sums[span];
}

static ds_adam_scalars scalars_at(const ds_adam_config *config, double step) {
    return (ds_adam_scalars){
        .grad_factor = config->grad_factor,
        .l2 = config->l2,
        .keep = 1 - config->lr * config->decay,
        .beta1 = config->beta1,
        .rest1 = 1 - config->beta1,
        .beta2 = config->beta2,
        .rest2 = 1 - config->beta2,
        .step_size = config->lr / (1 - pow(config->beta1, step)),
        .unbias2 = 1 / sqrt(1 - pow(config->beta2, step)),
        .eps = config->eps,
    };
}

static void update_spans(void *context, int64_t first_span, int64_t end_span) {
    const adam_job *job = context;
    const ds_adam_batch *batch = job->batch;
    int64_t at = first_span * job->span, end = ds_min(end_span * job->span, total_of(batch));
    float step = NAN;
    ds_adam_scalars scalars;
    for (int64_t t = tensor_at(batch, at); at < end; t++) {
        int64_t offset = at - batch->starts[t], count = ds_min(end, batch->starts[t + 1]) - at;
        if (*batch->steps[t] != step) scalars = scalars_at(job->config, step = *batch->steps[t]);
        ds_adam_run run = {
            .param = batch->params[t] + offset * ds_width(batch->param_dtype),
            .grad = batch->grads[t] + offset * ds_width(batch->grad_dtype),
            .master = batch->masters ? batch->masters[t] + offset : NULL,
            .first = batch->firsts[t] + offset,
            .second = batch->seconds[t] + offset,
            .peak = batch->peaks ? batch->peaks[t] + offset : NULL,
            .param_dtype = batch->param_dtype,
            .grad_dtype = batch->grad_dtype,
        };
        job->kernels->adam(&run, &scalars, count);
        at += count;
    }
}

DS_EXPORT void ds_adam_update(const ds_kernels *kernels, const ds_adam_batch *batch,
                              const ds_adam_config *config, int64_t threads) {
    if (isnan(config->grad_factor)) return;
    for (int64_t t = 0; t < batch->count; t++) *batch->steps[t] += 1;
    adam_job job = {kernels, batch, config, span_size(batch), NULL};
    ds_parallel(update_spans, &job, span_count(&job), threads);
}
