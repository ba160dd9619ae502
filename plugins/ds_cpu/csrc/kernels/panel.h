/* The product at the heart of attention in training. */
#pragma once

#include "operands.h"

enum { PANEL = REGISTERS / 4 }; /* keys, or elements of a value, in a tile's product */

/* Adds to each of PANEL sums, for a whole tile, `depth` products of a word and a row of `tile`. */
DS_INLINE void multiply_panel(int form, vec sums[PANEL][2], const float *words, int64_t by_sum,
                              int64_t by_depth, const float *tile, int64_t depth) {
    for (int64_t k = 0; k < depth; k++, words += by_depth) {
        vec low = get(tile, k * TILE), high = get(tile, k * TILE + LANES);
        UNROLLED for (int n = 0; n < PANEL; n++) {
            vec word = splat_word(words + n * by_sum);
            sums[n][0] = multiply_add(form, low, word, sums[n][0]);
            sums[n][1] = multiply_add(form, high, word, sums[n][1]);
        }
    }
}
