/* `a` times `b` in integers, where both are rounded as they are read, a tile at a time.
 *
 * For the gradient of a quantized layer's input, `b` is the int8 or int4 weight. The sum then runs
 * over its rows, across which its own scales change, so it too is decoded and rounded again. */
#include "rounding.h"

enum {
    TALL = REGISTERS / 4,   /* rows in a tile of sums */
    WIDE = 2,               /* vectors across it */
    STRIP = 4,              /* groups of columns whose sums a thread holds at once */
    MOST_ROWS = 1024,
    MOST_CODES = 16 << 20,  /* of `a`, in bytes */
};

DS_STRUCT(ds_int8_matmul_args,
    const char *a, *b;
    const uint16_t *scales; /* if `b` has codes of `bits` */
    char *out;
    int64_t dtype, out_dtype, bits, may_dot, rows, depth, columns, transpose_a, transpose_b;
);

/* DEPTH terms of TALL rows of `a` */
typedef struct {
    _Alignas(64) int32_t codes[TALL][DEPTH / 4];
    int32_t starts[TALL]; /* of the sums; they take away what the offset of `b` adds */
    float scales[TALL];
} row_tile;

typedef struct {
    column_group group;
    uvec words[PER_GROUP / WIDE][DEPTH / 4][WIDE]; /* of `b`; a lane has four terms of one column */
    vec scales[PER_GROUP];
    vec sums[STRIP][MOST_ROWS][PER_GROUP];
} workspace;

/* One pass, over `rows` from `first`. */
typedef struct {
    ds_int8_matmul_args a;
    row_tile *left; /* as [block of terms][tile] */
    workspace *spaces;
    int64_t first, rows, tiles, blocks, threads;
} product;

DS_INLINE int uses_dots(const product *p) { return HAS_DOTS && p->a.may_dot; }

/* Without dot products, a pair of products must fit in 16 bits, so `b` has 7. */
DS_INLINE code_range range_of_b(const product *p) {
    return uses_dots(p) ? (code_range){127, 128 * DOTS_ARE_UNSIGNED} : (code_range){63, 64};
}

DS_INLINE int64_t terms_left(const product *p, int64_t block) { return p->a.depth - block * DEPTH; }
DS_INLINE int64_t depth_of(const product *p, int64_t block) {
    return ds_min(DEPTH, ds_round_up(terms_left(p, block), TURN));
}
DS_INLINE row_tile *tile_of(const product *p, int64_t block, int64_t row) {
    return p->left + block * p->tiles + row / TALL;
}

DS_INLINE void set_scale(const product *p, int64_t block, int64_t row, float step, float sum_of_codes) {
    row_tile *tile = tile_of(p, block, row);
    tile->scales[row % TALL] = step / TURN;
    tile->starts[row % TALL] = step == step ? -range_of_b(p).offset * (int32_t)sum_of_codes : 0;
}

DS_INLINE void round_row_of_a(const product *p, int dtype, int64_t row, int64_t block) {
    const int64_t at = (p->first + ds_min(row, p->rows - 1)) * p->a.depth + block * DEPTH;
    float sum;
    const float step = round_row(p->a.a + at * ds_element_size(dtype), dtype, terms_left(p, block), depth_of(p, block),
                                 (code_range){127, 0}, tile_of(p, block, row)->codes[row % TALL], &sum);
    set_scale(p, block, row, step, sum);
}

static void round_a(const void *context, int64_t row, int64_t end) {
    const product p = *(const product *)context;
    for (; row < end; row++)
        for (int64_t block = 0; block < p.blocks; block++) FOR_DTYPE(p.a.dtype, D, round_row_of_a(&p, D, row, block))
}

DS_INLINE void round_columns_of_a(const product *p, int dtype, int64_t first, int64_t block, workspace *w) {
    const int64_t depth = depth_of(p, block), corner = block * DEPTH * p->a.rows + p->first + first;
    gather_columns(p->a.a + corner * ds_element_size(dtype), dtype, p->a.rows, terms_left(p, block), p->rows - first,
                   depth, &w->group);
    uvec *words = (uvec *)w->words;
    for (int64_t row = first; row < ds_min(first + GROUP, p->tiles * TALL); row += LANES) {
        const int64_t count = ds_min(LANES, p->tiles * TALL - row);
        vec sums;
        const vec steps = round_columns(&w->group, dtype, (row - first) / LANES, depth, (code_range){127, 0}, words, 1, &sums);
        for (int64_t at = 0; at < depth / 4; at += LANES) {
            vec x[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) x[k] = (vec)words[at + k];
            transpose(x);
            UNROLLED for (int k = 0; k < LANES; k++)
                if (k < count) store(tile_of(p, block, row + k)->codes[(row + k) % TALL], DS_F32, at, LANES, x[k]);
        }
        for (int k = 0; k < count; k++) set_scale(p, block, row + k, steps[k], sums[k]);
    }
}

static void round_transposed_a(const void *context, int64_t share, int64_t end) {
    const product p = *(const product *)context;
    const int64_t groups = groups_in(p.rows);
    for (int64_t block = 0; block < p.blocks; block++)
        for (int64_t group = groups * share / p.threads; group < groups * end / p.threads; group++)
            FOR_DTYPE(p.a.dtype, D, round_columns_of_a(&p, D, group * GROUP, block, p.spaces + share))
}

DS_INLINE void round_columns_of_b(const product *p, int dtype, int64_t depth, workspace *w) {
    vec unused;
    for (int part = 0; part < PER_GROUP; part++)
        w->scales[part] = round_columns(&w->group, dtype, part, depth, range_of_b(p),
                                        &w->words[part / WIDE][0][part % WIDE], WIDE, &unused);
}

static __attribute__((noinline)) void round_quantized_b(const product *p, int64_t block, int64_t group, workspace *w) {
    const int64_t depth = depth_of(p, block), groups = groups_in(p->a.columns);
    for (int64_t row = 0; row < depth; row += PANEL_ROWS) {
        const int64_t panel = (block * DEPTH + row) / PANEL_ROWS, index = panel * groups + group;
        const uint8_t *codes = (const uint8_t *)p->a.b;
        if (panel >= panels_in(p->a.depth))
            for (int k = 0; k < PANEL_ROWS; k++) w->group.factors[row + k] = w->group.shifts[row + k] = 0;
        else if (p->a.bits == 8) unpack_panel(codes + index * 8 * LINE, p->a.scales + index * PANEL_ROWS, 8, row, &w->group);
        else unpack_panel(codes + index * 4 * LINE, p->a.scales + index * PANEL_ROWS, 4, row, &w->group);
    }
    round_columns_of_b(p, BYTE_CODES, depth, w);
}

static __attribute__((noinline)) void round_b(const product *p, int64_t block, int64_t group, workspace *w) {
    const int64_t depth = depth_of(p, block), columns = p->a.columns, corner = block * DEPTH * columns + group * GROUP;
    FOR_DTYPE(p->a.dtype, D, {
        gather_columns(p->a.b + corner * ds_element_size(D), D, columns, terms_left(p, block), columns - group * GROUP,
                       depth, &w->group);
        round_columns_of_b(p, D, depth, w);
    })
}

static __attribute__((noinline)) void round_transposed_b(const product *p, int64_t block, int64_t group, workspace *w) {
    const int64_t depth = depth_of(p, block), size = ds_element_size(p->a.dtype);
    for (int part = 0; part < PER_GROUP; part++) {
        _Alignas(64) int32_t words[LANES][DEPTH / 4];
        float unused;
        for (int k = 0; k < LANES; k++) {
            const int64_t column = ds_min(group * GROUP + part * LANES + k, p->a.columns - 1);
            const char *row = p->a.b + (column * p->a.depth + block * DEPTH) * size;
            for (int64_t at = 0; at < depth * size; at += LINE) __builtin_prefetch(row + 2 * p->a.depth * size + at);
            FOR_DTYPE(p->a.dtype, D,
                      w->scales[part][k] = round_row(row, D, terms_left(p, block), depth, range_of_b(p), words[k], &unused))
        }
        for (int64_t at = 0; at < depth / 4; at += LANES) {
            vec x[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) x[k] = load(words[k], DS_F32, at, LANES);
            transpose(x);
            UNROLLED for (int k = 0; k < LANES; k++) w->words[part / WIDE][at + k][part % WIDE] = (uvec)x[k];
        }
    }
}

DS_INLINE void multiply_tile(int dots, int64_t block, int64_t depth, const row_tile *tile, const workspace *w,
                             int first, vec out[][PER_GROUP]) {
    ivec sums[TALL][WIDE];
    UNROLLED for (int m = 0; m < TALL; m++)
        UNROLLED for (int n = 0; n < WIDE; n++) sums[m][n] = (ivec){0} + tile->starts[m];
    for (int64_t at = 0; at < depth / 4; at += 2)
        UNROLLED for (int step = 0; step < 2; step++) {
            const uvec *words = w->words[first / WIDE][at + step];
            if (!step && TALL > 4) __builtin_prefetch((const char *)(tile + 1) + at * 4 * TALL);
            UNROLLED for (int m = 0; m < TALL; m++) {
                const ivec four = (ivec){0} + tile->codes[m][at + step];
                UNROLLED for (int n = 0; n < WIDE; n++)
                    sums[m][n] = kept_in_order(dots ? add_dots(sums[m][n], words[n], four)
                                                    : sums[m][n] + add_halves(nibble_pairs(words[n], four)));
            }
        }
    UNROLLED for (int m = 0; m < TALL; m++)
        UNROLLED for (int n = 0; n < WIDE; n++)
            out[m][first + n] = fused(to_floats(sums[m][n]), w->scales[first + n] * tile->scales[m],
                                      block ? out[m][first + n] : splat(0));
}

static __attribute__((noinline)) void multiply_group(const product *p, int64_t block, const workspace *w,
                                                     vec out[][PER_GROUP]) {
    const int64_t depth = depth_of(p, block);
    for (int64_t tile = 0; tile < p->tiles; tile++)
        for (int first = 0; first < PER_GROUP; first += WIDE) {
            const row_tile *own = p->left + block * p->tiles + tile;
            if (uses_dots(p)) multiply_tile(1, block, depth, own, w, first, out + tile * TALL);
            else multiply_tile(0, block, depth, own, w, first, out + tile * TALL);
        }
}

/* With a quantized `b`, the format's own rotation is undone, and the result is added to `out`. */
DS_INLINE void store_sums(const product *p, int dtype, int is_quantized, int64_t first, int64_t count, workspace *w) {
    char *out = p->a.out;
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t group = 0; group < count; group++) {
            vec *x = w->sums[group][row];
            if (is_quantized) rotate_group(x);
            for (int k = 0; k < PER_GROUP; k++) {
                const int64_t column = (first + group) * GROUP + k * LANES, left = p->a.columns - column;
                const int64_t at = (p->first + row) * p->a.columns + column;
                if (left >= LANES) store(out, dtype, at, LANES, is_quantized ? load(out, dtype, at, LANES) + x[k] : x[k]);
                else if (left > 0) store(out, dtype, at, left, is_quantized ? load(out, dtype, at, left) + x[k] : x[k]);
            }
        }
}

static void multiply(const void *context, int64_t share, int64_t end) {
    const product p = *(const product *)context;
    if (share == end) return;
    const int64_t groups = groups_in(p.a.columns), last = groups * end / p.threads;
    workspace *w = p.spaces + share;
    for (int64_t first = groups * share / p.threads; first < last; first += STRIP) {
        const int64_t count = ds_min(STRIP, last - first);
        for (int64_t block = 0; block < p.blocks; block++)
            for (int64_t group = 0; group < count; group++) {
                (p.a.bits ? round_quantized_b : p.a.transpose_b ? round_transposed_b : round_b)(&p, block, first + group, w);
                multiply_group(&p, block, w, w->sums[group]);
            }
        FOR_DTYPE(p.a.out_dtype, D, p.a.bits ? store_sums(&p, D, 1, first, count, w) : store_sums(&p, D, 0, first, count, w))
    }
}

DS_ENTRY(int8_matmul, ds_int8_matmul_args) {
    const int64_t blocks = (args->depth + DEPTH - 1) / DEPTH;
    if (!blocks || !args->rows || !args->columns) return;
    /* `b` is rounded once for each pass, so the passes are few and even. */
    const int64_t most = ds_min(MOST_ROWS, ds_round_up(MOST_CODES / (blocks * DEPTH) + 1, GROUP));
    const int64_t passes = (args->rows + most - 1) / most, each = ds_round_up((args->rows + passes - 1) / passes, GROUP);
    threads = ds_min(threads, groups_in(args->columns));
    workspace *spaces = ds_scratch(threads * sizeof(workspace) + blocks * each / TALL * sizeof(row_tile));
    for (int64_t first = 0; spaces && first < args->rows; first += each) {
        const int64_t rows = ds_min(each, args->rows - first);
        const product p = {*args, (row_tile *)(spaces + threads), spaces, first, rows, (rows + TALL - 1) / TALL, blocks, threads};
        if (args->transpose_a) ds_parallel(round_transposed_a, &p, threads, threads);
        else ds_each_row(round_a, &p, p.tiles * TALL, args->depth, threads);
        ds_parallel(multiply, &p, threads, threads);
    }
}
