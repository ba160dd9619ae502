/* 1-bit compression with error feedback, and its inverse. Runs start on whole bytes of bits.
 * Spans depend on the count alone, so the scale does not depend on the threads. */
#include "squares.h"
#include "words.h"

enum { MAX_SPANS = 1024, SPAN_UNIT = 65536 };

/* Compressing reads `values` and fills one row of bits and one scale. Averaging is the reverse. */
DS_STRUCT(ds_signs_run,
    void *values;
    float *error, *scales;
    uint8_t *bits;
    int64_t dtype, length, rows, row_bytes;
    int64_t count; /* the elements that the scale is spread over */
);

DS_INLINE vec corrected(const ds_signs_run *r, int dtype, int64_t at, int64_t count) {
    return load(r->values, dtype, at, count) + load(r->error, DS_F32, at, count);
}

/* Adds a cache-sized block at a time, so that the summing is Adam's, with its guarantees. */
DS_INLINE double corrected_squares_typed(ds_signs_run r, int dtype, int64_t at, int64_t end) {
    enum { BLOCK = 2048 };
    float block[BLOCK];
    double total = 0;
    for (; at < end; at += BLOCK) {
        int64_t count = ds_min(BLOCK, end - at), k = 0;
        for (; k + LANES <= count; k += LANES) {
            fetch_ahead(r.values, dtype, at + k);
            fetch_ahead(r.error, DS_F32, at + k);
            store(block, DS_F32, k, LANES, corrected(&r, dtype, at + k, LANES));
        }
        if (k < count) store(block, DS_F32, k, LANES, corrected(&r, dtype, at + k, count - k));
        total += sum_squares(block, DS_F32, count);
    }
    return total;
}

static double corrected_squares(const ds_signs_run *run, int64_t at, int64_t end) {
    FOR_DTYPE(run->dtype, D, return corrected_squares_typed(*run, D, at, end))
}

DS_INLINE void compress_word(ds_signs_run r, vec scale, int dtype, int64_t at, int64_t count) {
    uint64_t word = 0;
    for (int k = 0; k < count; k += LANES) {
        int64_t lanes = ds_min(LANES, count - k);
        fetch_ahead(r.values, dtype, at + k);
        fetch_ahead(r.error, DS_F32, at + k);
        vec total = corrected(&r, dtype, at + k, lanes);
        word |= (uint64_t)lane_bits(total >= 0) << k;
        store(r.error, DS_F32, at + k, lanes, total - choose(total >= 0, scale, -scale));
    }
    store_word(r.bits, at, count, word);
}

DS_INLINE void average_word(ds_signs_run r, uvec own_bit, int dtype, int64_t at, int64_t count) {
    vec sums[64 / LANES] = {0};
    for (int64_t row = 0; row < r.rows; row++) {
        uint64_t word = load_word(r.bits + row * r.row_bytes, at, count);
        vec weight = splat(r.scales[row]);
        UNROLLED for (int k = 0; k < 64; k += LANES) { /* a clear bit flips the sign */
            uvec half = (uvec){0} + (uint32_t)(word >> (k & 32));
            uvec is_clear = (uvec)((half & own_bit << (k & 31)) == 0);
            sums[k / LANES] += (vec)((uvec)weight ^ is_clear << 31);
        }
    }
    for (int k = 0; k < 64; k += 16) fetch_ahead(r.values, dtype, at + k);
    for (int k = 0; k < count; k += LANES)
        store(r.values, dtype, at + k, ds_min(LANES, count - k), sums[k / LANES]);
}

static void compress_signs(const ds_signs_run *run, int64_t at, int64_t end) {
    ds_signs_run r = *run;
    vec scale = splat(*r.scales);
    FOR_DTYPE(r.dtype, D, for (; at + 64 <= end; at += 64) compress_word(r, scale, D, at, 64))
    if (at < end) compress_word(r, scale, r.dtype, at, end - at);
}

static void average_signs(const ds_signs_run *run, int64_t at, int64_t end) {
    ds_signs_run r = *run;
    FOR_DTYPE(r.dtype, D, for (; at + 64 <= end; at += 64) average_word(r, own_bits(), D, at, 64))
    if (at < end) average_word(r, own_bits(), r.dtype, at, end - at);
}

typedef struct {
    const ds_signs_run *run;
    void (*kernel)(const ds_signs_run *, int64_t at, int64_t end);
    double *sums;
} signs_job;

static int64_t span_size(const ds_signs_run *run) {
    return (run->length / ((int64_t)MAX_SPANS * SPAN_UNIT) + 1) * SPAN_UNIT;
}

static int64_t span_count(const ds_signs_run *run) { return (run->length - 1) / span_size(run) + 1; }

static void run_spans(const void *context, int64_t span, int64_t end_span) {
    const signs_job *job = context;
    for (int64_t size = span_size(job->run); span < end_span; span++) {
        int64_t at = span * size, end = ds_min(at + size, job->run->length);
        if (job->kernel) job->kernel(job->run, at, end);
        else job->sums[span] = corrected_squares(job->run, at, end);
    }
}

DS_ENTRY(compress_signs, ds_signs_run) {
    double sums[MAX_SPANS], total = 0;
    signs_job job = {args, NULL, sums};
    ds_parallel(run_spans, &job, span_count(args), threads);
    for (int64_t span = 0; span < span_count(args); span++) total += sums[span];
    *args->scales = isfinite(total) ? sqrt(total / args->count) : NAN;
    job.kernel = compress_signs;
    if (isfinite(total)) ds_parallel(run_spans, &job, span_count(args), threads);
    else memset(args->bits, 0, (args->length + 7) / 8);
}

DS_ENTRY(average_signs, ds_signs_run) {
    signs_job job = {args, average_signs, NULL};
    ds_parallel(run_spans, &job, span_count(args), threads);
}
