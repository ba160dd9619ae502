/* An AdamW step on 8-bit state, in the format that docs/lean-adamw.md describes.
 *
 * A tile is LANES groups, so that what each group needs once is computed for all in one vector.
 * Its moments wait in the cache, as floats, until their groups' ranges are known. It is visited in
 * several short loops, since a processor cannot overlap the iterations of a long one. */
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
    ivec exp_avg[VECTORS], weight[VECTORS];
    ivec exp_avg_sq[8][VECTORS]; /* for each shift from 16 */
} rounding_noise;

/* Each group's ranges wait in a vector until those of all groups can be merged at once. */
typedef struct {
    vec exp_avg[LANES][VECTORS], exp_avg_sq[LANES][VECTORS], updates[LANES][VECTORS];
    vec lowest[LANES], highest[LANES], largest[LANES];
    int32_t shift[LANES], base[LANES];
    float gap[LANES];
} tile;

static void make_noise(rounding_noise *noise, float step) {
    for (int k = 0; k < VECTORS; k++) {
        uvec counts = (uint32_t)step + 1000003 * (uvec)(lane_numbers() + k * LANES);
        noise->exp_avg[k] = (ivec)(counts * 0x6a09e667 >> 16);
        for (int n = 0; n < 8; n++) noise->exp_avg_sq[n][k] = (ivec)(counts * 0x9e3779b9 >> (16 - n));
        noise->weight[k] = (ivec)(counts * 0xbb67ae85 >> 24);
    }
}

/* Of floats from 0 up. Their bits are compared, so a NaN is above infinity or below 0. */
DS_INLINE vec higher(vec a, vec b) { return (vec)larger_integers((ivec)a, (ivec)b); }
DS_INLINE vec lower(vec a, vec b) { return (vec)smaller_integers((ivec)a, (ivec)b); }
DS_INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }

/* Lane i of the result is the highest, or the lowest, of x[i]. */
DS_INLINE ivec lane_extremes(const vec x[LANES], int highest) {
    vec merged[LANES / 2];
    UNROLLED for (int half = LANES / 2; half; half /= 2, x = merged)
        UNROLLED for (int k = 0; k < half; k++) {
            vec a = zip(x[k], x[k + half], 0), b = zip(x[k], x[k + half], 1);
            merged[k] = highest ? higher(a, b) : lower(a, b);
        }
    return (ivec)merged[0];
}

DS_INLINE void keep(void *to, ivec x) { memcpy(to, &x, sizeof x); }
DS_INLINE ivec spread(int32_t value) { return (ivec){0} + value; }

DS_INLINE void update_moments(lean_tensors t, ds_adam_scalars s, int grad_dtype, int64_t start,
                              tile *restrict held, int group) {
    ivec shift = spread(held->shift[group]), base = spread(held->base[group]);
    vec lowest = {0}, highest = {0};
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        int64_t at = start + k * LANES;
        ivec code = (ivec)load_bytes(t.exp_avg_sq_code + at);
        uvec bits = (uvec)zero_unless(code, (ivec)((uvec)base + (uvec)shift_left(code, shift)));
        vec unit = (vec)(((bits >> 24) + 64) << 23);
        vec exp_avg = __builtin_convertvector(load_signed_bytes(t.exp_avg_code + at), vec) * held->gap[group];
        vec grad = load(t.grad, grad_dtype, at, LANES) * s.grad_factor;
        vec exp_avg_sq = (vec)bits * s.beta2 + grad * s.rest2 * grad;
        held->exp_avg[group][k] = exp_avg * unit + grad * s.rest1;
        held->exp_avg_sq[group][k] = exp_avg_sq;
        lowest = k ? lower(lowest, exp_avg_sq) : exp_avg_sq;
        highest = k ? higher(highest, exp_avg_sq) : exp_avg_sq;
    }
    held->lowest[group] = lowest, held->highest[group] = highest;
}

DS_INLINE void update_weights(lean_tensors t, ds_adam_scalars s, const rounding_noise *noise, int dtype,
                              int grad_dtype, int64_t start, const vec updates[VECTORS]) {
    ivec halves[VECTORS], remainders[VECTORS];
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        int64_t at = start + k * LANES;
        vec weight = load(t.param, dtype, at, LANES);
        if (dtype == DS_F32) {
            store(t.param, DS_F32, at, LANES, weight * s.keep - updates[k]);
            continue;
        }
        vec joined = (vec)((uvec)weight + ((uvec)load_signed_bytes(t.remainder + at) << 8));
        /* A zero or an infinity that the user has written takes no remainder. */
        weight = if_below((ivec)magnitude(joined), ROUNDS_TO_INFINITY, joined, weight) * s.keep - updates[k];
        /* Only a NaN from a wider gradient can have bits that would carry into the sign. */
        if (grad_dtype != DS_BF16) weight = if_number(weight, splat(NAN));
        uvec bits = (uvec)weight + (uvec)noise->weight[k];
        halves[k] = (ivec)((bits + 0x8000) >> 16);
        remainders[k] = (ivec)(bits >> 8 & 0xff);
    }
    if (dtype == DS_F32) return;
    store_32_halves((uint16_t *)t.param + start, halves);
    store_32_bytes(t.remainder + start, remainders, 0);
}

/* For a group with a second moment that is too small for a code, or is not finite. */
DS_INLINE void drop_extremes(tile *restrict held, int group) {
    vec lowest = splat(INFINITY), highest = splat(0);
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        vec squares = lower(magnitude(held->exp_avg_sq[group][k]), splat(INFINITY));
        ivec is_kept = squares >= SMALLEST_SQUARE;
        held->exp_avg[group][k] = (vec)((ivec)held->exp_avg[group][k] & is_kept & (squares < INFINITY));
        held->exp_avg_sq[group][k] = squares = (vec)((ivec)squares & is_kept);
        lowest = lower(lowest, choose(is_kept, squares, splat(INFINITY)));
        highest = higher(highest, squares);
    }
    held->lowest[group] = lowest, held->highest[group] = highest;
}

/* Stores a group's second moments, and divides its first ones by their units. */
DS_INLINE void encode_squares(uint8_t *codes, const rounding_noise *noise, tile *restrict held, int group) {
    ivec shift = spread(held->shift[group]), base = spread(held->base[group]), found[VECTORS];
    ivec to_unit = 24 - shift;
    const ivec *added = noise->exp_avg_sq[held->shift[group] - 16];
    vec largest = {0};
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        ivec steps = shift_right((ivec)held->exp_avg_sq[group][k] + added[k], shift);
        found[k] = steps - base; /* negative for a zero, which the store raises to 0 */
        vec ratio = held->exp_avg[group][k] *= (vec)((190 - shift_right(steps, to_unit)) << 23);
        largest = k ? higher(largest, magnitude(ratio)) : magnitude(ratio);
    }
    store_32_bytes(codes, found, 0);
    held->largest[group] = largest;
}

DS_INLINE void encode_ratios(int8_t *codes, const rounding_noise *noise, const tile *held, int group) {
    ivec found[VECTORS];
    UNROLLED for (int k = 0; k < VECTORS; k++) {
        ivec fixed = __builtin_convertvector(held->exp_avg[group][k] * held->gap[group], ivec);
        found[k] = (fixed + noise->exp_avg[k]) >> 16;
    }
    store_32_bytes(codes, found, 1);
}

/* Asks for the same group of the next tile. The loops share this out, to keep memory busy. */
DS_INLINE void fetch_next(const void *base, int dtype, int64_t at) {
    for (int byte = 0; byte < GROUP * ds_element_size(dtype); byte += 64)
        __builtin_prefetch((const void *)((uintptr_t)base + (at + 1024) * ds_element_size(dtype) + byte));
}

#define EACH_GROUP for (int64_t group = 0, at = start; group < groups; group++, at += GROUP)

DS_INLINE void step_tile(lean_tensors t, ds_adam_scalars s, const rounding_noise *noise, int param_dtype,
                         int grad_dtype, int64_t start, int groups) {
    tile held;
    uint32_t *scales = t.scale + start / GROUP;
    ivec words = {0};
    if (groups == LANES) memcpy(&words, scales, sizeof words);
    else memcpy(&words, scales, groups * sizeof *scales);
    fetch_ahead(scales, DS_I32, 0);
    keep(held.shift, words >> 8 & 31);
    keep(held.base, (words & ~0xffff) - shift_left(spread(1), words >> 8 & 31));
    keep(held.gap, (ivec)((vec)((words & 0xff) << 23) * s.beta1)); /* exact: it is a power of two */
    for (int group = groups; group < LANES; group++)
        held.lowest[group] = held.highest[group] = held.largest[group] = splat(1);

    EACH_GROUP {
        fetch_next(t.grad, grad_dtype, at);
        update_moments(t, s, grad_dtype, at, &held, group);
    }
    EACH_GROUP {
        fetch_next(t.param, param_dtype, at);
        UNROLLED for (int k = 0; k < VECTORS; k++)
            held.updates[group][k] = held.exp_avg[group][k] * s.step_size /
                (root(held.exp_avg_sq[group][k]) * s.bias_correction2_rsqrt + s.eps);
    }
    ivec lowest = lane_extremes(held.lowest, 0), highest = lane_extremes(held.highest, 1);
    if (lane_bits((lowest < (ivec)splat(SMALLEST_SQUARE)) | (highest >= (ivec)splat(INFINITY)))) {
        EACH_GROUP drop_extremes(&held, group);
        highest = lane_extremes(held.highest, 1);
        lowest = smaller_integers(lane_extremes(held.lowest, 0), highest);
    }
    ivec shift = spread(16);
    UNROLLED for (int finer = 16; finer < 23; finer++)
        shift -= ((highest + ((1 << finer) - 1)) >> finer) - (lowest >> finer) > 254;
    keep(held.shift, shift);
    /* A group of zeros has a lowest of 0, and must still get codes of 0. */
    keep(held.base, larger_integers(shift_right(lowest, shift) - 1, spread(0)));
    EACH_GROUP {
        if (param_dtype != DS_F32) fetch_next(t.remainder, DS_I8, at);
        update_weights(t, s, noise, param_dtype, grad_dtype, at, held.updates[group]);
    }
    EACH_GROUP {
        fetch_next(t.exp_avg_sq_code, DS_U8, at);
        encode_squares(t.exp_avg_sq_code + at, noise, &held, group);
    }

    /* The sum carries into the exponent just where a code would pass 127. */
    ivec exponent = ((lane_extremes(held.largest, 1) + 0x1ffff) >> 23) - 6;
    exponent = larger_integers(exponent, spread(LOWEST_EXPONENT));
    keep(held.gap, (270 - exponent) << 23); /* its inverse now, leaving 16 bits of fraction */
    EACH_GROUP {
        fetch_next(t.exp_avg_code, DS_I8, at);
        encode_ratios(t.exp_avg_code + at, noise, &held, group);
    }
    words = shift_left(shift_right(lowest, shift), shift) | shift << 8 | exponent;
    if (groups == LANES) memcpy(scales, &words, sizeof words);
    else memcpy(scales, &words, groups * sizeof *scales);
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
