/* Attention's backward pass. It works out the weights again, from the rows' log-sum-exps.
 *
 * Each task sums its own gradients for all its lane's keys. Where a lane has several tasks, their
 * sums are added in a fixed order, so a result never depends on which thread did what. */
#include "attention_training.h"

typedef struct {
    float *keys, *values, *key_words, *key_sums, *value_sums;       /* of the lane */
    float *query, *grad, *query_strips, *grad_strips, *query_sums;  /* of the tile */
    float *weights, *slopes, *paired_slopes;                        /* of the block */
} workspace;

/* A tile's rows as [strip of TILE elements][word of rows][element]. A word pairs rows that are
 * LANES apart, as the two vectors of a tile's weights are. */
DS_INLINE void stage_strips(const pass *p, const tile *t, int form, const char *source, float *to) {
    const int64_t depth = TILE / per_word(form);
    for (int64_t k = 0; k < depth; k++) {
        const char *row = k < t->rows ? source + row_offset(p, t, k) : NULL;
        const char *partner = form == PAIRS && k + LANES < t->rows ? source + row_offset(p, t, k + LANES) : NULL;
        for (int64_t at = 0; at < p->pitch; at += LANES) {
            vec x = floats_of(p, row, form, at);
            put(to, (at / TILE * depth + k) * TILE + at % TILE, form == PAIRS ? paired(x, floats_of(p, partner, form, at)) : x);
        }
    }
}

/* Stages the queries and their gradients, and gives each row's product of its result and its gradient. */
DS_INLINE void stage_tile(const pass *p, const tile *t, int form, workspace w, vec along[2]) {
    stage_columns(p, t, form, p->a.query, w.query), stage_strips(p, t, form, p->a.query, w.query_strips);
    stage_columns(p, t, form, p->a.grad, w.grad), stage_strips(p, t, form, p->a.grad, w.grad_strips);
    vec products[TILE] = {0};
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t at = 0, offset = row_offset(p, t, row); at < p->a.head_dim; at += LANES)
            products[row] = fused(floats_of(p, p->a.out + offset, form, at), floats_of(p, p->a.grad + offset, form, at),
                                  products[row]);
    for (int h = 0; h < 2; h++) along[h] = lane_sums(products + h * LANES);
}

/* Turns a block's scores into weights, and the weights' gradients into the scores'. With pairs, both
 * are left in words of rows, and the second also in words of keys. */
DS_INLINE void differentiate(const pass *p, const tile *t, workspace w, int form, int64_t count, int is_masked,
                             const vec log_sums[2], const vec along[2]) {
    const float scale = p->a.scale;
    for (int64_t k = 0; k < count; k += 2) {
        vec weights[2][2], slopes[2][2];
        UNROLLED for (int n = 0; n < 2; n++)
            UNROLLED for (int h = 0; h < 2; h++) {
                const int64_t at = (k + n) * TILE + h * LANES;
                vec score = get(w.weights, at) * scale - log_sums[h];
                weights[n][h] = exponential(is_masked ? masked(t, k + n, h, score) : score);
                slopes[n][h] = weights[n][h] * (get(w.slopes, at) - along[h]);
                if (form != PAIRS) put(w.weights, at, weights[n][h]), put(w.slopes, at, slopes[n][h]);
            }
        for (int n = 0; n < 2 && form == PAIRS; n++) {
            put(w.weights, (k + n) * TILE, paired(weights[n][0], weights[n][1]));
            put(w.slopes, (k + n) * TILE, paired(slopes[n][0], slopes[n][1]));
            put(w.paired_slopes, k / 2 * TILE + n * LANES, paired(slopes[0][n], slopes[1][n]));
        }
    }
}

static void differentiate_tile(const pass *p, tile *t, workspace w) {
    const int64_t pitch = p->pitch, shift = p->form == PAIRS, depth = TILE >> shift;
    const vec whole[2] = {splat(1), splat(1)}, scales[2] = {splat(p->a.scale), splat(p->a.scale)};
    vec log_sums[2] = {0}, along[2];
    FOR_FORM(p->form, F, stage_tile(p, t, F, w, along))
    for (int64_t row = 0; row < t->rows; row++) log_sums[row / LANES][row % LANES] = p->a.log_sums[t->heads[row]];
    memset(w.query_sums, 0, pitch * TILE * sizeof(float));
    for (int64_t first = start_of_keys(p, t); first < end_of_keys(p, t); first += KEYS) {
        int is_masked;
        const int64_t count = open_block(p, t, first, &is_masked), start = first * pitch;
        if (!count) continue;
        multiply(p, (matrix){w.keys + start, count, pitch, 1}, w.query, p->words, w.weights, TILE, NULL);
        multiply(p, (matrix){w.values + start, count, pitch, 1}, w.grad, p->words, w.slopes, TILE, NULL);
        FOR_WORDS(p->form, W, differentiate(p, t, w, W, count, is_masked, log_sums, along))
        const matrix keys = {w.key_words + (start >> shift), p->a.head_dim, 1, pitch};
        const matrix weights = {w.weights, count, TILE, 1}, slopes = {w.slopes, count, TILE, 1};
        multiply(p, keys, shift ? w.paired_slopes : w.slopes, count >> shift, w.query_sums, TILE, whole);
        for (int64_t at = 0; at < pitch; at += TILE) {
            multiply(p, weights, w.grad_strips + at * depth, depth, w.value_sums + start + at, pitch, whole);
            multiply(p, slopes, w.query_strips + at * depth, depth, w.key_sums + start + at, pitch, whole);
        }
    }
    store_columns(p, t, w.query_sums, scales, p->a.grad_query);
}

DS_INLINE int64_t lane_floats(const pass *p) { return p->padded_tokens * p->pitch; }

/* `sums` has the keys' and then the values', for each of the lane's tasks. */
DS_INLINE void store_key(const pass *p, int dtype, const float *sums, int64_t lane, int64_t token) {
    for (int part = 0; part < 2; part++) {
        char *to = (part ? p->a.grad_value : p->a.grad_key) + key_offset(p, lane, token);
        EACH_VECTOR(p->a.head_dim, {
            vec sum = {0};
            for (int64_t split = 0; split < p->splits; split++)
                sum += get(sums, (2 * split + part) * lane_floats(p) + token * p->pitch + at);
            store(to, dtype, at, count, part ? sum : sum * (float)p->a.scale);
        });
    }
}

static void merge_splits(const void *context, int64_t key, int64_t end) {
    const pass *p = context;
    for (; key < end; key++) {
        const int64_t lane = key / p->a.tokens;
        const float *sums = p->partials + lane * p->splits * 2 * lane_floats(p);
        FOR_DTYPE(p->a.dtype, D, store_key(p, D, sums, lane, key % p->a.tokens))
    }
}

static void differentiate_tasks(const void *context, int64_t thread, int64_t end) {
    const pass *p = context;
    const int64_t size = lane_floats(p), of_tile = p->pitch * TILE;
    float *next = p->workspaces + thread * p->workspace_size;
    workspace w;
    w.keys = carve(&next, size), w.values = carve(&next, size), w.key_words = carve(&next, size);
    w.query = carve(&next, of_tile), w.grad = carve(&next, of_tile), w.query_sums = carve(&next, of_tile);
    w.query_strips = carve(&next, of_tile), w.grad_strips = carve(&next, of_tile);
    w.weights = carve(&next, KEYS * TILE), w.slopes = carve(&next, KEYS * TILE), w.paired_slopes = next;
    for (int64_t task; thread < end && (task = atomic_fetch_add(p->claimed, 1)) < p->lanes * p->splits;) {
        const int64_t lane = task / p->splits;
        w.key_sums = p->partials + (p->splits > 1 ? task : thread) * 2 * size, w.value_sums = w.key_sums + size;
        memset(w.key_sums, 0, 2 * size * sizeof(float));
        FOR_FORM(p->form, F, stage_keys(p, F, p->a.key, lane, w.keys); stage_keys(p, F, p->a.value, lane, w.values);
                 stage_key_words(p, F, p->a.key, lane, w.key_words))
        for (int64_t row = task % p->splits * TILE; row < p->rows; row += p->splits * TILE) {
            tile t;
            open_tile(p, &t, lane, row);
            differentiate_tile(p, &t, w);
        }
        for (int64_t token = 0; token < p->a.tokens && p->splits == 1; token++)
            FOR_DTYPE(p->a.dtype, D, store_key(p, D, w.key_sums, lane, token))
    }
}

DS_ENTRY(attention_backward, ds_attention_pass_args) {
    _Atomic int64_t claimed = 0;
    pass p = plan_pass(args, threads);
    const int64_t tasks = p.lanes * p.splits, workers = ds_min(threads, tasks);
    const int64_t partial_floats = (p.splits > 1 ? tasks : workers) * 2 * lane_floats(&p);
    p.workspace_size = 3 * lane_floats(&p) + 5 * p.pitch * TILE + 3 * KEYS * TILE;
    p.partials = ds_scratch((partial_floats + workers * p.workspace_size) * sizeof(float));
    if (!p.partials) return;
    p.workspaces = p.partials + partial_floats, p.claimed = &claimed;
    ds_parallel(differentiate_tasks, &p, workers, threads);
    if (p.splits > 1) ds_each_row(merge_splits, &p, p.lanes * args->tokens, 2 * args->head_dim, threads);
}
