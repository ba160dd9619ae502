/* Attention over a paged cache, in one pass, rescaling when the top score rises.
 *
 * A task takes rows of one sequence that share a key head. Each span of keys is summed by itself,
 * and the spans are then folded together in order. When tasks are few, each takes a single span,
 * and the results are the same. */
#include <float.h>
#include <stdatomic.h>

#include "attention_block.h"

enum { SPAN = 8 * KEYS };

/* How a sequence is divided. One that does not fit its blocks has no tasks. */
typedef struct {
    int64_t rows, past, tiles, first_span, splits, tasks;
} division;

typedef struct {
    shape s;
    int64_t may_split, workspace_size, tasks, threads;
    float *workspaces, *partials; /* those of a split sequence are [task][row][...] */
    _Atomic int64_t *claimed;
} plan;

static division divide(const plan *p, int64_t sequence) {
    const ds_attention_args *a = &p->s.a;
    const int64_t start = a->starts[sequence], count = a->starts[sequence + 1] - start, length = a->lengths[sequence];
    if (start < 0 || count <= 0 || start + count > a->tokens || length < count ||
        length > a->table_width * a->block_size)
        return (division){0};
    division d = {count * p->s.group, length - count, .splits = 1};
    d.tiles = (d.rows + MOST_ROWS - 1) / MOST_ROWS, d.first_span = ds_max(0, d.past - a->window + 1) / SPAN;
    if (p->may_split && d.tiles == 1) d.splits = (length - 1) / SPAN + 1 - d.first_span;
    d.tasks = a->kv_heads * d.tiles * d.splits;
    return d;
}

/* Where a row starts in `query` and in `out`. */
DS_INLINE int64_t start_of(const shape *s, int64_t sequence, int64_t kv_head, int64_t row) {
    const int64_t token = s->a.starts[sequence] + row / s->group;
    return (token * s->a.heads + kv_head * s->group + row % s->group) * s->a.head_dim;
}

static void clear(const shape *s, float *sums, int64_t rows) {
    memset(sums, 0, rows * sums_size(s) * sizeof(float));
    for (int64_t r = 0; r < rows; r++) put(sums, r * sums_size(s) + s->pitch + LANES, splat(-FLT_MAX));
}

static void fold(const shape *s, float *into, const float *span, int64_t rows) {
    for (; rows--; into += sums_size(s), span += sums_size(s)) {
        const vec own = get(into, s->pitch + LANES), other = get(span, s->pitch + LANES), top = at_least(own, other);
        const vec own_fade = exponential(own - top), other_fade = exponential(other - top);
        for (int64_t at = 0; at <= s->pitch; at += LANES)
            put(into, at, fused(get(into, at), own_fade, get(span, at) * other_fade));
        put(into, s->pitch + LANES, top);
    }
}

static void store_rows(const shape *s, const task *t, const float *sums) {
    for (int64_t r = 0; r < t->rows; r++, sums += sums_size(s)) {
        const int64_t start = start_of(s, t->sequence, t->kv_head, t->first_row + r);
        const float total = lane_sum(get(sums, s->pitch)), share = total ? 1 / total : 0;
        FOR_DTYPE(s->a.dtype, D, EACH_VECTOR(s->a.head_dim, store(s->a.out, D, start + at, count, get(sums, at) * share)))
    }
}

/* Later tiles see more keys, so they go first. `next` is the task that this thread takes next. */
static void run_task(const plan *p, task *t, division d, int64_t index, int64_t next, float *folded) {
    const shape *s = &p->s;
    t->kv_head = index / d.splits % s->a.kv_heads;
    t->first_row = (d.tiles - 1 - index / d.splits / s->a.kv_heads) * MOST_ROWS;
    t->rows = ds_min(MOST_ROWS, d.rows - t->first_row);
    for (int64_t r = 0; r < t->rows; r++) {
        const char *query = s->a.query + start_of(s, t->sequence, t->kv_head, t->first_row + r) * ds_element_size(s->a.dtype);
        t->slots[r] = d.past + (t->first_row + r) / s->group;
        for (int64_t at = 0; at < s->words; at += LANES)
            put(t->query, r * s->pitch + at, load_words_within(query, s->form, at, s->a.head_dim));
    }
    int64_t oldest = ds_max(0, t->slots[0] - s->a.window + 1), end = t->slots[t->rows - 1] + 1;
    if (d.splits > 1) {
        const int64_t start = (d.first_span + index % d.splits) * SPAN;
        oldest = ds_max(oldest, start), end = ds_min(end, start + SPAN);
    }
    block blocks[2];
    int64_t first = oldest - oldest % KEYS;
    clear(s, folded, t->rows), clear(s, t->sums, t->rows), locate(s, t->sequence, t->kv_head, first, oldest, end, blocks);
    for (int turn = 0; first < end; first += KEYS, turn ^= 1) {
        if (first + KEYS < end || next >= d.tasks || d.splits > 1)
            locate(s, t->sequence, t->kv_head, first + KEYS, oldest, end, &blocks[turn ^ 1]);
        else locate(s, t->sequence, next % s->a.kv_heads, oldest - oldest % KEYS, oldest, end, &blocks[turn ^ 1]);
        attend(s, t, &blocks[turn], &blocks[turn ^ 1], first);
        if (d.splits == 1 && ((first + KEYS) % SPAN == 0 || first + KEYS >= end))
            fold(s, folded, t->sums, t->rows), clear(s, t->sums, t->rows);
    }
    if (d.splits == 1) store_rows(s, t, folded);
}

static void run_tasks(const void *context, int64_t thread, int64_t end_thread) {
    const plan *p = context;
    const shape *s = &p->s;
    if (thread == end_thread) return;
    task t = {.sequence = -1, .keys = p->workspaces + thread * p->workspace_size};
    t.values = t.keys + KEYS * s->pitch, t.query = t.values + KEYS * s->pitch;
    float *own_sums = t.query + MOST_ROWS * s->pitch, *folded = own_sums + MOST_ROWS * sums_size(s);
    if (s->a.head_dim % STRIP) memset(t.values, 0, KEYS * s->pitch * sizeof(float));
    division d = {0};
    float *partials = p->partials;
    /* A short task is claimed one ahead, so that its first keys can be fetched in time. */
    for (int64_t index = atomic_fetch_add(p->claimed, 1), next, first = 0; index < p->tasks; index = next) {
        while (index >= first + d.tasks) {
            if (d.splits > 1) partials += d.tasks * d.rows * sums_size(s);
            first += d.tasks, d = divide(p, ++t.sequence);
        }
        t.sums = d.splits > 1 ? partials + (index - first) * d.rows * sums_size(s) : own_sums;
        const int looks_ahead = d.rows <= HEIGHT && index + 2 * p->threads < p->tasks;
        next = looks_ahead ? atomic_fetch_add(p->claimed, 1) : p->tasks;
        run_task(p, &t, d, index - first, next - first, folded);
        if (!looks_ahead) next = atomic_fetch_add(p->claimed, 1);
    }
}

static void fold_splits(const plan *p) {
    const shape *s = &p->s;
    const float *partial = p->partials;
    for (task t = {0}; t.sequence < s->a.sequences; t.sequence++) {
        const division d = divide(p, t.sequence);
        for (t.kv_head = 0, t.rows = d.rows; d.splits > 1 && t.kv_head < s->a.kv_heads; t.kv_head++) {
            clear(s, p->workspaces, d.rows);
            for (int64_t k = 0; k < d.splits; k++, partial += d.rows * sums_size(s))
                fold(s, p->workspaces, partial, d.rows);
            store_rows(s, &t, p->workspaces);
        }
    }
}

DS_ENTRY(paged_attention, ds_attention_args) {
    _Atomic int64_t claimed = 0;
    plan p = {.s = {.a = *args, .form = form_of(args->dtype, args->may_pair)}, .claimed = &claimed};
    shape *s = &p.s;
    s->a.window = args->window ? args->window : INT32_MAX, s->group = args->heads / args->kv_heads;
    s->words = words_in(args->head_dim, s->form), s->pitch = ds_round_up(args->head_dim, STRIP);
    p.may_split = threads > 1 && args->tokens <= 8 && args->tokens * args->kv_heads < 4 * threads;
    int64_t partial_rows = 0, rows = 0, scores = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        const division d = divide(&p, sequence);
        p.tasks += d.tasks, rows += d.rows, scores += d.rows * ds_min(d.past + d.rows, s->a.window);
        if (d.splits > 1) partial_rows += d.tasks * d.rows;
    }
    if (rows != args->tokens * s->group) fill_with_nan(args->out, args->dtype, args->tokens * args->heads * args->head_dim);
    if (scores * args->kv_heads * args->head_dim < 16384) threads = 1;
    p.workspace_size = (2 * KEYS + MOST_ROWS) * s->pitch + 2 * MOST_ROWS * sums_size(s);
    p.workspaces = ds_scratch((threads * p.workspace_size + partial_rows * sums_size(s)) * sizeof(float));
    if (!p.workspaces) return;
    p.threads = threads, p.partials = p.workspaces + threads * p.workspace_size;
    ds_parallel(run_tasks, &p, threads, threads);
    if (partial_rows) fold_splits(&p);
}
