/* Grouped-query attention, in one pass over the cache, rescaling when the top score rises.
 *
 * The queries that share a key head are the rows of one product. A task takes some of those rows
 * and a range of keys, which it stages a block at a time. A few rows are dot products. More are a
 * tile whose vectors run along the rows, so that the softmax needs no sums across lanes. */
#include <float.h>
#include <stdatomic.h>

#include "operands.h"

DS_STRUCT(ds_attention_args,
    const char *query, *keys, *values;
    const int32_t *positions, *past;
    const float *slopes;
    char *out;
    int64_t dtype, may_pair, batch, tokens, heads, kv_heads, head_dim, capacity, span, dropped, window;
    double scale;
);

enum {
    KEYS = 64,             /* in a block */
    FEW = TILE / 4 + 2,    /* rows, up to which dot products beat a partly empty tile */
    PANEL = REGISTERS / 4, /* keys, or elements of a value, in a tile's product */
    STRIP = 4 * LANES,     /* elements of a value that one row sums at a time */
    MOST_SPLITS = 16,
};

typedef struct {
    ds_attention_args a;
    int64_t form, words, pitch; /* a key's words, and a staged row's floats */
    int64_t group, rows, tiles, splits, slot, window, workspace_size;
    float *workspaces, *partials;
    _Atomic int64_t *unclaimed;
} plan;

/* A row's query, sums and scores are at [row][...] if the rows are few, else at [...][row]. */
typedef struct {
    int64_t lane, first_row, rows; /* a lane is a sequence's key head */
    const int32_t *positions;      /* by slot */
    float *query, *mixed, *keys, *values, *scores;
    _Alignas(64) float top[TILE], total[TILE], slopes[TILE];
    _Alignas(64) int32_t slots[TILE], places[TILE];
} task;

DS_INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
DS_INLINE ivec get_integers(const int32_t *base, int64_t at) { return (ivec)load(base, DS_F32, at, LANES); }

DS_INLINE int64_t head_of(const plan *p, int64_t lane, int64_t row) {
    return lane % p->a.kv_heads * p->group + row % p->group;
}

/* Where a row starts in `query` and in `out`. */
DS_INLINE int64_t start_of(const plan *p, int64_t lane, int64_t row) {
    int64_t token = lane / p->a.kv_heads * p->a.tokens + row / p->group;
    return (token * p->a.heads + head_of(p, lane, row)) * p->a.head_dim;
}

DS_INLINE int64_t cache_offset(const plan *p, const task *t, int64_t slot) {
    return (t->lane * p->a.capacity + slot) * p->a.head_dim * ds_element_size(p->a.dtype);
}

static void begin_task(const plan *p, task *t) {
    const int is_tile = t->rows > FEW;
    memset(t->mixed, 0, (is_tile ? TILE : t->rows) * p->pitch * sizeof(float));
    for (int64_t r = 0; r < (is_tile ? TILE : t->rows); r++) {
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

/* Copies a block of keys as words, and of values as floats. Padding becomes zeros, since it may
 * hold anything. Returns whether there was any. */
DS_INLINE int stage(const plan *p, const task *t, int form, int64_t first, int64_t count) {
    const int64_t head_dim = p->a.head_dim, pitch = p->pitch, words = p->words;
    const int64_t row_size = head_dim * ds_element_size(dtype_of(form));
    const char *key = p->a.keys + cache_offset(p, t, first);
    const char *value = p->a.values + cache_offset(p, t, first);
    float *keys = t->keys, *values = t->values;
    int has_padding = 0;
    for (int64_t k = 0; k < count; k++, key += row_size, value += row_size) {
        if (t->positions[first + k] < 0) {
            memset(keys + k * pitch, 0, pitch * sizeof(float));
            memset(values + k * pitch, 0, pitch * sizeof(float));
            has_padding = 1;
            continue;
        }
        for (int64_t at = 0; at < words; at += LANES)
            put(keys, k * pitch + at, load_words_within(key, form, at, head_dim));
        for (int64_t at = 0; at < head_dim; at += LANES)
            put(values, k * pitch + at, load_words_within(value, dtype_of(form), at, head_dim));
    }
    return has_padding;
}

/* Scaled scores with their ALiBi, and minus infinity for keys that are not seen. */
DS_INLINE vec logits(const plan *p, vec scaled, ivec age, ivec key_places, ivec own_places, vec slopes) {
    vec alibi = __builtin_convertvector(key_places - own_places, vec) * slopes;
    ivec is_seen = (age >= 0) & (age < (int32_t)p->window) & (key_places >= 0);
    return choose(is_seen, scaled + alibi, splat(-INFINITY));
}

DS_INLINE vec dot_products(const plan *p, int form, const float *keys, const float *query) {
    const int64_t pitch = p->pitch;
    vec sums[LANES] = {0};
    for (int64_t at = 0; at < p->words; at += LANES)
#pragma GCC unroll 16
        for (int k = 0; k < LANES; k++)
            sums[k] = multiply_add(form, get(keys, k * pitch + at), get(query, at), sums[k]);
    return lane_sums(sums);
}

/* The next block's bytes, which are fetched bit by bit while this one is worked on. */
typedef struct {
    const char *keys, *values;
    int64_t done, size;
} upcoming;

DS_INLINE void fetch_lines(upcoming *next, int64_t lines) {
    for (; lines && next->done < next->size; lines--, next->done += 64) {
        __builtin_prefetch(next->keys + next->done, 0, 2);
        __builtin_prefetch(next->values + next->done, 0, 2);
    }
}

DS_INLINE void attend_few(const plan *p, task *t, int form, int64_t first, int64_t count, upcoming next) {
    const int64_t pitch = p->pitch, fetches = t->rows * (pitch / STRIP + 1) * (KEYS / 4);
    const int64_t lines = (next.size / 64 + fetches - 1) / fetches;
    float *scores = t->scores;
    for (int64_t r = 0; r < t->rows; r++) {
        vec highest = splat(t->top[r]), sum = {0};
        for (int64_t at = 0; at < count; at += LANES) {
            fetch_lines(&next, lines * (LANES / 4));
            vec x = dot_products(p, form, t->keys + at * pitch, t->query + r * pitch);
            ivec age = (int32_t)(t->slots[r] - first - at) - lane_numbers();
            ivec places = (ivec)load_words_within(t->positions + first, DS_F32, at, count);
            x = logits(p, x * (float)p->a.scale, age, places | ~first_lanes(count - at),
                       (ivec){0} + t->places[r], splat(t->slopes[r]));
            put(scores, at, x);
            highest = larger(x, highest);
        }
        float top = lane_max(highest), fade = exponential(splat(t->top[r] - top))[0];
        for (int64_t at = 0; at < count; at += LANES) {
            vec weight = exponential(get(scores, at) - top);
            put(scores, at, weight);
            sum += weight;
        }
        t->top[r] = top, t->total[r] = t->total[r] * fade + lane_sum(sum);
        for (int64_t at = 0; at < p->a.head_dim; at += STRIP) {
            float *mixed = t->mixed + r * pitch + at;
            const float *value = t->values + at;
            vec sums[4];
            for (int n = 0; n < 4; n++) sums[n] = get(mixed, n * LANES) * fade;
            for (int64_t k = 0; k < count; k++, value += pitch) {
                if (k % 4 == 0) fetch_lines(&next, lines);
                for (int n = 0; n < 4; n++) sums[n] = fused(get(value, n * LANES), splat(scores[k]), sums[n]);
            }
            for (int n = 0; n < 4; n++) put(mixed, n * LANES, sums[n]);
        }
    }
}

/* Adds to each of PANEL sums, for a whole tile, `depth` products of a word and a row of `tile`. */
DS_INLINE void multiply_panel(int form, vec sums[PANEL][2], const float *words, int64_t by_sum,
                              int64_t by_depth, const float *tile, int64_t depth) {
    for (int64_t k = 0; k < depth; k++, words += by_depth) {
        vec low = get(tile, k * TILE), high = get(tile, k * TILE + LANES);
#pragma GCC unroll 8
        for (int n = 0; n < PANEL; n++) {
            vec word = splat_word(words + n * by_sum);
            sums[n][0] = multiply_add(form, low, word, sums[n][0]);
            sums[n][1] = multiply_add(form, high, word, sums[n][1]);
        }
    }
}

/* Turns half of a tile's scores into weights, and returns how much the earlier sums fade. */
DS_INLINE vec weigh(const plan *p, task *t, int64_t r, int64_t first, int64_t count, int is_plain) {
    float *scores = t->scores + r;
    vec top = get(t->top, r), highest[2] = {top, top}, sum = {0};
    for (int64_t k = 0; k < count && !is_plain; k++)
        put(scores, k * TILE,
            logits(p, get(scores, k * TILE), get_integers(t->slots, r) - (int32_t)(first + k),
                   (ivec){0} + t->positions[first + k], get_integers(t->places, r), get(t->slopes, r)));
    for (int64_t k = 0; k < count; k += 2) {
        highest[0] = larger(get(scores, k * TILE), highest[0]);
        highest[1] = larger(get(scores, ds_min(k + 1, count - 1) * TILE), highest[1]);
    }
    vec higher = larger(highest[0], highest[1]), fade = exponential(top - higher);
    for (int64_t k = 0; k < count; k++) {
        vec weight = exponential(get(scores, k * TILE) - higher);
        put(scores, k * TILE, weight);
        sum += weight;
    }
    put(t->top, r, higher);
    put(t->total, r, fused(get(t->total, r), fade, sum));
    return fade;
}

DS_INLINE void attend_tile(const plan *p, task *t, int form, int64_t first, int64_t count,
                           int has_padding, upcoming next) {
    const int64_t pitch = p->pitch, lines = next.size / 64 / (2 * KEYS / PANEL) + 1;
    const float scale = p->a.scale;
    float *scores = t->scores, *mixed = t->mixed;
    for (int64_t k = 0; k < count; k += PANEL) {
        vec sums[PANEL][2] = {0};
        fetch_lines(&next, lines);
        multiply_panel(form, sums, t->keys + k * pitch, pitch, 1, t->query, p->words);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) put(scores, (k + n) * TILE + h * LANES, sums[n][h] * scale);
    }
    int is_plain = !has_padding && !p->a.slopes && first + count - 1 <= t->slots[0] &&
                   t->slots[TILE - 1] - first < p->window;
    vec fade[2];
    for (int h = 0; h < 2; h++) fade[h] = weigh(p, t, h * LANES, first, count, is_plain);
    for (int64_t at = 0; at < p->a.head_dim; at += PANEL) {
        vec sums[PANEL][2];
        fetch_lines(&next, lines);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) sums[n][h] = get(mixed, (at + n) * TILE + h * LANES) * fade[h];
        multiply_panel(DS_F32, sums, t->values + at, 1, pitch, scores, count);
        for (int n = 0; n < PANEL; n++)
            for (int h = 0; h < 2; h++) put(mixed, (at + n) * TILE + h * LANES, sums[n][h]);
    }
}

static __attribute__((noinline)) void attend_block(const plan *p, task *t, int64_t first, int64_t end) {
    const int64_t count = ds_min(KEYS, end - first), offset = cache_offset(p, t, first + count);
    const int64_t size = cache_offset(p, t, ds_min(first + 2 * KEYS, end)) - offset;
    const upcoming next = {p->a.keys + offset, p->a.values + offset, 0, size};
    int has_padding;
    FOR_FORM(p->form, F, has_padding = stage(p, t, F, first, count))
    if (t->rows > FEW) {
        FOR_WORDS(p->form, W, attend_tile(p, t, W, first, count, has_padding, next))
    } else {
        FOR_WORDS(p->form, W, attend_few(p, t, W, first, count, next))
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
        int64_t end = oldest + count * (split + 1) / p.splits;
        for (int64_t first = oldest + count * split / p.splits; first < end; first += KEYS)
            attend_block(&p, &t, first, end);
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
