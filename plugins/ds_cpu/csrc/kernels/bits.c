/* packbits and unpackbits, 64 elements at a time. */
#include "words.h"

enum { SPAN = 1 << 17 };

DS_STRUCT(ds_bits_args, char *values; uint8_t *bits; int64_t dtype, count, packing;);

DS_INLINE void pack_word(const void *values, uint8_t *bits, int dtype, int64_t at, int64_t count) {
    uint64_t word = 0;
    for (int k = 0; k < count; k += LANES)
        word |= (uint64_t)lane_bits(load(values, dtype, at + k, ds_min(LANES, count - k)) >= 0) << k;
    store_word(bits, at, count, word);
}

DS_INLINE void unpack_word(const uint8_t *bits, void *values, int dtype, int64_t at, int64_t count) {
    uint64_t word = load_word(bits, at, count);
    uvec own_bit = own_bits();
    for (int k = 0; k < count; k += LANES) {
        vec signs = choose((own_bit & (uint32_t)(word >> k)) != 0, splat(1), splat(-1));
        store(values, dtype, at + k, ds_min(LANES, count - k), signs);
    }
}

#define EACH_WORD(function, from, to, dtype)                                \
    int64_t at = 0;                                                         \
    for (; at + 64 <= count; at += 64) function(from, to, dtype, at, 64);   \
    if (at < count) function(from, to, dtype, at, count - at)

static void run_spans(const void *context, int64_t first_span, int64_t end_span) {
    const ds_bits_args *a = context;
    int64_t start = first_span * SPAN, count = ds_min(end_span * SPAN, a->count) - start;
    char *values = a->values + start * ds_element_size(a->dtype);
    uint8_t *bits = a->bits + start / 8;
    if (a->packing) FOR_DTYPE(a->dtype, D, EACH_WORD(pack_word, values, bits, D))
    else FOR_DTYPE(a->dtype, D, EACH_WORD(unpack_word, bits, values, D))
}

DS_ENTRY(bits, ds_bits_args) {
    ds_parallel(run_spans, args, (args->count + SPAN - 1) / SPAN, threads);
}
