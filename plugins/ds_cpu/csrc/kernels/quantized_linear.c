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
    int64_t groups, threads;
    progress *shares;
} product;

/* Of the tile that starts at `row`. The last one is padded to a power of two. */
DS_INLINE int height_at(const product *p, int64_t row) {
    const int64_t left = p->a.rows - row;
    return left > 4 ? TALLEST : left > 2 ? 4 : left;
}

/* Magnitudes are ordered as their bits are, with a NaN above them all. */
DS_INLINE float largest_magnitude(const vec x[GROUP / LANES]) {
    ivec most = (ivec)x[0] & INT32_MAX;
    for (int k = 1; k < GROUP / LANES; k++) most = larger_integers(most, (ivec)x[k] & INT32_MAX);
    for (int width = LANES; width > 1; width /= 2)
        most = larger_integers((ivec)zip((vec)most, (vec)most, 0), (ivec)zip((vec)most, (vec)most, 1));
    return ((vec)most)[0];
}

DS_INLINE void round_group(vec x[GROUP / LANES], rounded_group *out) {
    rotate_group(x);
    const float most = largest_magnitude(x), safe = most < 0x1p-100f ? 0x1p-100f : most;
    const float inverse = 127 / safe;
    vec sum = {0};
    for (int k = 0; k < GROUP / LANES; k++) {
        vec shifted = x[k] * inverse + ROUNDER;
        bvec codes = low_bytes((ivec)shifted);
        memcpy((char *)out->codes + k * LANES, &codes, LANES);
        sum += shifted - ROUNDER;
    }
    out->sum = lane_sum(sum);
    out->scale = out->sum == out->sum ? safe * (1.0f / 127) : NAN; /* an infinity times 0 was a NaN */
}

static __attribute__((noinline)) void round_last_group(const void *row, int dtype, int64_t at,
                                                       int64_t inputs, rounded_group *out) {
    vec x[GROUP / LANES] = {0};
    for (int k = 0; at < inputs; k++, at += LANES) x[k] = load(row, dtype, at, ds_min(LANES, inputs - at));
    round_group(x, out);
}

DS_INLINE void round_row(const product *p, int dtype, int64_t row) {
    const int64_t first = row - row % TALLEST, height = height_at(p, first), inputs = p->a.inputs;
    const char *source = p->a.x + ds_min(row, p->a.rows - 1) * inputs * ds_element_size(dtype);
    rounded_group *out = p->rounded + first * p->groups + row % TALLEST;
    int64_t at = 0;
    for (; at + GROUP <= inputs; at += GROUP, out += height) {
        vec x[GROUP / LANES];
        for (int k = 0; k < GROUP / LANES; k++) x[k] = load(source, dtype, at + k * LANES, LANES);
        round_group(x, out);
    }
    if (at < inputs) round_last_group(source, dtype, at, inputs, out);
}

static void round_rows(const void *context, int64_t row, int64_t end) {
    const product p = *(const product *)context;
    for (; row < end; row++) FOR_DTYPE(p.a.dtype, D, round_row(&p, D, row))
}

DS_INLINE uvec load_codes(const uint8_t *at) { return (uvec)load(at, DS_F32, 0, LANES); }

/* Adds four columns. Without dot products, a whole group of 4-bit products fits in 16 bits. */
DS_INLINE ivec add_columns(int bits, int dots, ivec sums, uvec codes, ivec x) {
    if (dots) sums = add_dots(sums, codes, x);
    else if (bits == 4) sums = (ivec)((svec)sums + nibble_pairs(codes, x));
    else sums += add_halves(signed_pairs(codes, x));
    return kept_in_order(sums);
}

/* Hardware prefetchers stop at each 4 KiB page. This distance was the best of those measured. */
DS_INLINE void fetch_group(int bits, int into_l2, const uint8_t *codes, const uint16_t *scales) {
    if (into_l2) {
        for (int line = 0; line < bits; line++) __builtin_prefetch(codes + line * LINE + 1024, 0, 2);
        __builtin_prefetch((const char *)scales + 256, 0, 2);
    } else {
        for (int line = 0; line < bits; line++) __builtin_prefetch(codes + line * LINE + 1024);
        __builtin_prefetch((const char *)scales + 256);
    }
}

/* A Zen 4 reads memory up to a third faster into L2. Taller tiles are limited by arithmetic, and
 * lose as much if their weights are not in L1. */
DS_INLINE int fetches_into_l2(int height) { return height <= (LANES == 16 ? 4 : 1) && ds_is_amd; }

/* `height` rows of x, times `width` vectors of outputs, which lie in `panels` from vector `first`. */
DS_INLINE void multiply_tile(const product *p, int bits, int dots, int height, int width,
                             const rounded_group *x, const int64_t *panels, int first,
                             vec out[][VECTORS]) {
    const int is_signed = bits == 8 && !(dots && DOTS_ARE_UNSIGNED);
    const int into_l2 = fetches_into_l2(height);
    const int64_t groups = p->groups;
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
        UNROLLED for (int n = 0; n < width; n++) {
            if (n % PER_PANEL == 0)
                fetch_group(bits, into_l2, codes[n] + group * bits * LINE, scales[n] + group * PANEL_ROWS);
            UNROLLED for (int m = 0; m < height; m++) sums[m][n] = (ivec){0};
        }
        UNROLLED for (int step = 0; step < 8; step++) {
            const int line = bits == 8 ? step : step / 2, is_high = bits == 4 && step % 2;
            uvec weights[VECTORS];
            UNROLLED for (int n = 0; n < width; n++) {
                weights[n] = load_codes(codes[n] + (group * bits + line) * LINE);
                if (bits == 4) weights[n] = (is_high ? weights[n] >> 4 : weights[n]) & 0x0f0f0f0f;
                if (is_signed) weights[n] ^= 0x80808080;
            }
            UNROLLED for (int m = 0; m < height; m++) {
                ivec four = (ivec){0} + x[m].codes[line + 4 * is_high];
                UNROLLED for (int n = 0; n < width; n++)
                    sums[m][n] = add_columns(bits, dots, sums[m][n], weights[n], four);
            }
        }
        UNROLLED for (int n = 0; n < width; n++) {
            hvec stored;
            memcpy(&stored, scales[n] + group * PANEL_ROWS, sizeof stored);
            vec scale = scale_of(bits, extend(stored)), minus_zero = -zero_of(bits, extend(stored));
            UNROLLED for (int m = 0; m < height; m++) {
                vec dot = to_floats(bits == 4 && !dots ? add_halves((svec)sums[m][n]) : sums[m][n]);
                if (!is_signed) dot = fused(minus_zero, splat(x[m].sum), dot);
                totals[m][n] = fused(dot, scale * x[m].scale, totals[m][n]);
            }
        }
    }
    for (int m = 0; m < height; m++)
        for (int n = 0; n < width; n++) out[m][first + n] = totals[m][n];
}

DS_INLINE void multiply_strands(const product *p, int bits, int dots, int height, int64_t row,
                                const int64_t *panels, int strands, vec out[][VECTORS]) {
    const int width = ds_min(VECTORS, 2 * TALLEST / height);
#pragma GCC unroll 1
    for (int first = 0; first < strands * PER_PANEL; first += width)
        multiply_tile(p, bits, dots, height, width, p->rounded + row * p->groups, panels, first, out);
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

static __attribute__((noinline)) void store_tile(const product *p, int64_t row, const int64_t *panels,
                                                 int strands, vec out[][VECTORS]) {
    const ds_quantized_args *a = &p->a;
    for (int64_t m = 0; m < ds_min(TALLEST, a->rows - row); m++)
        for (int n = 0; n < strands * PER_PANEL; n++) {
            const int64_t output = panels[n / PER_PANEL] * PANEL_ROWS + n % PER_PANEL * LANES;
            const int64_t at = (row + m) * a->outputs + output, left = a->outputs - output;
            if (left >= LANES) store(a->out, a->out_dtype, at, LANES, out[m][n]);
            else if (left > 0) store(a->out, a->out_dtype, at, left, out[m][n]);
        }
}

static void multiply_share(const product p, int64_t share) {
    const int64_t count = panels_in(p.a.outputs), begin = count * share / p.threads, end = count * (share + 1) / p.threads;
    const int64_t gap = (end - begin + STRANDS - 1) / STRANDS;
    const int dots = HAS_DOTS && p.a.may_dot;
    for (int64_t first; (first = begin + atomic_fetch_add(&p.shares[share].claimed, 1)) < begin + gap;) {
        const int strands = (end - first + gap - 1) / gap;
        int64_t panels[STRANDS]; /* any beyond `strands` repeat the last, and are dropped */
        for (int k = 0; k < STRANDS; k++) panels[k] = first + ds_min(k, strands - 1) * gap;
        for (int64_t row = 0; row < p.a.rows; row += TALLEST) {
            vec out[TALLEST][VECTORS];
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

void DS_IN_VARIANT(quantized_product)(const ds_quantized_args *args, void *scratch, int64_t threads) {
    for (int64_t row = 0; row < args->rows; row += QUANTIZED_TOKENS) {
        progress shares[threads];
        for (int64_t k = 0; k < threads; k++) atomic_init(&shares[k].claimed, 0);
        product p = {*args, scratch, groups_in(args->inputs), threads, shares};
        p.a.rows = ds_min(QUANTIZED_TOKENS, args->rows - row);
        p.a.x += row * args->inputs * ds_element_size(args->dtype);
        p.a.out += row * args->outputs * ds_element_size(args->out_dtype);
        const int64_t last = (p.a.rows - 1) / TALLEST * TALLEST;
        ds_each_row(round_rows, &p, last + height_at(&p, last), 4 * args->inputs, threads);
        ds_parallel(multiply, &p, threads, threads);
    }
}

DS_ENTRY(quantized_linear, ds_quantized_args) {
    void *scratch = ds_scratch(quantized_scratch_bytes(args->rows, args->inputs));
    if (scratch) DS_IN_VARIANT(quantized_product)(args, scratch, threads);
}
