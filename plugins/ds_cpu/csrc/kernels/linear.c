/* x times the transposed weight, which is read once, in its own layout, and widened on the way.
 *
 * A few rows of x are dot products, bound by memory. More are a tiled product whose vectors run
 * along the rows of x, so that only x, the small operand, has to be transposed. */
#include "maths.h"

DS_CONSTANT(DS_TOKENS, 128); /* rows of x that are taken at a time */
enum { DS_OUTPUTS = 12 };    /* outputs that a thread is given at a time */

/* `scratch` has `inputs` floats for each row of x, counting at most DS_TOKENS rows and rounding up
 * to a multiple of 32. */
DS_STRUCT(ds_linear_args,
    const char *x, *weight;
    char *out;
    float *scratch;
    int64_t dtype, rows, outputs, inputs;
);

enum {
    STRANDS = 4,                      /* rows of the weight in one set of dot products */
    TILE = 2 * LANES,                 /* rows of x in a tile */
    PANEL = REGISTERS == 32 ? 12 : 6, /* rows of the weight in a tile */
    DEPTH = 256,                      /* inputs at a time: a panel and a tile fit in L1 */
    BLOCK = 96,                       /* outputs whose sums are kept between depths */
};

DS_INLINE int is_thin(const ds_linear_args *a) { return a->rows <= TILE * 3 / 4; }

/* Widens 16 inputs at a time into the scratch: as rows if thin, else as [tile][input][TILE]. */
static void linear_pack(const void *args, int64_t begin, int64_t end) {
    const ds_linear_args a = *(const ds_linear_args *)args;
    int64_t rows = is_thin(&a) ? a.rows : (a.rows + TILE - 1) / TILE * TILE;
    for (int64_t group = 0; group < rows; group += TILE)
        for (int64_t at = begin * 16; at < ds_min(end * 16, a.inputs); at += LANES)
            for (int64_t row = group; row < ds_min(group + TILE, rows); row++) {
                int64_t count = ds_min(LANES, a.inputs - at), from = row * a.inputs + at;
                vec x = {0};
                if (row < a.rows)
                    x = count == LANES ? load(a.x, a.dtype, from, LANES)
                                       : load(a.x, a.dtype, from, count);
                float *column = a.scratch + group * a.inputs + at * TILE + row - group;
                if (count < LANES)
                    for (int k = 0; k < count; k++)
                        *(is_thin(&a) ? a.scratch + from + k : column + k * TILE) = x[k];
                else if (is_thin(&a)) store(a.scratch, DS_F32, from, LANES, x);
                else
                    for (int k = 0; k < LANES; k++) column[k * TILE] = x[k];
            }
}

/* Where a weight row starts. Past the last, it is the last again, and the result is dropped. */
DS_INLINE const char *weight_row(const ds_linear_args *a, int dtype, int64_t output) {
    return a->weight + ds_min(output, a->outputs - 1) * a->inputs * ds_element_size(dtype);
}

/* STRANDS weight rows, from far-apart parts of a thread's range. Memory serves several long
 * streams a quarter faster than it serves neighbouring rows. */
typedef struct {
    const char *rows[STRANDS];
    int64_t first, gap, end;
} strands;

DS_INLINE void dot_lanes(vec sums[][STRANDS], const strands *s, const float *x, int64_t inputs,
                         int dtype, int rows, int64_t at, int64_t count) {
    for (int n = 0; n < STRANDS; n++) {
        vec weight = load(s->rows[n], dtype, at, count);
        for (int m = 0; m < rows; m++)
            sums[m][n] = fused(weight, load(x, DS_F32, m * inputs + at, count), sums[m][n]);
    }
}

/* Adds the inputs from `at` on, which are less than a cache line, and stores the results. */
static __attribute__((noinline)) void finish_dots(const ds_linear_args *a, vec sums[][STRANDS],
                                                  const strands *s, int rows, int64_t row,
                                                  int64_t at) {
    for (; at < a->inputs; at += LANES)
        dot_lanes(sums, s, a->scratch + row * a->inputs, a->inputs, a->dtype, rows, at,
                  ds_min(LANES, a->inputs - at));
    for (int m = 0; m < rows; m++)
        for (int64_t n = 0, output = s->first; output < s->end; n++, output += s->gap)
            store(a->out, a->dtype, (row + m) * a->outputs + output, 1,
                  splat(lane_sum(sums[m][n])));
}

DS_INLINE void dots(const ds_linear_args *a, const strands *s, int dtype, int rows, int64_t row) {
    const int64_t line = 64 / ds_element_size(dtype), inputs = a->inputs;
    vec sums[3][STRANDS] = {0}, copy[3][STRANDS];
    int64_t at = 0;
    for (; at + line <= inputs; at += line) {
        for (int n = 0; n < STRANDS; n++) fetch_ahead(s->rows[n], dtype, at - 8 * line);
        for (int k = 0; k < line; k += LANES)
            dot_lanes(sums, s, a->scratch + row * inputs, inputs, dtype, rows, at + k, LANES);
    }
    for (int m = 0; m < rows; m++) /* passing `sums` itself would keep it out of registers */
        for (int n = 0; n < STRANDS; n++) copy[m][n] = sums[m][n];
    finish_dots(a, copy, s, rows, row, at);
}

DS_INLINE void thin_product(const ds_linear_args *a, int dtype, int64_t begin, int64_t end) {
    strands s = {.gap = (end - begin + STRANDS - 1) / STRANDS, .end = end};
    for (s.first = begin; s.first < begin + s.gap; s.first++) {
        for (int n = 0; n < STRANDS; n++) s.rows[n] = weight_row(a, dtype, s.first + n * s.gap);
        int64_t row = 0;
        for (; row + 3 <= a->rows; row += 3) dots(a, &s, dtype, 3, row);
        if (a->rows - row == 2) dots(a, &s, dtype, 2, row);
        if (a->rows - row == 1) dots(a, &s, dtype, 1, row);
    }
}

/* Meanwhile it fetches `lines` cache lines from each of the next panel's rows. */
static __attribute__((noinline)) void multiply_tile(float (*sums)[DS_TOKENS], int64_t row,
                                                    const float (*panel)[DEPTH], const float *x,
                                                    int64_t depth, const char *next, int64_t stride,
                                                    int64_t lines) {
    vec low[PANEL], high[PANEL];
    for (int n = 0; n < PANEL; n++) {
        low[n] = load(sums[n], DS_F32, row, LANES);
        high[n] = load(sums[n], DS_F32, row + LANES, LANES);
    }
    for (int64_t at = 0; at < depth; at += 16) {
        if (at / 16 < lines)
            for (int n = 0; n < PANEL; n++) __builtin_prefetch(next + n * stride + at * 4, 0, 2);
#pragma GCC unroll 2
        for (int64_t k = at; k < ds_min(at + 16, depth); k++) {
            vec first = load(x, DS_F32, k * TILE, LANES),
                second = load(x, DS_F32, k * TILE + LANES, LANES);
            for (int n = 0; n < PANEL; n++) {
                low[n] = fused(first, splat(panel[n][k]), low[n]);
                high[n] = fused(second, splat(panel[n][k]), high[n]);
            }
        }
    }
    for (int n = 0; n < PANEL; n++) {
        store(sums[n], DS_F32, row, LANES, low[n]);
        store(sums[n], DS_F32, row + LANES, LANES, high[n]);
    }
}

DS_INLINE void tiled_block(const ds_linear_args *a, int dtype, int64_t first, int64_t outputs) {
    _Alignas(64) float sums[BLOCK][DS_TOKENS], panel[PANEL][DEPTH];
    const int64_t element_size = ds_element_size(dtype), stride = a->inputs * element_size;
    for (int n = 0; n < BLOCK; n++) memset(sums[n], 0, (a->rows + TILE - 1) / TILE * TILE * 4);
    for (int64_t input = 0; input < a->inputs; input += DEPTH) {
        int64_t depth = ds_min(DEPTH, a->inputs - input);
        for (int64_t n = 0; n < outputs; n += PANEL) {
            for (int k = 0; k < PANEL; k++) {
                const char *weights = weight_row(a, dtype, first + n + k);
                EACH_VECTOR(depth, store(panel[k], DS_F32, at, LANES,
                                         load(weights, dtype, input + at, count)));
            }
            const char *next = weight_row(a, dtype, first + outputs);
            if (n + PANEL < outputs)
                next = weight_row(a, dtype, first + n + PANEL) + input * element_size;
            else if (input + DEPTH < a->inputs)
                next = weight_row(a, dtype, first) + (input + DEPTH) * element_size;
            for (int64_t row = 0; row < a->rows; row += TILE)
                multiply_tile(sums + n, row, panel, a->scratch + row * a->inputs + input * TILE,
                              depth, next, stride, row ? 0 : DEPTH * element_size / 64 + 1);
        }
    }
    for (int64_t row = 0; row < a->rows; row++)
        EACH_VECTOR(outputs, {
            vec y = {0};
            for (int k = 0; k < count; k++) y[k] = sums[at + k][row];
            store(a->out, dtype, row * a->outputs + first + at, count, y);
        });
}

static void linear(const void *args, int64_t first_group, int64_t end_group) {
    const ds_linear_args a = *(const ds_linear_args *)args;
    int64_t begin = first_group * DS_OUTPUTS, end = ds_min(end_group * DS_OUTPUTS, a.outputs);
    if (is_thin(&a)) FOR_DTYPE(a.dtype, D, thin_product(&a, D, begin, end))
    else
        for (; begin < end; begin += BLOCK)
            FOR_DTYPE(a.dtype, D, tiled_block(&a, D, begin, ds_min(BLOCK, end - begin)))
}

DS_ENTRY(linear, ds_linear_args) {
    for (int64_t row = 0; row < args->rows; row += DS_TOKENS) {
        ds_linear_args part = *args;
        part.rows = ds_min(DS_TOKENS, args->rows - row);
        part.x += row * args->inputs * ds_element_size(args->dtype);
        part.out += row * args->outputs * ds_element_size(args->dtype);
        ds_parallel(linear_pack, &part, (args->inputs + 15) / 16, part.rows > 8 ? threads : 1);
        ds_parallel(linear, &part, (args->outputs - 1) / DS_OUTPUTS + 1, threads);
    }
}
