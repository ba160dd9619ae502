/* Spreads a bare Adam step across threads. */
#include "ds_cpu.h"

enum { SPAN = 16384 };

typedef struct {
    const ds_kernels *kernels;
    const ds_bare_adam_run *run;
    const ds_adam_scalars *scalars;
    int64_t count;
} bare_job;

static void run_spans(void *context, int64_t first_span, int64_t end_span) {
    const bare_job *job = context;
    int64_t end = ds_min(end_span * SPAN, job->count);
    job->kernels->bare_adam(job->run, job->scalars, first_span * SPAN, end);
}

DS_EXPORT void ds_bare_adam(const ds_kernels *kernels, const ds_bare_adam_run *run,
                            const ds_adam_scalars *scalars, int64_t count, int64_t threads) {
    bare_job job = {kernels, run, scalars, count};
    ds_parallel(run_spans, &job, (count + SPAN - 1) / SPAN, threads);
}
