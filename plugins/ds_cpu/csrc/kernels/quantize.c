/* Quantizing a matrix. Each group tries several scales, and keeps the one with the least error.
 * Vectors run along the rows, so that nothing is summed across lanes. */
#include "quantized.h"

DS_STRUCT(ds_quantize_args,
    const char *weight;
    uint8_t *codes;
    uint16_t *scales;
    int64_t dtype, bits, outputs, inputs;
);

typedef struct {
    uvec word;
    vec error;
} fit;

DS_INLINE vec clamped(vec x, float low, float high) { return at_least(at_most(x, splat(high)), splat(low)); }

DS_INLINE vec code_of(int bits, vec unrounded) { return nearest(clamped(unrounded, 0, (1 << bits) - 1)); }

DS_INLINE void try_word(int bits, const vec *weights, uvec word, fit *best) {
    const vec scale = scale_of(bits, word), zero = zero_of(bits, word), inverse = 1 / scale;
    vec errors[2] = {0};
    for (int k = 0; k < GROUP; k += 2)
        for (int half = 0; half < 2; half++) {
            vec unrounded = weights[k + half] * inverse + zero, miss = code_of(bits, unrounded) - unrounded;
            errors[half] += miss * miss;
        }
    vec error = root(errors[0] + errors[1]) * scale; /* as a root, it cannot overflow */
    ivec is_better = error < best->error;
    best->word = choose_bits(is_better, word, best->word);
    best->error = choose(is_better, error, best->error);
}

/* If a weight is not finite, no error is less than the first, and the scale stays a NaN. */
DS_INLINE uvec fitted_word(int bits, const vec *weights) {
    fit best = {(uvec){0} + 0xffc0, splat(INFINITY)};
    vec low = {0}, high = {0};
    for (int k = 0; k < GROUP; k++) low = at_most(weights[k], low), high = at_least(weights[k], high);
    if (bits == 8) {
        uvec lowest = (uvec)(at_least(at_least(high, -low), splat(0x1p-100f)) / 127) >> 16;
        for (unsigned k = 0; k < 12; k++) try_word(8, weights, lowest + k, &best);
        return best.word;
    }
    for (int k = 0; k < 5; k++) {
        vec scale = clamped((high - low) * ((0.89f + 0.035f * k) / 15), 0x1p-40f, 0x1p23f);
        uvec word = ((uvec)(scale * (1 / INT4_SCALE_SHIFT)) + 0x40000) >> 13 & 0xffc0;
        vec centred = nearest(clamped(30 - 2 * (high + low) / scale_of(4, word), 1, 62));
        centred = choose(high == low, splat(32), centred); /* so that zeros stay zeros */
        for (int shift = -1; shift <= 1; shift++)
            try_word(4, weights, word | (uvec)__builtin_convertvector(centred + (float)shift, ivec), &best);
    }
    return best.word;
}

DS_INLINE void store_group(int bits, const vec *weights, uint8_t *codes, uint16_t *scales) {
    const uvec word = fitted_word(bits, weights);
    const vec inverse = 1 / scale_of(bits, word), zero = zero_of(bits, word);
    const hvec stored = shorten(word);
    memcpy(scales, &stored, sizeof stored);
    for (int line = 0; line < bits; line++) {
        uvec four = {0};
        for (int k = 4 * line, shift = 0; k < GROUP; k += 4 * bits, shift += 4)
            for (int byte = 0; byte < 4; byte++) {
                ivec code = __builtin_convertvector(code_of(bits, weights[k + byte] * inverse + zero), ivec);
                four |= (uvec)code << (8 * byte + shift);
            }
        memcpy(codes + line * LINE, &four, sizeof four);
    }
}

/* One column in each vector. Beyond the matrix there are zeros. */
static void load_group(const ds_quantize_args *a, int64_t row, int64_t column, vec *weights) {
    for (int k = 0; k < GROUP; k += LANES) {
        const int64_t count = ds_min(LANES, a->inputs - column - k);
        for (int r = 0; r < LANES; r++) {
            const int64_t at = (row + r) * a->inputs + column + k;
            if (row + r >= a->outputs || count <= 0) weights[k + r] = splat(0);
            else if (count == LANES) weights[k + r] = load(a->weight, a->dtype, at, LANES);
            else weights[k + r] = load(a->weight, a->dtype, at, count);
        }
        transpose(weights + k);
    }
}

/* Times the inverse of the Hadamard matrix. */
static void rotate(vec *weights) {
    for (int k = 0; k < GROUP; k++) weights[k] *= 1.0f / GROUP;
    for (int step = 1; step < GROUP; step *= 2)
        for (int first = 0; first < GROUP; first += 2 * step)
            for (int k = first; k < first + step; k++) {
                vec a = weights[k], b = weights[k + step];
                weights[k] = a + b, weights[k + step] = a - b;
            }
}

static void quantize_panels(const void *args, int64_t panel, int64_t end) {
    const ds_quantize_args a = *(const ds_quantize_args *)args;
    const int64_t groups = groups_in(a.inputs);
    for (int64_t block = panel * groups; block < end * groups; block++)
        for (int lane = 0; lane < PANEL_ROWS; lane += LANES) {
            vec weights[GROUP];
            load_group(&a, block / groups * PANEL_ROWS + lane, block % groups * GROUP, weights);
            rotate(weights);
            uint8_t *codes = a.codes + block * a.bits * LINE + lane * 4;
            uint16_t *scales = a.scales + block * PANEL_ROWS + lane;
            if (a.bits == 8) store_group(8, weights, codes, scales);
            else store_group(4, weights, codes, scales);
        }
}

DS_ENTRY(quantize, ds_quantize_args) {
    ds_each_row(quantize_panels, args, panels_in(args->outputs), PANEL_ROWS * args->inputs, threads);
}
