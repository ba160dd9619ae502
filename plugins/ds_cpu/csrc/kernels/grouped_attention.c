/* Grouped-query attention, in one pass over the cache, rescaling when the top score rises.
 *
 * The queries that share a key head are the rows of one product. A task takes some of those rows
 * and a range of keys, a block at a time. A few rows are dot products. More are a
 * tile whose vectors run along the rows, so that the softmax needs no sums across lanes. */
#include <float.h>
#include <stdatomic.h>

#include "attention_few.h"
#include "attention_tile.h"

static void begin_task(const plan *p, task *t) {
    const int is_tile = t->rows > FEW;
    const int64_t padded = is_tile ? TILE : ds_round_up(t->rows, TOGETHER);
    memset(t->mixed, 0, padded * p->pitch * sizeof(float));
    for (int64_t r = 0; r < padded; r++) {
        int64_t row = t->first_row + ds_min(r, t->rows - 1);
        t->top[r] = -FLT_MAX, t->total[r] = 0;
        t->slots[r] = p->slot + row / p->group, t->places[r] = t->positions[t->slots[r]];
        t->slopes[r] = p->a.slopes ? p->a.slopes[head_of(p, t->lane, row)] : 0;
        const char *query = p->a.query + start_of(p, t->lane, row) * ds_element_size(p->a.dtype);
        float *staged = is_tile ? t->keys : t->query; /* a tile's queries are then transposed */
        for (int64_t at = 0; at < p->words; at += LANES)
            put(staged, r * p->pitch + at, load_words_within(query, p->form, at, p->a.head_dim));
    }
    for (int64_t r = 0; is_tile && r < TILE; r += LANES)
        for (int64_t at = 0; at < p->words; at += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++) square[k] = get(t->keys, (r + k) * p->pitch + at);
            transpose(square);
            for (int k = 0; k < LANES; k++) put(t->query, (at + k) * TILE + r, square[k]);
        }
}

static void store_row(const plan *p, int64_t lane, int64_t row, const float *mixed, float total) {
    const int64_t start = start_of(p, lane, row);
    const float share = total ? 1 / total : 0;
    EACH_VECTOR(p->a.head_dim, store(p->a.out, p->a.dtype, start + at, count, get(mixed, at) * share));
}

/* A row's sums over one range of keys, then its top score and its total. */
DS_INLINE float *partial_of(const plan *p, int64_t lane, int64_t row, int64_t split) {
    return p->partials + ((lane * p->rows + row) * p->splits + split) * (p->pitch + LANES);
}

static void end_task(const plan *p, task *t, int64_t split) {
    const float *mixed = t->rows > FEW ? t->keys : t->mixed;
    for (int64_t r = 0; t->rows > FEW && r < TILE; r += LANES)
        for (int64_t at = 0; at < p->a.head_dim; at += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++) square[k] = get(t->mixed, (at + k) * TILE + r);
            transpose(square);
            for (int k = 0; k < LANES; k++) put(t->keys, (r + k) * p->pitch + at, square[k]);
        }
    for (int64_t r = 0; r < t->rows; r++, mixed += p->pitch) {
        if (p->splits == 1) {
            store_row(p, t->lane, t->first_row + r, mixed, t->total[r]);
            continue;
        }
        float *partial = partial_of(p, t->lane, t->first_row + r, split);
        memcpy(partial, mixed, p->pitch * sizeof(float));
        partial[p->pitch] = t->top[r], partial[p->pitch + 1] = t->total[r];
    }
}

/* Later tiles see more keys, so threads claim tasks as they go, the longest first. */
static void run_tasks(const void *context, int64_t thread, int64_t end_thread) {
    const plan p = *(const plan *)context;
    if (thread == end_thread) return;
    task t = {.keys = p.workspaces + thread * p.workspace_size};
    t.values = t.keys + KEYS * p.pitch, t.query = t.values + KEYS * p.pitch;
    t.mixed = t.query + TILE * p.pitch, t.scores = t.mixed + TILE * p.pitch;
    /* Products read whole panels and strips. What lies beyond is dropped, but might be slow. */
    if (p.a.head_dim % STRIP) memset(t.values, 0, KEYS * p.pitch * sizeof(float));
    for (int64_t index; (index = atomic_fetch_sub(p.unclaimed, 1) - 1) >= 0;) {
        int64_t split = index % p.splits;
        t.lane = index / p.splits / p.tiles, t.first_row = index / p.splits % p.tiles * TILE;
        t.rows = ds_min(TILE, p.rows - t.first_row);
        t.positions = p.a.positions + t.lane / p.a.kv_heads * p.a.span + p.a.dropped;
        begin_task(&p, &t);
        int64_t oldest = ds_max(0, t.slots[0] - p.window + 1), count = t.slots[t.rows - 1] + 1 - oldest;
        int64_t each = ds_round_up((count + p.splits - 1) / p.splits, LANES);
        int64_t end = oldest + ds_min(count, each * (split + 1));
        for (int64_t first = oldest + each * split; first < end; first += KEYS)
            if (t.rows > FEW) attend_block(&p, &t, first, end);
            else attend_few(&p, &t, first, ds_min(KEYS, end - first));
        end_task(&p, &t, split);
    }
}

static void merge_splits(const void *context, int64_t index, int64_t end) {
    const plan *p = context;
    for (; index < end; index++) {
        int64_t lane = index / p->rows, row = index % p->rows;
        float top = -FLT_MAX, total = 0, *mixed = partial_of(p, lane, row, 0);
        for (int64_t split = 0; split < p->splits; split++)
            top = fmaxf(top, partial_of(p, lane, row, split)[p->pitch]);
        for (int64_t split = 0; split < p->splits; split++) {
            const float *partial = partial_of(p, lane, row, split);
            vec fade = exponential(splat(partial[p->pitch] - top));
            total += partial[p->pitch + 1] * fade[0];
            for (int64_t at = 0; at < p->a.head_dim; at += LANES)
                put(mixed, at, fused(get(partial, at), fade, split ? get(mixed, at) : splat(0)));
        }
        store_row(p, lane, row, mixed, total);
    }
}

DS_ENTRY(grouped_attention, ds_attention_args) {
    const int64_t lanes = args->batch * args->kv_heads;
    plan p = {*args, .slot = *args->past - args->dropped, .group = args->heads / args->kv_heads};
    p.rows = args->tokens * p.group, p.tiles = (p.rows + TILE - 1) / TILE;
    if (p.slot < 0 || p.slot + args->tokens > args->capacity) {
        fill_with_nan(args->out, args->dtype, lanes * p.rows * args->head_dim);
        return;
    }
    p.form = form_of(args->dtype, args->may_pair), p.words = words_in(args->head_dim, p.form);
    p.pitch = ds_round_up(args->head_dim, STRIP), p.window = args->window ? args->window : INT32_MAX;
    /* Few tasks split their keys. The thread count has no say, so results do not depend on it. */
    int64_t seen = ds_min(p.slot + args->tokens, p.window);
    p.splits = ds_min(ds_min(seen / (2 * KEYS), MOST_SPLITS), 64 / (lanes * p.tiles));
    p.splits = ds_max(p.splits, 1);
    p.workspace_size = 2 * (KEYS + TILE) * p.pitch + KEYS * TILE;
    int64_t partials_size = p.splits > 1 ? lanes * p.rows * p.splits * (p.pitch + LANES) : 0;
    if (lanes * p.rows * seen * args->head_dim < 16384) threads = 1;
    if (!(p.workspaces = ds_scratch((threads * p.workspace_size + partials_size) * sizeof(float)))) return;
    _Atomic int64_t unclaimed = lanes * p.tiles * p.splits;
    p.partials = p.workspaces + threads * p.workspace_size, p.unclaimed = &unclaimed;
    ds_parallel(run_tasks, &p, threads, threads);
    if (p.splits > 1) ds_each_row(merge_splits, &p, lanes * p.rows, p.splits * args->head_dim, threads);
}
