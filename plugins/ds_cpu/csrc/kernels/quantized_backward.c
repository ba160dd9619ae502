/* The gradient of a quantized product's input: grad times an int8 or int4 weight, in integers.
 *
 * The sum runs over the weight's rows, across which its scales change. So a tile of it at a time is
 * decoded, rotated along those rows, and rounded again with one scale for each column. The gradient
 * is rotated in the same way. No more of the weight than a tile is ever held twice. */
#include "bytes.h"
#include "quantized.h"

enum {
    TURN = 64,              /* outputs that are rotated together */
    DEPTH = 512,            /* outputs that share a scale */
    TALL = REGISTERS / 4,   /* tokens in a tile of sums */
    WIDE = 2,               /* vectors across it */
    PER_GROUP = GROUP / LANES,
    STRIP = 4,              /* groups whose sums a thread holds at once */
    MOST_TOKENS = 768,
    MOST_CODES = 16 << 20,  /* of the rounded gradient, in bytes */
};

DS_STRUCT(ds_backward_args,
    const char *grad;
    const uint8_t *codes;
    const uint16_t *scales;
    char *grad_x;
    int64_t dtype, grad_x_dtype, bits, may_dot, rows, outputs, inputs;
);

/* DEPTH outputs of the gradients of TALL tokens */
typedef struct {
    _Alignas(64) int32_t codes[TALL][DEPTH / 4];
    int32_t starts[TALL]; /* of the sums; they take away what the weights' offset adds */
    float scales[TALL];
} gradient_tile;

typedef struct {
    vec decoded[DEPTH];
    uvec weights[PER_GROUP / WIDE][DEPTH / 4][WIDE]; /* a lane has four rows of one column */
    vec scales[PER_GROUP];
    uint8_t bytes[DEPTH][GROUP];
    float factors[DEPTH], shifts[DEPTH];
    vec sums[STRIP][MOST_TOKENS][PER_GROUP];
} workspace;

typedef struct {
    ds_backward_args a;
    gradient_tile *gradients; /* as [block of outputs][tile] */
    workspace *spaces;
    int64_t tiles, blocks, threads;
} product;

DS_INLINE int uses_dots(const product *p) { return HAS_DOTS && p->a.may_dot; }

/* Without dot products, a pair of products must fit in 16 bits, so weights have 7. */
DS_INLINE int largest_code(const product *p) { return uses_dots(p) ? 127 : 63; }
DS_INLINE int code_offset(const product *p) { return uses_dots(p) ? 128 * DOTS_ARE_UNSIGNED : 64; }

DS_INLINE int64_t depth_of(const product *p, int64_t block) {
    return ds_min(DEPTH, ds_round_up(p->a.outputs, TURN) - block * DEPTH);
}

/* From magnitudes' bits. It is a NaN if they were not all finite. */
DS_INLINE vec step_for(ivec most, int largest) {
    const vec size = (vec)larger_integers(most, (ivec)splat(0x1p-100f));
    return size * (1.0f / largest) + (size - size);
}

DS_INLINE void round_gradient(const product *p, int dtype, int64_t row, int64_t block) {
    gradient_tile *tile = p->gradients + block * p->tiles + row / TALL;
    const int64_t depth = depth_of(p, block), left = p->a.outputs - block * DEPTH;
    const int64_t start = ds_min(row, p->a.rows - 1) * p->a.outputs + block * DEPTH;
    vec turned[DEPTH / LANES], total = {0};
    ivec most = {0};
    for (int64_t at = 0; at < depth; at += TURN) {
        vec x[2 * PER_GROUP];
        if (at + TURN <= left)
            UNROLLED for (int k = 0; k < 2 * PER_GROUP; k++) x[k] = load(p->a.grad, dtype, start + at + k * LANES, LANES);
        else
            for (int64_t k = 0, from = at; k < 2 * PER_GROUP; k++, from += LANES)
                x[k] = from < left ? load(p->a.grad, dtype, start + from, ds_min(LANES, left - from)) : splat(0);
        rotate_group(x), rotate_group(x + PER_GROUP);
        UNROLLED for (int k = 0; k < PER_GROUP; k++) {
            const vec sum = x[k] + x[PER_GROUP + k], difference = x[k] - x[PER_GROUP + k];
            turned[at / LANES + k] = sum, turned[at / LANES + PER_GROUP + k] = difference;
            most = larger_integers(most, larger_integers(magnitudes(sum), magnitudes(difference)));
        }
    }
    const vec step = step_for(largest_lane(most), 127), inverse = splat(1 / step[0]);
    for (int64_t at = 0; at < depth; at += LANES) {
        const vec shifted = fused(turned[at / LANES], inverse, splat(ROUNDER));
        const bvec codes = low_bytes((ivec)shifted);
        memcpy((char *)tile->codes[row % TALL] + at, &codes, LANES);
        total += shifted - ROUNDER;
    }
    tile->scales[row % TALL] = step[0] / TURN;
    tile->starts[row % TALL] = step[0] == step[0] ? -code_offset(p) * (int32_t)lane_sum(total) : 0;
}

static void round_gradients(const void *context, int64_t row, int64_t end) {
    const product p = *(const product *)context;
    for (; row < end; row++)
        for (int64_t block = 0; block < p.blocks; block++) FOR_DTYPE(p.a.dtype, D, round_gradient(&p, D, row, block))
}

/* One group of one panel, as rows of bytes. */
DS_INLINE void unpack_panel(const product *p, int bits, int64_t index, int64_t row, workspace *w) {
    enum { PER_LINE = PANEL_ROWS / LANES, COUNT = 8 * PER_LINE };
    const uint8_t *codes = p->a.codes + index * bits * LINE;
    const uint16_t *scales = p->a.scales + index * PANEL_ROWS;
    for (int line = 0; line < bits; line++) __builtin_prefetch(codes + (bits + line) * LINE, 0, 2);
    __builtin_prefetch(scales + 2 * PANEL_ROWS, 0, 2);
    vec words[COUNT], next[COUNT];
    UNROLLED for (int k = 0; k < bits * PER_LINE; k++) {
        const uvec stored = (uvec)load(codes, DS_F32, k * LANES, LANES);
        words[k] = (vec)(bits == 8 ? stored : stored & 0x0f0f0f0f);
        if (bits == 4) words[COUNT / 2 + k] = (vec)(stored >> 4 & 0x0f0f0f0f);
    }
    UNROLLED for (int round = 0; round < 3; round++) { /* from [line][row] to [row][line] */
        UNROLLED for (int k = 0; k < COUNT; k++) next[k] = zip(words[k / 2], words[COUNT / 2 + k / 2], k % 2);
        UNROLLED for (int k = 0; k < COUNT; k++) words[k] = next[k];
    }
    UNROLLED for (int k = 0; k < COUNT; k++) store(w->bytes[row], DS_F32, k * LANES, LANES, words[k]);
    for (int k = 0; k < PANEL_ROWS; k += LANES) {
        hvec stored;
        memcpy(&stored, scales + k, sizeof stored);
        const vec scale = scale_of(bits, extend(stored));
        store(w->factors, DS_F32, row + k, LANES, scale);
        store(w->shifts, DS_F32, row + k, LANES, -scale * zero_of(bits, extend(stored)));
    }
}

DS_INLINE void rotate_eight(vec x[8]) {
    UNROLLED for (int gap = 1; gap < 8; gap *= 2)
        UNROLLED for (int k = 0; k < 8; k++)
            if (!(k & gap)) {
                const vec first = x[k], second = x[k + gap];
                x[k] = first + second, x[k + gap] = first - second;
            }
}

/* One vector of the group's columns. The Hadamard matrix of 64 is that of 8, twice over. */
DS_INLINE void round_columns(const product *p, int64_t depth, int part, workspace *w) {
    ivec most = {0};
    for (int64_t first = 0; first < depth; first += TURN) {
        vec x[8];
        for (int64_t row = first; row < first + TURN; row += 8) {
            UNROLLED for (int k = 0; k < 8; k++) {
                const vec codes = to_floats(from_bytes(w->bytes[row + k] + part * LANES));
                x[k] = fused(codes, splat(w->factors[row + k]), splat(w->shifts[row + k]));
            }
            rotate_eight(x);
            UNROLLED for (int k = 0; k < 8; k++) w->decoded[row + k] = x[k];
        }
        for (int64_t row = first; row < first + 8; row++) {
            UNROLLED for (int k = 0; k < 8; k++) x[k] = w->decoded[row + 8 * k];
            rotate_eight(x);
            UNROLLED for (int k = 0; k < 8; k++) most = larger_integers(most, magnitudes(w->decoded[row + 8 * k] = x[k]));
        }
    }
    const vec inverse = 1 / (w->scales[part] = step_for(most, largest_code(p)));
    const vec rounder = splat(ROUNDER + code_offset(p));
    for (int64_t row = 0; row < depth; row += 4) {
        uvec four = {0};
        UNROLLED for (int k = 0; k < 4; k++) four |= ((uvec)fused(w->decoded[row + k], inverse, rounder) & 0xff) << 8 * k;
        w->weights[part / WIDE][row / 4][part % WIDE] = four;
    }
}

static __attribute__((noinline)) void round_weights(const product *p, int64_t block, int64_t group, workspace *w) {
    const int64_t depth = depth_of(p, block), groups = groups_in(p->a.inputs);
    for (int64_t row = 0; row < depth; row += PANEL_ROWS) {
        const int64_t panel = (block * DEPTH + row) / PANEL_ROWS;
        if (panel >= panels_in(p->a.outputs))
            for (int k = 0; k < PANEL_ROWS; k++) w->factors[row + k] = w->shifts[row + k] = 0;
        else if (p->a.bits == 8) unpack_panel(p, 8, panel * groups + group, row, w);
        else unpack_panel(p, 4, panel * groups + group, row, w);
    }
    for (int part = 0; part < PER_GROUP; part++) round_columns(p, depth, part, w);
}

DS_INLINE void multiply_tile(int dots, int64_t depth, const gradient_tile *tile, const workspace *w,
                             int first, vec out[][PER_GROUP]) {
    ivec sums[TALL][WIDE];
    UNROLLED for (int m = 0; m < TALL; m++)
        UNROLLED for (int n = 0; n < WIDE; n++) sums[m][n] = (ivec){0} + tile->starts[m];
    for (int64_t at = 0; at < depth / 4; at += 2)
        UNROLLED for (int step = 0; step < 2; step++) {
            const uvec *weights = w->weights[first / WIDE][at + step];
            if (!step && TALL > 4) __builtin_prefetch((const char *)(tile + 1) + at * 4 * TALL);
            UNROLLED for (int m = 0; m < TALL; m++) {
                const ivec four = (ivec){0} + tile->codes[m][at + step];
                UNROLLED for (int n = 0; n < WIDE; n++)
                    sums[m][n] = kept_in_order(dots ? add_dots(sums[m][n], weights[n], four)
                                                    : sums[m][n] + add_halves(nibble_pairs(weights[n], four)));
            }
        }
    UNROLLED for (int m = 0; m < TALL; m++)
        UNROLLED for (int n = 0; n < WIDE; n++)
            out[m][first + n] = fused(to_floats(sums[m][n]), w->scales[first + n] * tile->scales[m], out[m][first + n]);
}

static __attribute__((noinline)) void multiply_group(const product *p, int64_t block, const workspace *w,
                                                     vec out[][PER_GROUP]) {
    const int64_t depth = depth_of(p, block);
    for (int64_t tile = 0; tile < p->tiles; tile++)
        for (int first = 0; first < PER_GROUP; first += WIDE) {
            const gradient_tile *own = p->gradients + block * p->tiles + tile;
            if (uses_dots(p)) multiply_tile(1, depth, own, w, first, out + tile * TALL);
            else multiply_tile(0, depth, own, w, first, out + tile * TALL);
        }
}

/* The weight's own rotation is undone here. */
DS_INLINE void add_sums(const product *p, int dtype, int64_t first, int64_t count, workspace *w) {
    const ds_backward_args *a = &p->a;
    for (int64_t row = 0; row < a->rows; row++)
        for (int64_t group = 0; group < count; group++) {
            vec *x = w->sums[group][row];
            rotate_group(x);
            for (int k = 0; k < PER_GROUP; k++) {
                const int64_t column = (first + group) * GROUP + k * LANES, left = a->inputs - column;
                const int64_t at = row * a->inputs + column;
                if (left >= LANES) store(a->grad_x, dtype, at, LANES, load(a->grad_x, dtype, at, LANES) + x[k]);
                else if (left > 0) store(a->grad_x, dtype, at, left, load(a->grad_x, dtype, at, left) + x[k]);
            }
        }
}

static void multiply(const void *context, int64_t share, int64_t end) {
    const product p = *(const product *)context;
    if (share == end) return;
    const int64_t groups = groups_in(p.a.inputs), last = groups * end / p.threads;
    workspace *w = p.spaces + share;
    for (int64_t first = groups * share / p.threads; first < last; first += STRIP) {
        const int64_t count = ds_min(STRIP, last - first);
        for (int64_t group = 0; group < count; group++) memset(w->sums[group], 0, p.tiles * TALL * GROUP * sizeof(float));
        for (int64_t block = 0; block < p.blocks; block++)
            for (int64_t group = 0; group < count; group++) {
                round_weights(&p, block, first + group, w);
                multiply_group(&p, block, w, w->sums[group]);
            }
        FOR_DTYPE(p.a.grad_x_dtype, D, add_sums(&p, D, first, count, w))
    }
}

DS_ENTRY(linear_backward, ds_backward_args) {
    const int64_t blocks = (args->outputs + DEPTH - 1) / DEPTH;
    if (!blocks || !args->rows || !args->inputs) return;
    /* The weight is decoded once for each pass, so the passes are few and even. */
    const int64_t most = ds_min(MOST_TOKENS, ds_round_up(MOST_CODES / (blocks * DEPTH) + 1, 8 * TALL));
    const int64_t passes = (args->rows + most - 1) / most, tokens = ds_round_up((args->rows + passes - 1) / passes, TALL);
    threads = ds_min(threads, groups_in(args->inputs));
    workspace *spaces = ds_scratch(threads * sizeof(workspace) + blocks * tokens / TALL * sizeof(gradient_tile));
    for (int64_t row = 0; spaces && row < args->rows; row += tokens) {
        const int64_t rows = ds_min(tokens, args->rows - row);
        product p = {*args, (gradient_tile *)(spaces + threads), spaces, (rows + TALL - 1) / TALL, blocks, threads};
        p.a.rows = rows;
        p.a.grad += row * args->outputs * ds_element_size(args->dtype);
        p.a.grad_x += row * args->inputs * ds_element_size(args->grad_x_dtype);
        ds_each_row(round_gradients, &p, p.tiles * TALL, args->outputs, threads);
        ds_parallel(multiply, &p, threads, threads);
    }
}
