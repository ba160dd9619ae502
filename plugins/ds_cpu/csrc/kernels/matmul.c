/* A product of bfloat16 matrices in float32 arithmetic, for processors without bf16 instructions.
 *
 * Operands are widened while they are packed for the caches, so neither has a float32 copy. Each
 * element's terms are added in order, so results do not depend on how the work is shared out. */
#include <stdatomic.h>

#include "operands.h"

/* `pitch` is the stride that is not 1. A transposed operand has its columns contiguous. */
DS_STRUCT(ds_matmul_args,
    const uint16_t *left, *right, *bias;
    uint16_t *out;
    int64_t rows, columns, depth, left_pitch, right_pitch, left_is_transposed, right_is_transposed;
);

enum {
    PANEL = REGISTERS == 32 ? 12 : 6,    /* rows of a tile of the result */
    DEPTH = 256,                         /* terms at a time: a panel of the left operand stays in L1 */
    STRIP = 192,                         /* columns at a time: these of the right operand stay in L2 */
    PANEL_SIZE = PANEL * DEPTH + 2 * LANES, /* packing may write a vector past the end */
    MOST_ROWS = 576, MOST_COLUMNS = 768, /* in a task */
};

typedef struct {
    ds_matmul_args a;
    int64_t rows, columns, across, tasks; /* a task's size, and how many there are */
    float *workspaces;
    int64_t workspace_size;
    _Atomic int64_t *claimed;
} plan;

typedef struct {
    int64_t first, count;
} range;

/* Elements of an operand's line, which read as zeros from `end` on. */
DS_INLINE vec widened(const uint16_t *line, int64_t at, int64_t end) {
    return at < end ? load_words_within(line, DS_BF16, at, end) : splat(0);
}

/* Each panel as [row][DEPTH], or as [term][PANEL] if it is transposed. Neither takes a shuffle. */
static void pack_left(const ds_matmul_args *a, range rows, range terms, float *to) {
    if (a->left_is_transposed) {
        for (int64_t k = 0; k < terms.count; k++) {
            const uint16_t *line = a->left + (terms.first + k) * a->left_pitch + rows.first;
            for (int64_t row = 0; row < rows.count; row += 32) __builtin_prefetch(line + 4 * a->left_pitch + row);
            for (int64_t row = 0, panel = 0; row < rows.count; row += PANEL, panel++)
                for (int at = 0; at < PANEL; at += LANES)
                    put(to, panel * PANEL_SIZE + k * PANEL + at, widened(line, row + at, a->rows - rows.first));
        }
        return;
    }
    for (int64_t row = 0; row < ds_round_up(rows.count, PANEL); row++) {
        const uint16_t *line = a->left + ds_min(rows.first + row, a->rows - 1) * a->left_pitch + terms.first;
        for (int64_t k = 0; k < terms.count; k += 32) __builtin_prefetch(line + 4 * a->left_pitch + k);
        for (int64_t k = 0; k < terms.count; k += LANES)
            put(to, row / PANEL * PANEL_SIZE + row % PANEL * DEPTH + k, widened(line, k, terms.count));
    }
}

/* Each tile as [term][TILE]. */
static void pack_right(const ds_matmul_args *a, range columns, range terms, float *to) {
    const int64_t padded = ds_round_up(columns.count, TILE), pitch = a->right_pitch;
    if (!a->right_is_transposed) {
        for (int64_t k = 0; k < terms.count; k++) {
            const uint16_t *line = a->right + (terms.first + k) * pitch + columns.first;
            for (int64_t at = 0; at < padded; at += 32) __builtin_prefetch(line + 8 * pitch + at);
            for (int64_t at = 0; at < padded; at += LANES)
                put(to, (at / TILE * DEPTH + k) * TILE + at % TILE, widened(line, at, columns.count));
        }
        return;
    }
    /* Terms are transposed in pairs, before they are widened, which halves the shuffles. */
    for (int64_t at = 0; at < padded; at += LANES)
        for (int64_t k = 0; k < terms.count; k += 2 * LANES) {
            vec square[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) {
                const uint16_t *line = a->right + ds_min(columns.first + at + n, a->columns - 1) * pitch + terms.first;
                __builtin_prefetch(line + LANES * pitch + k);
                square[n] = load_words_within(line, PAIRS, k / 2, terms.count);
            }
            transpose(square);
            float *column = to + (at / TILE * DEPTH + k) * TILE + at % TILE;
            UNROLLED for (int n = 0; n < LANES; n++) {
                put(column, 2 * n * TILE, (vec)((uvec)square[n] << 16));
                put(column, (2 * n + 1) * TILE, (vec)((uvec)square[n] & 0xffff0000));
            }
        }
}

DS_INLINE void multiply(const float *left, int by_row, int by_term, const float *right, int64_t terms,
                        int is_first, float *sums) {
    vec low[PANEL], high[PANEL];
    UNROLLED for (int n = 0; n < PANEL; n++) low[n] = high[n] = splat(0);
    UNROLLED for (int at = 0; at < PANEL * TILE; at += 16) __builtin_prefetch(sums + at, 1);
#pragma GCC unroll 4
    for (int64_t k = 0; k < terms; k++) {
        vec first = get(right, k * TILE), second = get(right, k * TILE + LANES);
        UNROLLED for (int n = 0; n < PANEL; n++) {
            vec factor = splat(left[n * by_row + k * by_term]);
            low[n] = fused(first, factor, low[n]), high[n] = fused(second, factor, high[n]);
        }
    }
    UNROLLED for (int n = 0; n < PANEL; n++) {
        put(sums, n * TILE, is_first ? low[n] : low[n] + get(sums, n * TILE));
        put(sums, n * TILE + LANES, is_first ? high[n] : high[n] + get(sums, n * TILE + LANES));
    }
}

static __attribute__((noinline)) void multiply_tile(int is_transposed, const float *left, const float *right,
                                                    int64_t terms, int is_first, float *sums) {
    if (is_transposed) multiply(left, 1, PANEL, right, terms, is_first, sums);
    else multiply(left, DEPTH, 1, right, terms, is_first, sums);
}

static void store_tile(const ds_matmul_args *a, int64_t row, int64_t column, const float *sums) {
    const uint16_t *bias = a->bias ? a->bias + column : NULL;
    for (int64_t n = 0; n < ds_min(PANEL, a->rows - row); n++)
        EACH_VECTOR(ds_min(TILE, a->columns - column),
                    store(a->out + (row + n) * a->columns + column, DS_BF16, at, count,
                          get(sums, n * TILE + at) + load_or_zero(bias, DS_BF16, at, count)));
}

static void multiply_block(const plan *p, range rows, range columns, float *right) {
    const ds_matmul_args *a = &p->a;
    float *left = right + STRIP * DEPTH, *all_sums = left + p->rows / PANEL * PANEL_SIZE;
    for (range terms = {0, 0}; terms.first < a->depth; terms.first += DEPTH) {
        terms.count = ds_min(DEPTH, a->depth - terms.first);
        pack_left(a, rows, terms, left);
        float *sums = all_sums;
        for (int64_t done = 0; done < columns.count; done += STRIP) {
            const range strip = {columns.first + done, ds_min(STRIP, columns.count - done)};
            pack_right(a, strip, terms, right);
            for (int64_t row = 0; row < rows.count; row += PANEL)
                for (int64_t at = 0; at < strip.count; at += TILE) {
                    multiply_tile(a->left_is_transposed, left + row / PANEL * PANEL_SIZE, right + at * DEPTH,
                                  terms.count, !terms.first, sums);
                    if (terms.first + DEPTH >= a->depth) store_tile(a, rows.first + row, strip.first + at, sums);
                    if (a->depth > DEPTH) sums += PANEL * TILE;
                }
        }
    }
}

static void multiply_tasks(const void *context, int64_t thread, int64_t end) {
    const plan *p = context;
    for (int64_t task; thread < end && (task = atomic_fetch_add(p->claimed, 1)) < p->tasks;) {
        const int64_t row = task / p->across * p->rows, column = task % p->across * p->columns;
        const range rows = {row, ds_min(p->rows, p->a.rows - row)};
        const range columns = {column, ds_min(p->columns, p->a.columns - column)};
        multiply_block(p, rows, columns, p->workspaces + thread * p->workspace_size);
    }
}

DS_INLINE int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }

DS_ENTRY(matmul, ds_matmul_args) {
    _Atomic int64_t claimed = 0;
    if (args->rows * args->columns * args->depth < 1 << 19) threads = 1;
    int64_t down = parts(args->rows, MOST_ROWS), across = parts(args->columns, MOST_COLUMNS);
    /* Few tasks are split, along their longer side, until the threads get equal shares. */
    while (down * across < 4 * threads && down * across % threads)
        if (args->rows / down > args->columns / across) down++;
        else across++;
    plan p = {.a = *args, .claimed = &claimed};
    p.rows = ds_round_up(parts(args->rows, down), PANEL), p.columns = ds_round_up(parts(args->columns, across), TILE);
    p.across = parts(args->columns, p.columns), p.tasks = p.across * parts(args->rows, p.rows);
    p.workspace_size = STRIP * DEPTH + p.rows / PANEL * PANEL_SIZE + p.rows * p.columns;
    const int64_t workers = ds_min(threads, p.tasks);
    p.workspaces = ds_scratch(workers * p.workspace_size * sizeof(float));
    if (p.workspaces) ds_parallel(multiply_tasks, &p, workers, threads);
}
