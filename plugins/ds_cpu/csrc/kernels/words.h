/* 64 signs as a word. In memory they are eight to a byte, the first in the top bit. */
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
