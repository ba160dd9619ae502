/* Spreads compress_signs and average_signs across threads. Spans depend on the count alone, so the
 * scale does not depend on the threads. */
#include <math.h>
#include <string.h>

#include "ds_cpu.h"

enum { MAX_SPANS = 1024, SPAN_UNIT = 65536 };

typedef struct {
    const ds_kernels *kernels;
    const ds_signs_run *run;
    void (*kernel)(const ds_signs_run *, int64_t at, int64_t end);
    double *sums;
} signs_job;

static int64_t span_size(const ds_signs_run *run) {
    return (run->count / ((int64_t)MAX_SPANS * SPAN_UNIT) + 1) * SPAN_UNIT;
}

static int64_t span_count(const ds_signs_run *run) { return (run->count - 1) / span_size(run) + 1; }

static void run_spans(void *context, int64_t span, int64_t end_span) {
    const signs_job *job = context;
    for (int64_t size = span_size(job->run); span < end_span; span++) {
        int64_t at = span * size, end = ds_min(at + size, job->run->count);
        if (job->kernel) job->kernel(job->run, at, end);
        else job->sums[span] = job->kernels->corrected_squares(job->run, at, end);
    }
}

DS_EXPORT void ds_compress_signs(const ds_kernels *kernels, const ds_signs_run *run,
                                 int64_t threads) {
    double sums[MAX_SPANS], total = 0;
    signs_job job = {kernels, run, NULL, sums};
    ds_parallel(run_spans, &job, span_count(run), threads);
    for (int64_t span = 0; span < span_count(run); span++) total += sums[span];
    *run->scales = isfinite(total) ? sqrt(total / run->counted) : NAN;
    job.kernel = kernels->compress_signs;
    if (isfinite(total)) ds_parallel(run_spans, &job, span_count(run), threads);
    else memset(run->bits, 0, (run->count + 7) / 8);
}

DS_EXPORT void ds_average_signs(const ds_kernels *kernels, const ds_signs_run *run,
                                int64_t threads) {
    signs_job job = {kernels, run, kernels->average_signs, NULL};
    ds_parallel(run_spans, &job, span_count(run), threads);
}
