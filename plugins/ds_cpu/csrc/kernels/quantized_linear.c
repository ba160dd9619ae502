/* x times a transposed int8 or int4 weight, with each group of x rotated and rounded to 8 bits.
 *
 * Vectors run along a panel's rows, so one broadcast of x feeds many outputs and nothing is summed
 * across lanes. A group's sum is exact, so a row's result does not depend on the other rows. */
#include <stdatomic.h>

#include "bytes.h"
#include "quantized.h"

enum {
    STRANDS = 4, /* panels at a time, from far-apart places: memory serves several streams faster */
    PER_PANEL = PANEL_ROWS / LANES,
    VECTORS = STRANDS * PER_PANEL,
    TALLEST = REGISTERS / 4, /* rows of x in a tile */
};

/* How far a thread's share of the panels has been claimed. */
typedef struct {
    _Alignas(64) _Atomic int64_t claimed;
} progress;

/* At most QUANTIZED_TOKENS rows. `rounded` has x as [tile][group][row]. */
typedef struct {
    ds_quantized_args a;
    rounded_group *rounded;
    int64_t groups, threads, adds;
    progress *shares;
} product;

/* Of the tile that starts at `row`. The last one is padded to a power of two. */
DS_INLINE int height_at(const product *p, int64_t row) {
    const int64_t left = p->a.rows - row;
    return left > 4 ? TALLEST : left > 2 ? 4 : left;
}

DS_INLINE float largest_magnitude(const vec x[GROUP / LANES]) {
    ivec most = magnitudes(x[0]);
    for (int k = 1; k < GROUP / LANES; k++) most = larger_integers(most, magnitudes(x[k]));
    return ((vec)largest_lane(most))[0];
}

DS_INLINE int uses_dots(const product *p) { return HAS_DOTS && p->a.may_dot; }

/* Dot products take a 4-bit code as 4 * code + LIFT - 4 * zero, so that the zero point costs nothing. */
enum { LIFT = 63 };

/* A sum of dot products starts from ROUNDER's bits, so it can be read as a float with no conversion.
 * Without its last two bits, the scale times ROUNDER is exact, and can be taken away again. */
DS_INLINE void prepare_for_dots(int bits, float sum, rounded_group *out) {
    const int32_t offset = bits == 4 ? LIFT : 128 * DOTS_ARE_UNSIGNED;
    out->start = ((ivec)splat(ROUNDER - offset * sum))[0];
    out->scale = ((vec)((ivec)splat(out->scale) & ~3))[0] * (bits == 4 ? 0.25f : 1);
    out->shift = -ROUNDER * out->scale;
}

DS_INLINE void round_group(const product *p, vec x[GROUP / LANES], rounded_group *out) {
    rotate_group(x);
    const float most = largest_magnitude(x), safe = most < 0x1p-100f ? 0x1p-100f : most;
    const float inverse = 127 / safe;
    vec sums = {0};
    for (int k = 0; k < GROUP / LANES; k++) {
        vec shifted = x[k] * inverse + ROUNDER;
        bvec codes = low_bytes((ivec)shifted);
        memcpy((char *)out->codes + k * LANES, &codes, LANES);
        sums += shifted - ROUNDER;
    }
    const float sum = out->shift = lane_sum(sums);
    out->scale = sum == sum ? safe * (1.0f / 127) : NAN; /* an infinity times 0 was a NaN */
    if (uses_dots(p)) prepare_for_dots(p->a.bits, sum, out);
}

static __attribute__((noinline)) void round_last_group(const product *p, const void *row, int dtype,
                                                       int64_t at, rounded_group *out) {
    const int64_t inputs = p->a.inputs;
    vec x[GROUP / LANES] = {0};
    for (int k = 0; at < inputs; k++, at += LANES) x[k] = load(row, dtype, at, ds_min(LANES, inputs - at));
    round_group(p, x, out);
}

DS_INLINE void round_row(const product *p, int dtype, int64_t row) {
    const int64_t first = row - row % TALLEST, height = height_at(p, first), inputs = p->a.inputs;
    const char *source = p->a.x + ds_min(row, p->a.rows - 1) * inputs * ds_element_size(dtype);
    rounded_group *out = p->rounded + first * p->groups + row % TALLEST;
    int64_t at = 0;
    for (; at + GROUP <= inputs; at += GROUP, out += height) {
        vec x[GROUP / LANES];
        for (int k = 0; k < GROUP / LANES; k++) x[k] = load(source, dtype, at + k * LANES, LANES);
        round_group(p, x, out);
    }
    if (at < inputs) round_last_group(p, source, dtype, at, out);
}

static void round_rows(const void *context, int64_t row, int64_t end) {
    const product p = *(const product *)context;
    for (; row < end; row++) FOR_DTYPE(p.a.dtype, D, round_row(&p, D, row))
}

/* Adds four columns. Without dot products, a whole group of 4-bit products fits in 16 bits. */
DS_INLINE ivec add_columns(int bits, int dots, ivec sums, uvec codes, ivec x) {
    if (dots) sums = add_dots(sums, codes, x);
    else if (bits == 4) sums = (ivec)((svec)sums + nibble_pairs(codes, x));
    else sums += add_halves(signed_pairs(codes, x));
    return kept_in_order(sums);
}

/* Hardware prefetchers stop at each 4 KiB page. These distances were the best of those measured: a
 * tall tile reads fewer streams, so each must run further ahead. A Zen 4 reads memory up to a third
 * faster into L2, but tall tiles lose as much if their weights are not in L1. */
DS_INLINE void fetch_group(int bits, int height, const uint8_t *codes, const uint16_t *scales) {
    const int distance = height > 2 ? 2560 : 1024;
    if (height <= (LANES == 16 ? 2 : 1) && ds_is_amd) {
        for (int line = 0; line < bits; line++) __builtin_prefetch(codes + line * LINE + distance, 0, 2);
        __builtin_prefetch((const char *)scales + distance / 4, 0, 2);
    } else {
        for (int line = 0; line < bits; line++) __builtin_prefetch(codes + line * LINE + distance);
        __builtin_prefetch((const char *)scales + distance / 4);
    }
}

DS_INLINE uvec load_weights(int bits, int dots, const uint8_t *at, int is_high, uvec word) {
    const uvec codes = (uvec)load(at, DS_F32, 0, LANES);
    if (bits == 8) return dots && DOTS_ARE_UNSIGNED ? codes : codes ^ 0x80808080;
    if (!dots) return (is_high ? codes >> 4 : codes) & 0x0f0f0f0f;
    return ((is_high ? codes >> 2 : codes << 2) & 0x3c3c3c3c) + (~word & LIFT) * 0x01010101;
}

DS_INLINE vec add_group(int bits, int dots, vec total, ivec sums, const rounded_group *x, uvec word) {
    if (dots) return fused(fused((vec)sums, splat(x->scale), splat(x->shift)), scale_of(bits, word), total);
    vec dot = to_floats(bits == 4 ? add_halves((svec)sums) : sums);
    if (bits == 4) dot = fused(-zero_of(bits, word), splat(x->shift), dot);
    return fused(dot, scale_of(bits, word) * x->scale, total);
}

/* `height` rows of x, times `width` vectors of outputs, which lie in `panels` from vector `first`. */
DS_INLINE void multiply_tile(const product *p, int bits, int dots, int height, int width,
                             int64_t row, const int64_t *panels, int first, vec out[][VECTORS]) {
    const int64_t groups = p->groups;
    const rounded_group *x = p->rounded + row * groups;
    /* Each tile of rows fetches a part of the next panel, while this one is in the cache. */
    const int64_t upcoming = (groups * bits + row / TALLEST % bits) * LINE;
    const uint8_t *codes[VECTORS];
    const uint16_t *scales[VECTORS];
    vec totals[TALLEST][VECTORS];
    for (int n = 0; n < width; n++) {
        const int64_t start = panels[first / PER_PANEL + n / PER_PANEL] * groups;
        const int64_t lane = (width < PER_PANEL ? first % PER_PANEL : 0) * LANES + n % PER_PANEL * LANES;
        codes[n] = p->a.codes + start * bits * LINE + lane * 4;
        scales[n] = p->a.scales + start * PANEL_ROWS + lane;
        for (int m = 0; m < height; m++) totals[m][n] = splat(0);
    }
    for (int64_t group = 0; group < groups; group++, x += height) {
        ivec sums[TALLEST][VECTORS];
        uvec words[VECTORS];
        UNROLLED for (int n = 0; n < width; n++) {
            const uint8_t *own = codes[n] + group * bits * LINE;
            if (n % PER_PANEL == 0) fetch_group(bits, height, own, scales[n] + group * PANEL_ROWS);
            if (n % PER_PANEL == 0 && height == TALLEST) __builtin_prefetch(own + (row ? upcoming : 0), 0, 2);
            hvec stored;
            memcpy(&stored, scales[n] + group * PANEL_ROWS, sizeof stored);
            words[n] = extend(stored);
            UNROLLED for (int m = 0; m < height; m++) sums[m][n] = (ivec){0} + (dots ? x[m].start : 0);
        }
        UNROLLED for (int step = 0; step < 8; step++) {
            const int line = bits == 8 ? step : step / 2, is_high = bits == 4 && step % 2;
            uvec weights[VECTORS];
            UNROLLED for (int n = 0; n < width; n++)
                weights[n] = load_weights(bits, dots, codes[n] + (group * bits + line) * LINE, is_high, words[n]);
            UNROLLED for (int m = 0; m < height; m++) {
                ivec four = (ivec){0} + x[m].codes[line + 4 * is_high];
                UNROLLED for (int n = 0; n < width; n++)
                    sums[m][n] = add_columns(bits, dots, sums[m][n], weights[n], four);
            }
        }
        UNROLLED for (int m = 0; m < height; m++)
            UNROLLED for (int n = 0; n < width; n++)
                totals[m][n] = add_group(bits, dots, totals[m][n], sums[m][n], &x[m], words[n]);
    }
    for (int m = 0; m < height; m++)
        for (int n = 0; n < width; n++) out[m][first + n] = totals[m][n];
}

DS_INLINE void multiply_strands(const product *p, int bits, int dots, int height, int64_t row,
                                const int64_t *panels, int strands, vec out[][VECTORS]) {
    const int width = ds_min(VECTORS, 2 * TALLEST / height);
#pragma GCC unroll 1
    for (int first = 0; first < strands * PER_PANEL; first += width)
        multiply_tile(p, bits, dots, height, width, row, panels, first, out);
}

DS_INLINE void multiply_rows(const product *p, int bits, int dots, int64_t row, const int64_t *panels,
                             int strands, vec out[][VECTORS]) {
    switch (height_at(p, row)) {
    case 1: multiply_strands(p, bits, dots, 1, row, panels, strands, out); break;
    case 2: multiply_strands(p, bits, dots, 2, row, panels, strands, out); break;
    case TALLEST: multiply_strands(p, bits, dots, TALLEST, row, panels, strands, out); break;
    default: if (TALLEST > 4) multiply_strands(p, bits, dots, 4, row, panels, strands, out);
    }
}

DS_INLINE void put(const product *p, int64_t at, int64_t count, vec x) {
    store(p->a.out, p->a.out_dtype, at, count, p->adds ? x + load(p->a.out, p->a.out_dtype, at, count) : x);
}

static __attribute__((noinline)) void store_tile(const product *p, int64_t row, const int64_t *panels,
                                                 int strands, vec out[][VECTORS]) {
    const ds_quantized_args *a = &p->a;
    for (int64_t m = 0; m < ds_min(TALLEST, a->rows - row); m++)
        for (int n = 0; n < strands * PER_PANEL; n++) {
            const int64_t output = panels[n / PER_PANEL] * PANEL_ROWS + n % PER_PANEL * LANES;
            const int64_t at = (row + m) * a->outputs + output, left = a->outputs - output;
            if (left >= LANES) put(p, at, LANES, out[m][n]);
            else if (left > 0) put(p, at, left, out[m][n]);
        }
}

static void multiply_share(const product p, int64_t share) {
    const int64_t count = panels_in(p.a.outputs), begin = count * share / p.threads, end = count * (share + 1) / p.threads;
    const int64_t gap = (end - begin + STRANDS - 1) / STRANDS;
    const int dots = uses_dots(&p);
    for (int64_t first; (first = begin + atomic_fetch_add(&p.shares[share].claimed, 1)) < begin + gap;) {
        const int strands = (end - first + gap - 1) / gap;
        int64_t panels[STRANDS]; /* any beyond `strands` repeat the last, and are dropped */
        for (int k = 0; k < STRANDS; k++) panels[k] = first + ds_min(k, strands - 1) * gap;
        for (int64_t row = 0; row < p.a.rows; row += TALLEST) {
            vec out[TALLEST][VECTORS];
            for (int64_t m = row; p.adds && m < row + TALLEST; m++)
                for (int k = 0; k < STRANDS; k++)
                    __builtin_prefetch(p.a.out + (m * p.a.outputs + panels[k] * PANEL_ROWS) * ds_element_size(p.a.out_dtype), 1);
            if (p.a.bits == 8 && dots) multiply_rows(&p, 8, 1, row, panels, strands, out);
            else if (p.a.bits == 8) multiply_rows(&p, 8, 0, row, panels, strands, out);
            else if (dots) multiply_rows(&p, 4, 1, row, panels, strands, out);
            else multiply_rows(&p, 4, 0, row, panels, strands, out);
            store_tile(&p, row, panels, strands, out);
        }
    }
}

/* Threads seldom get memory equally fast, so one that has finished its share helps with the next. */
static void multiply(const void *context, int64_t share, int64_t end) {
    const product *p = context;
    if (share == end) return;
    for (; share <= end; share++) multiply_share(*p, share % p->threads);
}

/* Products of one x, which is rounded once for them all. */
static void run_products(const ds_quantized_args *each, int count, int adds, void *scratch, int64_t threads) {
    for (int64_t row = 0; row < each->rows; row += QUANTIZED_TOKENS)
        for (const ds_quantized_args *args = each; args < each + count; args++) {
            progress shares[threads];
            for (int64_t k = 0; k < threads; k++) atomic_init(&shares[k].claimed, 0);
            product p = {*args, scratch, groups_in(args->inputs), threads, adds, shares};
            p.a.rows = ds_min(QUANTIZED_TOKENS, args->rows - row);
            p.a.x += row * args->inputs * ds_element_size(args->dtype);
            p.a.out += row * args->outputs * ds_element_size(args->out_dtype);
            const int64_t last = (p.a.rows - 1) / TALLEST * TALLEST;
            if (args == each) ds_each_row(round_rows, &p, last + height_at(&p, last), 4 * args->inputs, threads);
            ds_parallel(multiply, &p, threads, threads);
        }
}

void DS_IN_VARIANT(quantized_product)(const ds_quantized_args *args, void *scratch, int64_t threads) {
    run_products(args, 1, 0, scratch, threads);
}

DS_STRUCT(ds_add_linear_args,
    const char *x;
    const uint8_t *codes, *codes2, *codes3;
    const uint16_t *scales, *scales2, *scales3;
    char *out, *out2, *out3;
    int64_t dtype, bits, may_dot, rows, outputs, outputs2, outputs3, inputs;
);

DS_ENTRY(add_linear, ds_add_linear_args) {
    const ds_quantized_args first = {args->x, args->codes, args->scales, args->out, args->dtype, args->dtype,
                                     args->bits, args->may_dot, args->rows, args->outputs, args->inputs};
    ds_quantized_args each[] = {first, first, first};
    each[1].codes = args->codes2, each[1].scales = args->scales2, each[1].out = args->out2, each[1].outputs = args->outputs2;
    each[2].codes = args->codes3, each[2].scales = args->scales3, each[2].out = args->out3, each[2].outputs = args->outputs3;
    void *scratch = ds_scratch(quantized_scratch_bytes(args->rows, args->inputs));
    if (scratch) run_products(each, args->outputs3 ? 3 : args->outputs2 ? 2 : 1, 1, scratch, threads);
}

DS_ENTRY(quantized_linear, ds_quantized_args) {
    void *scratch = ds_scratch(quantized_scratch_bytes(args->rows, args->inputs));
    if (scratch) DS_IN_VARIANT(quantized_product)(args, scratch, threads);
}
