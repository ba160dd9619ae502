/* Spreads packbits and unpackbits across threads. */
#include "ds_cpu.h"

enum { SPAN = 1 << 17 };

typedef struct {
    const ds_kernels *kernels;
    char *values;
    uint8_t *bits;
    int64_t dtype, count, packing;
} bits_job;

static void run_spans(void *context, int64_t first_span, int64_t end_span) {
    const bits_job *job = context;
    int64_t at = first_span * SPAN, count = ds_min(end_span * SPAN, job->count) - at;
    char *values = job->values + at * ds_width(job->dtype);
    if (job->packing) job->kernels->packbits(values, job->bits + at / 8, job->dtype, count);
    else job->kernels->unpackbits(job->bits + at / 8, values, job->dtype, count);
}

DS_EXPORT void ds_bits(const ds_kernels *kernels, int64_t packing, char *values, uint8_t *bits,
                       int64_t dtype, int64_t count, int64_t threads) {
    bits_job job = {kernels, values, bits, dtype, count, packing};
    ds_parallel(run_spans, &job, (count + SPAN - 1) / SPAN, threads);
}
