/* An AdamW step on 8-bit state, in the format that docs/lean-adamw.md describes.
 *
 * A tile is LANES groups, so that what each group needs once is computed for all in one vector.
 * Its moments wait in the cache, as floats, until their groups' ranges are known. */
#include "adam.h"
#include "bytes.h"
#include "maths.h"
#include "narrow.h"
#include "spans.h"

enum { GROUP = 32, VECTORS = GROUP / LANES, TILE = LANES * GROUP };
enum { LOWEST_EXPONENT = 127 - 40, ROUNDS_TO_INFINITY = 0x7f7f8000 };
#define SMALLEST_SQUARE 0x1p-125f

DS_STRUCT(ds_lean_args,
    ds_tensors all;
    char *const *params, *const *grads;
    int8_t *const *remainders, *const *exp_avg_codes;
    uint8_t *const *exp_avg_sq_codes;
    uint32_t *const *scales;
    float *const *steps;
    int64_t param_dtype, grad_dtype;
    ds_adam_config config;
);

/* One parameter. `remainder` is null for float32. */
typedef struct {
    void *param;
    const void *grad;
    int8_t *remainder, *exp_avg_code;
    uint8_t *exp_avg_sq_code;
    uint32_t *scale;
} lean_tensors;

/* What is added before rounding down, for each place in a group. */
typedef struct {
    ivec exp_avg[VECTORS], exp_avg_sq[VECTORS], weight[VECTORS];
} rounding_noise;

typedef struct {
    vec exp_avg[LANES][VECTORS], exp_avg_sq[LANES][VECTORS];
    vec lowest[LANES], highest[LANES], largest[LANES]; /* each group's, before lanes are merged */
} tile;

static void make_noise(rounding_noise *noise, float step) {
    for (int k = 0; k < VECTORS; k++) {
        uvec counts = (uint32_t)step + 1000003 * (uvec)(lane_numbers() + k * LANES);
        noise->exp_avg[k] = (ivec)(counts * 0x6a09e667 >> 16);
        noise->exp_avg_sq[k] = (ivec)(counts * 0x9e3779b9 >> 9);
        noise->weight[k] = (ivec)(counts * 0xbb67ae85 >> 24);
    }
}

/* Lane i of the result is the highest, or the lowest, of x[i]. It overwrites x. */
DS_INLINE vec lane_extremes(vec x[LANES], int highest) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int k = 0; k < half; k++) {
            vec a = zip(x[k], x[k + half], 0), b = zip(x[k], x[k + half], 1);
            x[k] = highest ? at_least(a, b) : at_most(a, b);
        }
    return x[0];
}

DS_INLINE vec load_weight(lean_tensors t, int dtype, int64_t at) {
    vec weight = load(t.param, dtype, at, LANES);
    if (dtype == DS_F32) return weight;
    ivec joined = (ivec)((uvec)weight + ((uvec)load_signed_bytes(t.remainder + at) << 8));
    /* A zero or an infinity that the user has written takes no remainder. */
    return choose((joined & 0x7fffffff) < ROUNDS_TO_INFINITY, (vec)joined, weight);
}

DS_INLINE void store_weights(lean_tensors t, int dtype, int64_t at, const vec weights[VECTORS],
                             const rounding_noise *noise) {
    if (dtype == DS_F32) {
        memcpy((float *)t.param + at, weights, GROUP * sizeof(float));
        return;
    }
    ivec halves[VECTORS], remainders[VECTORS];
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        /* Only a NaN can have bits that would carry into the sign. */
        uvec bits = (uvec)choose(weights[k] != weights[k], splat(NAN), weights[k]) + (uvec)noise->weight[k];
        halves[k] = (ivec)((bits + 0x8000) >> 16);
        remainders[k] = (ivec)(bits >> 8 & 0xff);
    }
    store_32_halves((uint16_t *)t.param + at, halves);
    store_32_bytes(t.remainder + at, remainders, 0);
}

/* Decodes and steps one group, stores its weights, and leaves its moments in the tile. */
DS_INLINE void step_group(lean_tensors t, ds_adam_scalars s, const rounding_noise *noise, int param_dtype,
                          int grad_dtype, int64_t start, tile *restrict out, int group) {
    uvec word = (uvec){0} + t.scale[start / GROUP], shift = word >> 8 & 0xff;
    uvec base = (word & 0xffff0000) - (((uvec){0} + 1) << shift);
    vec gap = (vec)((word & 0xff) << 23), lowest = splat(INFINITY), highest = splat(0), weights[VECTORS];
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        int64_t at = start + k * LANES;
        uvec code = load_bytes(t.exp_avg_sq_code + at), bits = (base + (code << shift)) & ~(uvec)(code == 0);
        vec unit = (vec)(((bits >> 24) + 64) << 23);
        vec exp_avg = __builtin_convertvector(load_signed_bytes(t.exp_avg_code + at), vec) * gap * unit;
        vec grad = load(t.grad, grad_dtype, at, LANES) * s.grad_factor;
        exp_avg = exp_avg * s.beta1 + grad * s.rest1;
        vec exp_avg_sq = (vec)bits * s.beta2 + grad * s.rest2 * grad;
        weights[k] = load_weight(t, param_dtype, at) * s.keep -
            exp_avg * s.step_size / (root(exp_avg_sq) * s.bias_correction2_rsqrt + s.eps);

        exp_avg_sq = at_most(exp_avg_sq, splat(INFINITY));
        ivec is_kept = exp_avg_sq >= SMALLEST_SQUARE;
        out->exp_avg[group][k] = (vec)((ivec)exp_avg & is_kept & (exp_avg_sq < INFINITY));
        out->exp_avg_sq[group][k] = exp_avg_sq = (vec)((ivec)exp_avg_sq & is_kept);
        lowest = at_most(lowest, choose(is_kept, exp_avg_sq, splat(INFINITY)));
        highest = at_least(highest, exp_avg_sq);
    }
    store_weights(t, param_dtype, start, weights, noise);
    out->lowest[group] = lowest, out->highest[group] = highest;
}

/* Stores a group's second moments, and divides its first ones by their units. */
DS_INLINE void encode_squares(uint8_t *codes, const rounding_noise *noise, int32_t group_shift,
                              int32_t group_base, tile *restrict in, int group) {
    ivec shift = (ivec){0} + group_shift, base = (ivec){0} + group_base, found[VECTORS];
    vec largest = splat(0);
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        ivec bits = (ivec)in->exp_avg_sq[group][k];
        ivec steps = (bits + (noise->exp_avg_sq[k] >> (23 - shift))) >> shift;
        found[k] = larger_integers(steps - base, (ivec){0});
        vec ratio = in->exp_avg[group][k] *= (vec)((190 - (steps << shift >> 24)) << 23);
        largest = at_least(largest, (vec)((uvec)ratio & 0x7fffffff));
    }
    store_32_bytes(codes, found, 0);
    in->largest[group] = largest;
}

DS_INLINE void step_tile(lean_tensors t, ds_adam_scalars s, const rounding_noise *noise, int param_dtype,
                         int grad_dtype, int64_t start, int groups) {
    tile held;
    for (int group = 0; group < groups; group++) {
        int64_t at = start + group * GROUP;
        fetch_ahead(t.param, param_dtype, at + TILE), fetch_ahead(t.grad, grad_dtype, at + TILE);
        if (param_dtype == DS_F32) fetch_ahead(t.param, DS_F32, at + TILE + 16);
        if (grad_dtype == DS_F32) fetch_ahead(t.grad, DS_F32, at + TILE + 16);
        if (param_dtype != DS_F32) fetch_ahead(t.remainder, DS_I8, at);
        step_group(t, s, noise, param_dtype, grad_dtype, at, &held, group);
    }
    for (int group = groups; group < LANES; group++)
        held.lowest[group] = held.highest[group] = held.largest[group] = splat(0);

    ivec highest = (ivec)lane_extremes(held.highest, 1), shift = (ivec){0} + 16;
    ivec lowest = (ivec)at_most(lane_extremes(held.lowest, 0), (vec)highest);
    UNROLLED for (int finer = 16; finer < 23; finer++)
        shift -= ((highest + ((1 << finer) - 1)) >> finer) - (lowest >> finer) > 254;
    /* A group of zeros has a lowest of 0, and must still get codes of 0. */
    ivec base = larger_integers((lowest >> shift) - 1, (ivec){0});
    for (int group = 0; group < groups; group++) {
        int64_t at = start + group * GROUP;
        fetch_ahead(t.exp_avg_sq_code, DS_U8, at);
        encode_squares(t.exp_avg_sq_code + at, noise, shift[group], base[group], &held, group);
    }

    /* The sum carries into the exponent just where a code would pass 127. */
    ivec exponent = (((ivec)lane_extremes(held.largest, 1) + 0x1ffff) >> 23) - 6;
    exponent = larger_integers(exponent, (ivec){0} + LOWEST_EXPONENT);
    vec to_fixed = (vec)((270 - exponent) << 23); /* which leaves 16 bits of fraction */
    for (int group = 0; group < groups; group++) {
        ivec codes[VECTORS];
        fetch_ahead(t.exp_avg_code, DS_I8, start + group * GROUP);
        UNROLLED for (int k = 0; k < VECTORS; k++) {
            ivec fixed = __builtin_convertvector(held.exp_avg[group][k] * to_fixed[group], ivec);
            codes[k] = (fixed + noise->exp_avg[k]) >> 16;
        }
        store_32_bytes(t.exp_avg_code + start + group * GROUP, codes, 1);
    }
    ivec words = lowest >> shift << shift | shift << 8 | exponent;
    fetch_ahead(t.scale, DS_I32, start / GROUP);
    if (groups == LANES) memcpy(t.scale + start / GROUP, &words, sizeof words);
    else memcpy(t.scale + start / GROUP, &words, groups * sizeof(uint32_t));
}

DS_INLINE void step_typed(lean_tensors t, ds_adam_scalars s, const rounding_noise *noise, int param_dtype,
                          int grad_dtype, int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += TILE)
        step_tile(t, s, noise, param_dtype, grad_dtype, at, ds_min(TILE, end - at) / GROUP);
}

static void step_groups(const ds_lean_args *args, const lean_tensors *t, const ds_adam_scalars *s,
                        const rounding_noise *noise, int64_t begin, int64_t end) {
    if (args->param_dtype == DS_F32) {
        FOR_DTYPE(args->grad_dtype, G, step_typed(*t, *s, noise, DS_F32, G, begin, end))
    } else {
        FOR_DTYPE(args->grad_dtype, G, step_typed(*t, *s, noise, DS_BF16, G, begin, end))
    }
}

/* A tensor's last, short group goes through copies that are padded with zeros. */
static void step_tail(const ds_lean_args *args, const lean_tensors *t, const ds_adam_scalars *s,
                      const rounding_noise *noise, int64_t at, int64_t count) {
    float copies[5][GROUP] = {0};
    void *columns[] = {t->param, t->remainder, t->exp_avg_code, t->exp_avg_sq_code, (void *)t->grad};
    int64_t sizes[] = {ds_element_size(args->param_dtype), 1, 1, 1, ds_element_size(args->grad_dtype)};
    for (int k = 0; k < 5; k++)
        if (columns[k]) memcpy(copies[k], (char *)columns[k] + at * sizes[k], count * sizes[k]);
    lean_tensors padded = {copies[0], copies[4], (int8_t *)copies[1], (int8_t *)copies[2],
                           (uint8_t *)copies[3], t->scale + at / GROUP};
    step_groups(args, &padded, s, noise, 0, GROUP);
    for (int k = 0; k < 4; k++)
        if (columns[k]) memcpy((char *)columns[k] + at * sizes[k], copies[k], count * sizes[k]);
}

static void step_spans(const void *context, int64_t first_span, int64_t end_span) {
    const ds_lean_args *args = context;
    float step = NAN;
    ds_adam_scalars scalars;
    rounding_noise noise;
    EACH_PIECE(p, args->all, first_span, end_span) {
        int64_t n = p.tensor, size = args->all.starts[n + 1] - args->all.starts[n];
        if (*args->steps[n] != step) {
            scalars = scalars_at(&args->config, step = *args->steps[n]);
            make_noise(&noise, step);
        }
        lean_tensors t = {args->params[n], args->grads[n], args->remainders ? args->remainders[n] : NULL,
                          args->exp_avg_codes[n], args->exp_avg_sq_codes[n], args->scales[n]};
        /* A group goes with the span that has its first element. */
        int64_t begin = ds_round_up(p.offset, GROUP), end = ds_round_up(p.offset + p.count, GROUP);
        int64_t whole = size / GROUP * GROUP;
        step_groups(args, &t, &scalars, &noise, begin, ds_min(end, whole));
        if (begin <= whole && whole < end) step_tail(args, &t, &scalars, &noise, whole, size - whole);
    }
}

DS_ENTRY(lean_adamw, ds_lean_args) {
    if (isnan(args->config.grad_factor)) return;
    for (int64_t n = 0; n < args->all.count; n++) *args->steps[n] += 1;
    ds_parallel(step_spans, args, span_count(args->all), threads);
}
