/* x times the transposed weight, which is read once, in its own layout.
 *
 * For a few rows of x, vectors run along the outputs, and the weight is transposed as it arrives
 * from memory. For more they run along the rows of x, so that only x has to be transposed. Either
 * way an element's terms are added in order, so a row's result does not depend on the other rows. */
#include "linear.h"

enum {
    OUTPUTS = 48,                     /* that a thread is given at a time */
    STRANDS = 16,                     /* rows of the weight that a thin product reads at once */
    VECTORS = STRANDS / LANES,
    TALLEST = LANES == 16 ? 8 : 4,    /* rows of x that share one transposition */
    PANEL = REGISTERS == 32 ? 12 : 6, /* rows of the weight in a tile */
    DEPTH = 256,                      /* words at a time: a panel and a tile fit in L1 */
    BLOCK = 96,                       /* outputs whose sums are kept between depths */
};

/* At most TOKENS rows. `packed` has x as [row][word] if they are few, else as [tile][word][TILE]. */
typedef struct {
    ds_linear_args a;
    float *packed;
    int64_t form, words, pitch; /* a row's words, and those rounded up to pairs of vectors */
} product;

DS_INLINE int is_thin(const product *p) { return p->a.rows <= 2 * TALLEST; }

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
                    at < p->words ? load_words_within(x_row(p, form, row), form, at, inputs) : splat(0));
        return;
    }
    for (int64_t row = 0; row < ds_round_up(rows, TILE); row += LANES)
        for (int64_t at = begin; at < ds_min(end, p->words); at += LANES) {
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

/* bfloat16 is transposed in pairs, and widened afterwards, which halves the shuffles. */
DS_INLINE int form_to_load(int form) { return form == DS_BF16 ? PAIRS : form; }

/* Adds one vector of each strand's words, from `at`. */
DS_INLINE void add_terms(const product *p, const strands *s, int form, int height, const float *const *x,
                         int64_t at, int is_whole, vec sums[][VECTORS]) {
    const int loaded = form_to_load(form), word_size = form == DS_F16 ? 2 : 4;
    UNROLLED for (int n = 0; n < VECTORS; n++) {
        vec square[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) {
            const char *row = s->rows[n * LANES + k];
            /* Each strand has a distance of its own, or rows of 4 KiB would share a set of the cache. */
            if (at * word_size % 64 == 0) __builtin_prefetch(row + at * word_size + 256 + 64 * (n * LANES + k));
            square[k] = is_whole ? load_words(row, loaded, at) : load_last_words(row, loaded, at, p->a.inputs);
        }
        transpose(square);
        UNROLLED for (int k = 0; k < LANES; k++)
            UNROLLED for (int m = 0; m < height; m++)
                if (form == DS_BF16) {
                    const float *pair = x[m] + 2 * (at + k);
                    sums[m][n] = fused((vec)((uvec)square[k] << 16), splat_word(pair), sums[m][n]);
                    sums[m][n] = fused((vec)((uvec)square[k] & 0xffff0000), splat_word(pair + 1), sums[m][n]);
                } else sums[m][n] = multiply_add(form, square[k], splat_word(x[m] + at + k), sums[m][n]);
    }
}

DS_INLINE void dots(const product *p, const strands *s, int form, int height, int64_t row) {
    const int64_t per_vector = LANES * per_word(form_to_load(form)), whole = p->a.inputs / per_vector * LANES;
    const float *x[TALLEST];
    vec sums[TALLEST][VECTORS];
    for (int m = 0; m < height; m++) {
        x[m] = p->packed + ds_min(row + m, p->a.rows - 1) * p->pitch;
        for (int n = 0; n < VECTORS; n++) sums[m][n] = splat(0);
    }
    for (int64_t at = 0; at < whole; at += LANES) add_terms(p, s, form, height, x, at, 1, sums);
    if (p->a.inputs % per_vector) add_terms(p, s, form, height, x, whole, 0, sums);
    _Alignas(64) char results[TALLEST][STRANDS * 4];
    for (int m = 0; m < height; m++)
        for (int n = 0; n < VECTORS; n++) store(results[m], p->a.out_dtype, n * LANES, LANES, sums[m][n]);
    for (int m = 0; m < ds_min(height, p->a.rows - row); m++)
        for (int64_t n = 0, output = s->first; output < s->end; n++, output += s->gap) {
            const int64_t at = (row + m) * p->a.outputs + output;
            if (p->a.out_dtype == DS_F32) memcpy(p->a.out + at * 4, results[m] + n * 4, 4);
            else memcpy(p->a.out + at * 2, results[m] + n * 2, 2);
        }
}

DS_INLINE void thin_product(const product *p, int form, int64_t begin, int64_t end) {
    strands s = {.gap = (end - begin + STRANDS - 1) / STRANDS, .end = end};
    if (s.gap >= 16) s.gap |= 1; /* streams that are a power of two apart compete in the caches */
    for (s.first = begin; s.first < begin + s.gap; s.first++) {
        for (int n = 0; n < STRANDS; n++) s.rows[n] = weight_row(&p->a, form, s.first + n * s.gap);
        for (int64_t row = 0, left; (left = p->a.rows - row) > 0; row += TALLEST)
            if (left == 1) dots(p, &s, form, 1, row);
            else if (left <= TALLEST / 2) dots(p, &s, form, TALLEST / 2, row);
            else dots(p, &s, form, TALLEST, row);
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
            UNROLLED for (int n = 0; n < PANEL; n++) {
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
        product p = {*args, scratch, form, words, ds_round_up(words, 2 * LANES)};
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
