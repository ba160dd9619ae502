/* Cross-entropy over a slice of the vocabulary, so that all the logits never exist at once. */
#include <float.h>

#include "maths.h"

DS_STRUCT(ds_cross_entropy_args,
    void *logits;
    const int64_t *labels;
    float *log_sums, *chosen;
    const float *grads;
    int64_t dtype, rows, columns, first;
    double softcap;
);

/* Near 0 it is a series, since the other form would lose its leading digits there. */
DS_INLINE vec hyperbolic_tangent(vec x) {
    vec square = x * x, series = splat(62.0f / 2835);
    const float terms[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    for (int k = 0; k < 4; k++) series = fused(series, square, splat(terms[k]));
    return choose(square < 0.0625f, x * series, 1 - damped(splat(2), 2 * x));
}

DS_INLINE vec capped(vec logits, float cap) { return cap ? hyperbolic_tangent(logits / cap) * cap : logits; }

DS_INLINE vec logits_at(ds_cross_entropy_args a, int dtype, int64_t at, int64_t count) {
    vec logits = capped(load(a.logits, dtype, at, count), a.softcap);
    return count == LANES ? logits : choose(first_lanes(count), logits, splat(-INFINITY));
}

DS_INLINE void forward_row(ds_cross_entropy_args a, int dtype, int64_t row) {
    const int64_t start = row * a.columns, label = a.labels[row] - a.first;
    vec highest = splat(fmaxf(a.log_sums[row], -FLT_MAX)), sums = {0};
    EACH_VECTOR(a.columns, highest = at_least(logits_at(a, dtype, start + at, count), highest));
    const float top = lane_max(highest);
    EACH_VECTOR(a.columns, sums += exponential(logits_at(a, dtype, start + at, count) - top));
    a.log_sums[row] = top + logf(lane_sum(sums) + expf(a.log_sums[row] - top));
    if (label >= 0 && label < a.columns) a.chosen[row] = logits_at(a, dtype, start + label, 1)[0];
}

static void forward_rows(const void *args, int64_t row, int64_t end) {
    const ds_cross_entropy_args a = *(const ds_cross_entropy_args *)args;
    ds_cross_entropy_args uncapped = a; /* as a constant, 0 takes the cap's test out of the loops */
    uncapped.softcap = 0;
    for (; row < end; row++)
        FOR_DTYPE(a.dtype, D, if (a.softcap) forward_row(a, D, row); else forward_row(uncapped, D, row))
}

DS_ENTRY(cross_entropy_forward, ds_cross_entropy_args) {
    ds_each_row(forward_rows, args, args->rows, args->columns, threads);
}

DS_INLINE void backward_row(ds_cross_entropy_args a, int dtype, int64_t row) {
    const int64_t start = row * a.columns, label = a.labels[row] - a.first;
    const float log_sum = a.log_sums[row], grad = a.grads[row], cap = a.softcap;
    EACH_VECTOR(a.columns, {
        vec logits = logits_at(a, dtype, start + at, count), slope = exponential(logits - log_sum);
        if (label >= at && label < at + count) slope -= choose(lane_numbers() == (int32_t)(label - at), splat(1), splat(0));
        if (cap) slope *= 1 - (logits / cap) * (logits / cap);
        store(a.logits, dtype, start + at, count, slope * grad);
    });
}

static void backward_rows(const void *args, int64_t row, int64_t end) {
    const ds_cross_entropy_args a = *(const ds_cross_entropy_args *)args;
    for (; row < end; row++) FOR_DTYPE(a.dtype, D, backward_row(a, D, row))
}

DS_ENTRY(cross_entropy_backward, ds_cross_entropy_args) {
    ds_each_row(backward_rows, args, args->rows, args->columns, threads);
}
