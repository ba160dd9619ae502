/* Signs, eight to a byte, with the first element in the top bit. Both work 64 elements at a time. */
#pragma once

#include "simd.h"

DS_INLINE uint64_t reverse_each_byte(uint64_t x) {
    x = (x & 0xf0f0f0f0f0f0f0f0) >> 4 | (x & 0x0f0f0f0f0f0f0f0f) << 4;
    x = (x & 0xcccccccccccccccc) >> 2 | (x & 0x3333333333333333) << 2;
    return (x & 0xaaaaaaaaaaaaaaaa) >> 1 | (x & 0x5555555555555555) << 1;
}

/* In a word, bit i stands for element `at + i`. */
DS_INLINE void store_word(uint8_t *bits, int64_t at, int64_t count, uint64_t word) {
    word = reverse_each_byte(word & (~0ULL >> (64 - count)));
    memcpy(bits + at / 8, &word, (count + 7) / 8);
}

DS_INLINE uint64_t load_word(const uint8_t *bits, int64_t at, int64_t count) {
    uint64_t word = 0;
    memcpy(&word, bits + at / 8, (count + 7) / 8);
    return reverse_each_byte(word);
}

DS_INLINE uvec own_bits(void) {
    uvec own_bit;
    for (int lane = 0; lane < LANES; lane++) own_bit[lane] = 1u << lane;
    return own_bit;
}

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

static void packbits(const void *values, uint8_t *bits, int dtype, int64_t count) {
    FOR_DTYPE(dtype, D, EACH_WORD(pack_word, values, bits, D))
}

static void unpackbits(const uint8_t *bits, void *values, int dtype, int64_t count) {
    FOR_DTYPE(dtype, D, EACH_WORD(unpack_word, bits, values, D))
}
