/* A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once. */
#include "gated.h"
#include "linear.h"
#include "quantized.h"

DS_STRUCT(ds_routing_args,
    const void *logits;
    int32_t *chosen;
    float *shares;
    int64_t dtype, rows, experts, top_k, renormalize;
);
/* `bits` is 0 for plain weights, which have no scales. */
DS_STRUCT(ds_experts_args,
    const char *x, *gate_up, *down;
    const uint16_t *gate_up_scales, *down_scales;
    const int32_t *chosen;
    const float *shares;
    char *out;
    int64_t dtype, bits, may_pair, may_dot, is_gelu, rows, top_k, experts, hidden_size, inner_size;
);

static void route_row(const ds_routing_args *a, int64_t row) {
    float logits[a->experts + LANES], *shares = a->shares + row * a->top_k;
    int32_t *chosen = a->chosen + row * a->top_k;
    float ranks[a->experts + LANES]; /* NaN once an expert is taken, which no comparison then picks */
    EACH_VECTOR(a->experts, {
        const vec x = load(a->logits, a->dtype, row * a->experts + at, count);
        put(logits, at, x), put(ranks, at, choose(first_lanes(count), at_most(x, splat(INFINITY)), splat(NAN)));
    });
    for (int64_t place = 0; place < a->top_k; place++) {
        vec highest = splat(-INFINITY);
        int64_t at = 0;
        for (; at < a->experts; at += LANES) highest = at_least(get(ranks, at), highest);
        highest = splat(lane_max(highest));
        for (at = 0; !lane_bits(get(ranks, at) == highest);) at += LANES;
        ranks[chosen[place] = at + __builtin_ctz(lane_bits(get(ranks, at) == highest))] = NAN;
    }
    float top = logits[chosen[0]], total = 0;
    vec sum = {0};
    EACH_VECTOR(a->experts, {
        put(logits, at, exponential(get(logits, at) - top));
        sum += choose(first_lanes(count), get(logits, at), splat(0));
    });
    for (int64_t place = 0; place < a->top_k; place++) total += logits[chosen[place]];
    if (!a->renormalize) total = lane_sum(sum);
    for (int64_t place = 0; place < a->top_k; place++) shares[place] = logits[chosen[place]] / total;
}

static void route_rows(const void *args, int64_t row, int64_t end) {
    for (; row < end; row++) route_row(args, row);
}

DS_ENTRY(top_k_routing, ds_routing_args) {
    ds_each_row(route_rows, args, args->rows, 4 * args->experts * args->top_k, threads);
}

enum { ROWS = 1024 }; /* that are sorted at a time, which bounds the scratch */

/* At most ROWS rows. `pairs` index `chosen` and `shares`: one expert's, and at most TOKENS. */
typedef struct {
    ds_experts_args a;
    const int64_t *pairs;
    int64_t *sorted;
    char *gathered, *gate_up, *activated;
    float *results, *totals, *product_scratch;
} mixture;

static void gather(const void *context, int64_t index, int64_t end) {
    const mixture *m = context;
    const int64_t size = m->a.hidden_size * ds_element_size(m->a.dtype);
    for (; index < end; index++)
        memcpy(m->gathered + index * size, m->a.x + m->pairs[index] / m->a.top_k * size, size);
}

/* On one thread, since a row may name the same expert twice. */
static void scatter(const mixture *m, int64_t pair_count) {
    const int64_t hidden_size = m->a.hidden_size;
    for (int64_t index = 0; index < pair_count; index++) {
        float *total = m->totals + m->pairs[index] / m->a.top_k * hidden_size;
        float share = m->a.shares[m->pairs[index]];
        for (int64_t at = 0; at < hidden_size; at++) total[at] += share * m->results[index * hidden_size + at];
    }
}

static void store_totals(const void *context, int64_t row, int64_t end) {
    const mixture *m = context;
    const int64_t start = row * m->a.hidden_size;
    EACH_VECTOR((end - row) * m->a.hidden_size,
                store(m->a.out, m->a.dtype, start + at, count, load(m->totals, DS_F32, start + at, count)));
}

/* `call` has the first expert's weight. */
static void project(const mixture *m, ds_linear_args call, const uint16_t *scales, int64_t expert,
                    int64_t threads) {
    if (!m->a.bits) {
        call.weight += expert * call.outputs * call.inputs * ds_element_size(call.dtype);
        DS_IN_VARIANT(product)(&call, m->product_scratch, threads);
        return;
    }
    const int64_t skipped = expert * scales_in(call.outputs, call.inputs);
    const uint8_t *codes = (const uint8_t *)call.weight + skipped * GROUP * m->a.bits / 8;
    ds_quantized_args quantized = {call.x, codes, scales + skipped, call.out, call.dtype, call.out_dtype,
                                   m->a.bits, m->a.may_dot, call.rows, call.outputs, call.inputs};
    DS_IN_VARIANT(quantized_product)(&quantized, m->product_scratch, threads);
}

static void run_expert(const mixture *m, int64_t expert, int64_t rows, int64_t threads) {
    const ds_experts_args *a = &m->a;
    const int64_t inner_bytes = a->inner_size * ds_element_size(a->dtype);
    ds_each_row(gather, m, rows, a->hidden_size, threads);
    ds_linear_args widen = {m->gathered, a->gate_up, m->gate_up, a->dtype, a->dtype,
                            a->may_pair, rows, 2 * a->inner_size, a->hidden_size};
    project(m, widen, a->gate_up_scales, expert, threads);
    ds_gated_args gate = {m->gate_up, m->gate_up + inner_bytes, NULL, NULL, m->activated,
                          a->dtype, a->is_gelu, rows, a->inner_size, 2 * a->inner_size};
    DS_IN_VARIANT(gated_activation)(&gate, threads);
    ds_linear_args narrow = {m->activated, a->down, (char *)m->results, a->dtype, DS_F32,
                             a->may_pair, rows, a->hidden_size, a->inner_size};
    project(m, narrow, a->down_scales, expert, threads);
    scatter(m, rows);
}

static void mix(mixture m, int64_t threads) {
    const ds_experts_args *a = &m.a;
    const int64_t pair_count = a->rows * a->top_k;
    int64_t ends[a->experts + 1]; /* of each expert's pairs, once they are placed */
    memset(ends, 0, sizeof ends);
    memset(m.totals, 0, a->rows * a->hidden_size * sizeof(float));
    for (int64_t pair = 0; pair < pair_count; pair++)
        if ((uint32_t)a->chosen[pair] < a->experts) ends[a->chosen[pair] + 1]++;
        else fill_with_nan(m.totals + pair / a->top_k * a->hidden_size, DS_F32, a->hidden_size);
    for (int64_t expert = 1; expert < a->experts; expert++) ends[expert] += ends[expert - 1];
    for (int64_t pair = 0; pair < pair_count; pair++)
        if ((uint32_t)a->chosen[pair] < a->experts) m.sorted[ends[a->chosen[pair]]++] = pair;
    for (int64_t expert = 0, done = 0; expert < a->experts; expert++)
        for (int64_t rows; (rows = ds_min(TOKENS, ends[expert] - done)); done += rows) {
            m.pairs = m.sorted + done;
            run_expert(&m, expert, rows, threads);
        }
    ds_each_row(store_totals, &m, a->rows, a->hidden_size, threads);
}

DS_ENTRY(gated_experts, ds_experts_args) {
    const int64_t rows = ds_min(ROWS, args->rows), most = ds_min(TOKENS, rows * args->top_k);
    const int64_t size = ds_element_size(args->dtype), hidden_size = args->hidden_size;
    const int64_t widest = ds_max(hidden_size, args->inner_size);
    const int64_t bytes[] = {
        rows * args->top_k * sizeof(int64_t), most * hidden_size * size,
        most * 2 * args->inner_size * size,   most * args->inner_size * size,
        most * hidden_size * sizeof(float),   rows * hidden_size * sizeof(float),
        args->bits ? quantized_scratch_bytes(most, widest) : product_scratch_bytes(most, widest),
    };
    int64_t at[8] = {0};
    for (int k = 0; k < 7; k++) at[k + 1] = at[k] + ds_round_up(bytes[k], 64);
    char *scratch = ds_scratch(at[7]);
    if (!scratch) return;
    mixture m = {*args, NULL, (int64_t *)scratch, scratch + at[1], scratch + at[2], scratch + at[3],
                 (float *)(scratch + at[4]), (float *)(scratch + at[5]), (float *)(scratch + at[6])};
    for (int64_t row = 0; row < args->rows; row += ROWS) {
        m.a.rows = ds_min(ROWS, args->rows - row);
        m.a.x = args->x + row * hidden_size * size, m.a.out = args->out + row * hidden_size * size;
        m.a.chosen = args->chosen + row * args->top_k, m.a.shares = args->shares + row * args->top_k;
        mix(m, threads);
    }
}
