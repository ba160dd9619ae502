/* x times the transposed weight, which is read once, in its own layout.
 *
 * A few rows of x are dot products, bound by memory. More are a tiled product whose vectors run
 * along the rows of x, so that only x, the small operand, has to be transposed. */
#include "linear.h"

enum {
    OUTPUTS = 12,                     /* that a thread is given at a time */
    STRANDS = 4,                      /* rows of the weight in one set of dot products */
    PANEL = REGISTERS == 32 ? 12 : 6, /* rows of the weight in a tile */
    DEPTH = 256,                      /* words at a time: a panel and a tile fit in L1 */
    BLOCK = 96,                       /* outputs whose sums are kept between depths */
};

/* At most TOKENS rows. `packed` has x as [row][word] if they are few, else as [tile][word][TILE]. */
typedef struct {
    ds_linear_args a;
    float *packed;
    int64_t form, words, pitch; /* a row's words, and those rounded up to whole vectors */
} product;

DS_INLINE int is_thin(const product *p) { return p->a.rows <= TILE * 3 / 4; }

DS_INLINE const char *x_row(const product *p, int form, int64_t row) {
    return p->a.x + row * p->a.inputs * ds_element_size(dtype_of(form));
}

/* Past the last row of the weight, it is the last again, and the result is dropped. */
DS_INLINE const char *weight_row(const ds_linear_args *a, int form, int64_t output) {
    return a->weight + ds_min(output, a->outputs - 1) * a->inputs * ds_element_size(dtype_of(form));
}

DS_INLINE void pack_words(const product *p, int form, int64_t begin, int64_t end) {
    const int64_t rows = p->a.rows, inputs = p->a.inputs;
    if (is_thin(p)) {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = begin; at < end; at += LANES)
                put(p->packed, row * p->pitch + at,
                    load_words_within(x_row(p, form, row), form, at, inputs));
        return;
    }
    for (int64_t row = 0; row < ds_round_up(rows, TILE); row += LANES)
        for (int64_t at = begin; at < end; at += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++)
                square[k] = load_words_within(x_row(p, form, ds_min(row + k, rows - 1)), form, at, inputs);
            transpose(square);
            float *column = p->packed + (row - row % TILE) * p->pitch + row % TILE;
            for (int k = 0; k < LANES; k++) put(column, (at + k) * TILE, square[k]);
        }
}

static void pack(const void *context, int64_t first_vector, int64_t end_vector) {
    const product p = *(const product *)context;
    FOR_FORM(p.form, F, pack_words(&p, F, first_vector * LANES, end_vector * LANES))
}

/* STRANDS weight rows, from far-apart parts of a thread's range. Memory serves several long
 * streams a quarter faster than it serves neighbouring rows. */
typedef struct {
    const char *rows[STRANDS];
    int64_t first, gap, end;
} strands;

/* The best of those measured for each instruction set. With AVX-512, L2 gains a sixth over L1. */
DS_INLINE void fetch_stream(const char *reached) {
    if (LANES == 16) __builtin_prefetch(reached + 1024, 0, 2);
    else __builtin_prefetch(reached + 512);
}

/* Adds the words from `at` on, which are less than a cache line, and stores the results. */
static __attribute__((noinline)) void finish_dots(const product *p, vec sums[][STRANDS],
                                                  const strands *s, int rows, int64_t row,
                                                  int64_t at) {
    for (; at < p->words; at += LANES)
        for (int n = 0; n < STRANDS; n++) {
            vec weight = load_words_within(s->rows[n], p->form, at, p->a.inputs);
            for (int m = 0; m < rows; m++)
                sums[m][n] = multiply_add(p->form, weight, get(p->packed, (row + m) * p->pitch + at),
                                          sums[m][n]);
        }
    for (int m = 0; m < rows; m++)
        for (int64_t n = 0, output = s->first; output < s->end; n++, output += s->gap)
            store(p->a.out, p->a.out_dtype, (row + m) * p->a.outputs + output, 1,
                  splat(lane_sum(sums[m][n])));
}

DS_INLINE void dots(const product *p, const strands *s, int form, int rows, int64_t row) {
    const int64_t word_size = ds_element_size(dtype_of(form)) * per_word(form);
    const int64_t line = 64 / word_size, whole = p->a.inputs / per_word(form), pitch = p->pitch;
    const float *x = p->packed + row * pitch;
    vec sums[3][STRANDS] = {0}, copy[3][STRANDS];
    int64_t at = 0;
    for (; at + line <= whole; at += line) {
        for (int n = 0; n < STRANDS; n++) fetch_stream(s->rows[n] + at * word_size);
        for (int k = 0; k < line; k += LANES)
            for (int n = 0; n < STRANDS; n++) {
                vec weight = load_words(s->rows[n], form, at + k);
                for (int m = 0; m < rows; m++)
                    sums[m][n] = multiply_add(form, weight, get(x, m * pitch + at + k), sums[m][n]);
            }
    }
    for (int m = 0; m < rows; m++) /* passing `sums` itself would keep it out of registers */
        for (int n = 0; n < STRANDS; n++) copy[m][n] = sums[m][n];
    finish_dots(p, copy, s, rows, row, at);
}

DS_INLINE void thin_product(const product *p, int form, int64_t begin, int64_t end) {
    strands s = {.gap = (end - begin + STRANDS - 1) / STRANDS, .end = end};
    for (s.first = begin; s.first < begin + s.gap; s.first++) {
        for (int n = 0; n < STRANDS; n++) s.rows[n] = weight_row(&p->a, form, s.first + n * s.gap);
        int64_t row = 0;
        for (; row + 3 <= p->a.rows; row += 3) dots(p, &s, form, 3, row);
        if (p->a.rows - row == 2) dots(p, &s, form, 2, row);
        if (p->a.rows - row == 1) dots(p, &s, form, 1, row);
    }
}

/* The rows of the next panel, whose first `lines` cache lines are fetched during this one. */
typedef struct {
    const char *start;
    int64_t stride, lines;
} upcoming;

DS_INLINE void multiply_words(int form, float (*sums)[TOKENS], int64_t row,
                              const float (*panel)[DEPTH], const float *x, int64_t depth,
                              upcoming next) {
    vec low[PANEL], high[PANEL];
    for (int n = 0; n < PANEL; n++) low[n] = get(sums[n], row), high[n] = get(sums[n], row + LANES);
    for (int64_t at = 0; at < depth; at += 16) {
        if (at / 16 < next.lines)
            for (int n = 0; n < PANEL; n++)
                __builtin_prefetch(next.start + n * next.stride + at * 4, 0, 2);
#pragma GCC unroll 2
        for (int64_t k = at; k < ds_min(at + 16, depth); k++) {
            vec first = get(x, k * TILE), second = get(x, k * TILE + LANES);
#pragma GCC unroll 12
            for (int n = 0; n < PANEL; n++) {
                vec weight = splat_word(&panel[n][k]);
                low[n] = multiply_add(form, first, weight, low[n]);
                high[n] = multiply_add(form, second, weight, high[n]);
            }
        }
    }
    for (int n = 0; n < PANEL; n++) put(sums[n], row, low[n]), put(sums[n], row + LANES, high[n]);
}

static __attribute__((noinline)) void multiply_tile(int form, float (*sums)[TOKENS], int64_t row,
                                                    const float (*panel)[DEPTH], const float *x,
                                                    int64_t depth, upcoming next) {
    FOR_WORDS(form, W, multiply_words(W, sums, row, panel, x, depth, next))
}

static __attribute__((noinline)) void store_block(const ds_linear_args *a, float (*sums)[TOKENS],
                                                  int64_t first, int64_t outputs) {
    for (int64_t row = 0; row < a->rows; row += LANES)
        for (int64_t n = 0; n < outputs; n += LANES) {
            vec square[LANES];
            for (int k = 0; k < LANES; k++) square[k] = get(sums[n + k], row);
            transpose(square);
            for (int64_t k = 0; k < ds_min(LANES, a->rows - row); k++) {
                int64_t at = (row + k) * a->outputs + first + n;
                if (n + LANES <= outputs) store(a->out, a->out_dtype, at, LANES, square[k]);
                else store(a->out, a->out_dtype, at, outputs - n, square[k]);
            }
        }
}

DS_INLINE void tiled_block(const product *p, int form, int64_t first, int64_t outputs) {
    _Alignas(64) float sums[BLOCK][TOKENS], panel[PANEL][DEPTH];
    const ds_linear_args *a = &p->a;
    const int64_t element_size = ds_element_size(dtype_of(form)), stride = a->inputs * element_size;
    const int64_t word_size = element_size * per_word(form);
    for (int n = 0; n < BLOCK; n++) memset(sums[n], 0, ds_round_up(a->rows, TILE) * sizeof(float));
    for (int64_t word = 0; word < p->words; word += DEPTH) {
        int64_t depth = ds_min(DEPTH, p->words - word);
        for (int64_t n = 0; n < outputs; n += PANEL) {
            for (int k = 0; k < PANEL; k++) {
                const char *weights = weight_row(a, form, first + n + k);
                for (int64_t at = 0; at < depth; at += LANES)
                    put(panel[k], at, load_words_within(weights, form, word + at, a->inputs));
            }
            upcoming next = {weight_row(a, form, first + outputs), stride, DEPTH * word_size / 64 + 1};
            if (n + PANEL < outputs)
                next.start = weight_row(a, form, first + n + PANEL) + word * word_size;
            else if (word + DEPTH < p->words)
                next.start = weight_row(a, form, first) + (word + DEPTH) * word_size;
            for (int64_t row = 0; row < a->rows; row += TILE, next.lines = 0)
                multiply_tile(form, sums + n, row, panel, p->packed + row * p->pitch + word * TILE,
                              depth, next);
        }
    }
    store_block(a, sums, first, outputs);
}

static void multiply(const void *context, int64_t first_group, int64_t end_group) {
    const product p = *(const product *)context;
    int64_t begin = first_group * OUTPUTS, end = ds_min(end_group * OUTPUTS, p.a.outputs);
    if (is_thin(&p)) {
        FOR_FORM(p.form, F, thin_product(&p, F, begin, end))
        return;
    }
    for (; begin < end; begin += BLOCK) {
        FOR_FORM(p.form, F, tiled_block(&p, F, begin, ds_min(BLOCK, end - begin)))
    }
}

void DS_IN_VARIANT(product)(const ds_linear_args *args, float *scratch, int64_t threads) {
    const int form = form_of(args->dtype, args->may_pair);
    const int64_t words = words_in(args->inputs, form);
    for (int64_t row = 0; row < args->rows; row += TOKENS) {
        product p = {*args, scratch, form, words, ds_round_up(words, LANES)};
        p.a.rows = ds_min(TOKENS, args->rows - row);
        p.a.x += row * args->inputs * ds_element_size(args->dtype);
        p.a.out += row * args->outputs * ds_element_size(args->out_dtype);
        ds_parallel(pack, &p, p.pitch / LANES, p.a.rows > 8 ? threads : 1);
        ds_parallel(multiply, &p, (args->outputs - 1) / OUTPUTS + 1, threads);
    }
}

DS_ENTRY(linear, ds_linear_args) {
    float *scratch = ds_scratch(product_scratch_bytes(args->rows, args->inputs));
    if (scratch) DS_IN_VARIANT(product)(args, scratch, threads);
}
