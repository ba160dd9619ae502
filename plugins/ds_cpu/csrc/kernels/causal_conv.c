/* The short causal convolution, forward and backward.
 *
 * A task takes a strip of channels through all the tokens, with their last inputs in a ring. */
#include "sequences.h"

DS_STRUCT(ds_conv_args,
    const char *x, *weight, *bias, *grad;
    const int32_t *starts, *sources, *targets;
    float *states, *grad_weight, *grad_bias;
    char *out, *grad_x;
    int64_t dtype, activated, tokens, channels, width, sequences, slots;
);

enum { STRIP = 128, RING = 16 }; /* the ring holds the widest window */

typedef struct {
    _Alignas(64) float weights[RING][STRIP], bias[STRIP], inputs[RING][STRIP];
    int64_t first, count;
} strip;

/* The row of a ring that a token's tap sees. The last tap is the token's own. */
DS_INLINE int64_t row_of(const ds_conv_args *a, int64_t token, int64_t tap) {
    return (token + tap + 1 - a->width) & (RING - 1);
}

DS_INLINE void open_strip(const ds_conv_args *a, int dtype, int64_t index, strip *s) {
    _Alignas(64) float flat[RING * STRIP];
    s->first = index * STRIP, s->count = ds_min(STRIP, a->channels - s->first);
    if (s->count % LANES) memset(flat, 0, sizeof flat);
    EACH_VECTOR(s->count * a->width, put(flat, at, load(a->weight, dtype, s->first * a->width + at, count)));
    for (int64_t tap = 0; tap < a->width; tap++)
        for (int64_t at = 0; at < ds_round_up(s->count, LANES); at++) s->weights[tap][at] = flat[at * a->width + tap];
    EACH_VECTOR(s->count, put(s->bias, at, load_or_zero(a->bias, dtype, s->first + at, count)));
}

/* The window of the token before `start`. */
DS_INLINE void open_sequence(const ds_conv_args *a, strip *s, int64_t start, const float *state) {
    for (int64_t tap = 1; tap < a->width; tap++)
        EACH_VECTOR(s->count, put(s->inputs[row_of(a, start - 1, tap)], at,
                                  load_or_zero(state, DS_F32, tap * a->channels + s->first + at, count)));
}

/* Takes a vector of the token's input into the ring, and gives the sum before its activation. */
DS_INLINE vec convolve(const ds_conv_args *a, int dtype, strip *s, int64_t token, int64_t at, int64_t count) {
    const int64_t place = token * a->channels + s->first + at;
    __builtin_prefetch(a->x + (place + 8 * a->channels) * ds_element_size(dtype));
    put(s->inputs[token & (RING - 1)], at, load(a->x, dtype, place, count));
    vec sum = get(s->bias, at);
    for (int64_t tap = 0; tap < a->width; tap++)
        sum = fused(get(s->weights[tap], at), get(s->inputs[row_of(a, token, tap)], at), sum);
    return sum;
}

DS_INLINE void forward_strip(const ds_conv_args *a, int dtype, int64_t index) {
    const int64_t size = a->width * a->channels;
    strip s;
    open_strip(a, dtype, index, &s);
    for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
        const token_range own = tokens_of(a->starts, sequence, a->tokens);
        if (own.start < own.end) open_sequence(a, &s, own.start, state_in(a->states, a->sources[sequence], a->slots, size));
        for (int64_t token = own.start; token < own.end; token++) {
            EACH_VECTOR(s.count, {
                const vec sum = convolve(a, dtype, &s, token, at, count);
                store(a->out, dtype, token * a->channels + s.first + at, count, a->activated ? silu(sum) : sum);
            });
            float *saved = state_in(a->states, a->targets[token], a->slots, size);
            for (int64_t tap = 0; saved && tap < a->width; tap++)
                memcpy(saved + tap * a->channels + s.first, s.inputs[row_of(a, token, tap)], s.count * sizeof(float));
        }
    }
}

/* A token's gradient is whole once the last token that sees it has added its part. */
DS_INLINE void backward_strip(const ds_conv_args *a, int dtype, int64_t index) {
    _Alignas(64) float grad_inputs[RING][STRIP] = {0}, grad_weights[RING][STRIP] = {0}, grad_bias[STRIP] = {0};
    strip s;
    open_strip(a, dtype, index, &s);
    for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
        const token_range own = tokens_of(a->starts, sequence, a->tokens);
        open_sequence(a, &s, own.start, NULL);
        for (int64_t token = own.start; token < own.end + a->width - 1; token++) {
            if (token < own.end)
                EACH_VECTOR(s.count, {
                    const int64_t place = token * a->channels + s.first + at;
                    const vec sum = convolve(a, dtype, &s, token, at, count);
                    __builtin_prefetch(a->grad + (place + 8 * a->channels) * ds_element_size(dtype));
                    vec slope = load(a->grad, dtype, place, count);
                    if (a->activated) {
                        const vec share = damped(splat(1), -sum);
                        slope *= share + sum * share * (1 - share);
                    }
                    put(grad_bias, at, get(grad_bias, at) + slope);
                    put(grad_inputs[token & (RING - 1)], at, splat(0));
                    for (int64_t tap = 0; tap < a->width; tap++) {
                        const int64_t row = row_of(a, token, tap);
                        put(grad_weights[tap], at, fused(slope, get(s.inputs[row], at), get(grad_weights[tap], at)));
                        put(grad_inputs[row], at, fused(slope, get(s.weights[tap], at), get(grad_inputs[row], at)));
                    }
                });
            const int64_t done = token + 1 - a->width;
            if (done >= own.start)
                EACH_VECTOR(s.count, store(a->grad_x, dtype, done * a->channels + s.first + at, count,
                                           get(grad_inputs[done & (RING - 1)], at)));
        }
    }
    memcpy(a->grad_bias + s.first, grad_bias, s.count * sizeof(float));
    for (int64_t at = 0; at < s.count; at++)
        for (int64_t tap = 0; tap < a->width; tap++) a->grad_weight[(s.first + at) * a->width + tap] = grad_weights[tap][at];
}

static void forward_strips(const void *args, int64_t index, int64_t end) {
    const ds_conv_args a = *(const ds_conv_args *)args;
    for (; index < end; index++) FOR_DTYPE(a.dtype, D, forward_strip(&a, D, index))
}

static void backward_strips(const void *args, int64_t index, int64_t end) {
    const ds_conv_args a = *(const ds_conv_args *)args;
    for (; index < end; index++) FOR_DTYPE(a.dtype, D, backward_strip(&a, D, index))
}

DS_ENTRY(causal_conv, ds_conv_args) {
    ds_each_row(forward_strips, args, (args->channels + STRIP - 1) / STRIP, args->tokens * STRIP * args->width, threads);
}

DS_ENTRY(causal_conv_backward, ds_conv_args) {
    ds_each_row(backward_strips, args, (args->channels + STRIP - 1) / STRIP, args->tokens * STRIP * args->width, threads);
}
