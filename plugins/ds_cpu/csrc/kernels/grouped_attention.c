/* Grouped-query attention, in one pass over the cache, rescaling when the top score rises.
 *
 * The queries that share a key head are the rows of one product. A task takes some of those rows
 * and a range of keys, a block at a time. A few rows are dot products. More are a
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
    TOGETHER = 4,          /* of a few rows, that share each load of a key or a value */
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

/* A block's keys and values in the cache's own dtype, with rows of whole strips. */
typedef struct {
    const char *keys, *values;
    int64_t stride, first, count;
} block;

/* Usually that is the cache itself. Padding may hold anything, so a copy has zeros there. */
static block block_at(const plan *p, const task *t, int64_t first, int64_t count) {
    const int64_t size = ds_element_size(p->a.dtype), offset = cache_offset(p, t, first);
    const block own = {p->a.keys + offset, p->a.values + offset, p->a.head_dim * size, first, count};
    int32_t signs = 0;
    for (int64_t k = 0; k < count; k++) signs |= t->positions[first + k];
    if (signs >= 0 && count % LANES == 0 && p->a.head_dim % STRIP == 0) return own;
    char *keys = (char *)t->keys, *values = (char *)t->values;
    const block copy = {keys, values, p->pitch * size, first, count};
    memset(keys, 0, ds_round_up(count, LANES) * copy.stride);
    memset(values, 0, count * copy.stride);
    for (int64_t k = 0; k < count; k++)
        if (t->positions[first + k] >= 0) {
            memcpy(keys + k * copy.stride, own.keys + k * own.stride, own.stride);
            memcpy(values + k * copy.stride, own.values + k * own.stride, own.stride);
        }
    return copy;
}

/* The dot products of `height` rows with the block's keys. Meanwhile its values are fetched. */
DS_INLINE void score_rows(const plan *p, const task *t, int form, int height, int64_t row, block b) {
    const int64_t pitch = p->pitch, words = p->words, word_size = ds_element_size(dtype_of(form)) * per_word(form);
    const float *query = t->query + row * pitch;
    float *scores = t->scores;
    const int width = LANES / height;
    for (int64_t first = 0; first < ds_round_up(b.count, LANES); first += width) {
        vec sums[LANES] = {0};
        for (int64_t at = 0; at < words; at += LANES) {
            int64_t offset = first * b.stride + at * word_size;
            UNROLLED for (int k = 0; k < width; k++, offset += b.stride) {
                __builtin_prefetch(b.values + offset, 0, 2);
                vec key = load_words(b.keys + offset, form, 0);
                UNROLLED for (int r = 0; r < height; r++)
                    sums[r * width + k] = multiply_add(form, key, get(query, r * pitch + at), sums[r * width + k]);
            }
        }
        const vec found = lane_sums(sums);
        for (int r = 0; r < height; r++)
            memcpy(scores + r * KEYS + first, (const float *)&found + r * width, width * sizeof(float));
    }
}

/* Turns a row's scores into weights, and returns how much its earlier sums fade. */
static float weigh_row(const plan *p, task *t, int64_t r, float *scores, int64_t first, int64_t count) {
    vec highest = splat(t->top[r]), sum = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        ivec age = (int32_t)(t->slots[r] - first - at) - lane_numbers();
        ivec places = (ivec)load_words_within(t->positions + first, DS_F32, at, count);
        vec x = logits(p, get(scores, at) * (float)p->a.scale, age, places | ~first_lanes(count - at),
                       (ivec){0} + t->places[r], splat(t->slopes[r]));
        put(scores, at, x);
        highest = at_least(x, highest);
    }
    for (int width = LANES; width > 1; width /= 2) highest = at_least(zip(highest, highest, 0), zip(highest, highest, 1));
    for (int64_t at = 0; at < count; at += LANES) {
        vec weight = exponential(get(scores, at) - highest);
        put(scores, at, weight);
        sum += weight;
    }
    const float fade = exponential(t->top[r] - highest)[0];
    t->top[r] = highest[0], t->total[r] = t->total[r] * fade + lane_sum(sum);
    return fade;
}

/* Adds the weighted values to `height` rows. Meanwhile the next block's keys are fetched. */
DS_INLINE void mix_rows(const plan *p, const task *t, int dtype, int height, int64_t row, block b,
                        const float *fades) {
    const int64_t pitch = p->pitch, size = ds_element_size(dtype);
    const int width = height > 1 && REGISTERS == 16 ? 2 : 4;
    const float *weights = t->scores;
    for (int64_t at = 0; at < p->a.head_dim; at += width * LANES) {
        float *mixed = t->mixed + row * pitch + at;
        const char *value = b.values + at * size, *next = b.keys + KEYS * b.stride + at * size;
        vec sums[TOGETHER][4];
        for (int r = 0; r < height; r++)
            for (int n = 0; n < width; n++) sums[r][n] = get(mixed, r * pitch + n * LANES) * fades[r];
        for (int64_t k = 0; k < b.count; k++, value += b.stride, next += b.stride) {
            for (int line = 0; line < width * LANES * size; line += 64) __builtin_prefetch(next + line, 0, 2);
            UNROLLED for (int n = 0; n < width; n++) {
                vec x = load(value, dtype, n * LANES, LANES);
                UNROLLED for (int r = 0; r < height; r++) sums[r][n] = fused(x, splat(weights[r * KEYS + k]), sums[r][n]);
            }
        }
        for (int r = 0; r < height; r++)
            for (int n = 0; n < width; n++) put(mixed, r * pitch + n * LANES, sums[r][n]);
    }
}

DS_INLINE void attend_rows(const plan *p, task *t, int form, int height, int64_t row, block b) {
    float fades[TOGETHER] = {0};
    score_rows(p, t, form, height, row, b);
    for (int r = 0; r < height && row + r < t->rows; r++)
        fades[r] = weigh_row(p, t, row + r, t->scores + r * KEYS, b.first, b.count);
    mix_rows(p, t, dtype_of(form), height, row, b, fades);
}

static __attribute__((noinline)) void attend_few(const plan *p, task *t, int64_t first, int64_t count) {
    const block b = block_at(p, t, first, count);
    int64_t row = 0;
    for (; row + TOGETHER - 1 <= t->rows; row += TOGETHER) /* the last of these may be a spare */
        FOR_FORM(p->form, F, attend_rows(p, t, F, TOGETHER, row, b))
    for (; row < t->rows; row++) FOR_FORM(p->form, F, attend_rows(p, t, F, 1, row, b))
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
        highest[0] = at_least(get(scores, k * TILE), highest[0]);
        highest[1] = at_least(get(scores, ds_min(k + 1, count - 1) * TILE), highest[1]);
    }
    vec higher = at_least(highest[0], highest[1]), fade = exponential(top - higher);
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
    FOR_WORDS(p->form, W, attend_tile(p, t, W, first, count, has_padding, next))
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
