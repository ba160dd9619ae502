/* Attention's forward pass for training. It keeps each row's log-sum-exp for the backward pass. */
#include <float.h>

#include "attention_training.h"

typedef struct {
    float *keys, *values, *query, *mixed, *scores, *weights;
} workspace;

/* Turns a block's scores into weights, and gives how much the earlier sums fade. */
DS_INLINE vec weigh(const pass *p, const tile *t, workspace w, int form, int half, int64_t count,
                    int is_masked, vec *top, vec *total) {
    const float scale = p->a.scale;
    float *scores = w.scores + half * LANES, *weights = w.weights + half * LANES;
    vec highest[2] = {*top, *top}, sum = {0};
    for (int64_t k = 0; k < count; k += 2)
        for (int n = 0; n < 2; n++) {
            vec score = get(scores, (k + n) * TILE) * scale;
            if (is_masked) score = masked(t, k + n, half, score);
            put(scores, (k + n) * TILE, score);
            highest[n] = at_least(score, highest[n]);
        }
    vec higher = at_least(highest[0], highest[1]), fade = exponential(*top - higher);
    for (int64_t k = 0; k < count; k += 2) {
        vec even = exponential(get(scores, k * TILE) - higher), odd = exponential(get(scores, (k + 1) * TILE) - higher);
        sum += even + odd;
        if (form == PAIRS) put(weights, k / 2 * TILE, paired(even, odd));
        else put(weights, k * TILE, even), put(weights, (k + 1) * TILE, odd);
    }
    *top = higher, *total = fused(*total, fade, sum);
    return fade;
}

static void attend_tile(const pass *p, tile *t, workspace w) {
    const int64_t pitch = p->pitch, shift = p->form == PAIRS;
    vec top[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, total[2] = {0}, factors[2];
    FOR_FORM(p->form, F, stage_columns(p, t, F, p->a.query, w.query))
    memset(w.mixed, 0, pitch * TILE * sizeof(float));
    for (int64_t first = start_of_keys(p, t); first < end_of_keys(p, t); first += KEYS) {
        int is_masked;
        const int64_t count = open_block(p, t, first, &is_masked);
        if (!count) continue;
        multiply(p, (matrix){w.keys + first * pitch, count, pitch, 1}, w.query, p->words, w.scores, TILE, NULL);
        for (int h = 0; h < 2; h++) {
            FOR_WORDS(p->form, W, factors[h] = weigh(p, t, w, W, h, count, is_masked, top + h, total + h))
        }
        const matrix values = {w.values + (first >> shift) * pitch, p->a.head_dim, 1, pitch};
        multiply(p, values, w.weights, count >> shift, w.mixed, TILE, factors);
    }
    /* A row that sees no key gives zeros. */
    for (int h = 0; h < 2; h++) factors[h] = choose(total[h] == 0, splat(0), 1 / total[h]);
    store_columns(p, t, w.mixed, factors, p->a.out);
    for (int64_t row = 0; row < t->rows; row++) {
        const float sum = total[row / LANES][row % LANES];
        p->a.log_sums[t->heads[row]] = sum == 0 ? 0 : top[row / LANES][row % LANES] + logf(sum);
    }
}

static void attend_tasks(const void *context, int64_t thread, int64_t end) {
    const pass *p = context;
    float *next = p->workspaces + thread * p->workspace_size;
    workspace w;
    w.keys = carve(&next, p->padded_tokens * p->pitch), w.values = carve(&next, p->padded_tokens * p->pitch);
    w.query = carve(&next, p->pitch * TILE), w.mixed = carve(&next, p->pitch * TILE);
    w.scores = carve(&next, KEYS * TILE), w.weights = next;
    for (int64_t task; thread < end && (task = atomic_fetch_add(p->claimed, 1)) < p->lanes * p->splits;) {
        const int64_t lane = task / p->splits;
        FOR_FORM(p->form, F, stage_keys(p, F, p->a.key, lane, w.keys); stage_key_words(p, F, p->a.value, lane, w.values))
        for (int64_t row = task % p->splits * TILE; row < p->rows; row += p->splits * TILE) {
            tile t;
            open_tile(p, &t, lane, row);
            attend_tile(p, &t, w);
        }
    }
}

DS_ENTRY(attention_forward, ds_attention_pass_args) {
    _Atomic int64_t claimed = 0;
    pass p = plan_pass(args, threads);
    const int64_t workers = ds_min(threads, p.lanes * p.splits);
    p.workspace_size = 2 * ((p.padded_tokens + TILE) * p.pitch + KEYS * TILE);
    p.workspaces = ds_scratch(workers * p.workspace_size * sizeof(float)), p.claimed = &claimed;
    if (p.workspaces) ds_parallel(attend_tasks, &p, workers, threads);
}
