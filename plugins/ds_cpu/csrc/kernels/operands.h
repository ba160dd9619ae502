/* The operands of a product, as 32-bit words: a float each, or a pair of bfloat16 where the
 * processor multiplies those. A `form` is a dtype, or PAIRS. */
#pragma once

#include "maths.h"

enum {
    PAIRS = -1,
    TILE = 2 * LANES, /* rows that a tiled product takes at a time, along its vectors */
};

#if defined(HAS_BF16_PAIRS)
DS_INLINE int form_of(int dtype, int may_pair) { return may_pair && dtype == DS_BF16 ? PAIRS : dtype; }
DS_INLINE vec multiply_add(int form, vec a, vec b, vec c) {
    return form == PAIRS ? fused_pairs(a, b, c) : fused(a, b, c);
}
/* As FOR_DTYPE. FOR_WORDS is for code that only multiplies, to which all dtypes are floats. */
#define FOR_FORM(form, name, statement)                           \
    if ((form) == PAIRS) { enum { name = PAIRS }; statement; }    \
    else FOR_DTYPE(form, name, statement)
#define FOR_WORDS(form, name, statement)                          \
    if ((form) == PAIRS) { enum { name = PAIRS }; statement; }    \
    else { enum { name = DS_F32 }; statement; }
#else
DS_INLINE int form_of(int dtype, int may_pair) { return (void)may_pair, dtype; }
DS_INLINE vec multiply_add(int form, vec a, vec b, vec c) { return (void)form, fused(a, b, c); }
#define FOR_FORM FOR_DTYPE
#define FOR_WORDS(form, name, statement) { enum { name = DS_F32 }; (void)(form); statement; }
#endif

DS_INLINE int dtype_of(int form) { return form == PAIRS ? DS_BF16 : form; }
DS_INLINE int64_t per_word(int form) { return form == PAIRS ? 2 : 1; }
DS_INLINE int64_t words_in(int64_t elements, int form) {
    return (elements + per_word(form) - 1) / per_word(form);
}

/* A whole vector, from word `at` of a row. */
DS_INLINE vec load_words(const void *row, int form, int64_t at) {
    return load(row, form == PAIRS ? DS_F32 : form, at, LANES);
}

static __attribute__((noinline, unused)) vec load_last_words(const void *row, int form, int64_t at,
                                                             int64_t elements) {
    if (form != PAIRS) return load(row, form, at, elements - at);
    vec x = {0};
    memcpy(&x, (const uint32_t *)row + at, (elements - 2 * at) * 2);
    return x;
}

/* The same for a row that ends after `elements`, beyond which it reads as zeros. */
DS_INLINE vec load_words_within(const void *row, int form, int64_t at, int64_t elements) {
    if (__builtin_expect((at + LANES) * per_word(form) <= elements, 1)) return load_words(row, form, at);
    return load_last_words(row, form, at, elements);
}

/* As an integer, so that a pair that looks like a NaN keeps its bits. */
DS_INLINE vec splat_word(const float *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (vec)((uvec){0} + bits);
}

DS_INLINE vec get(const float *base, int64_t at) { return load(base, DS_F32, at, LANES); }
DS_INLINE void put(float *base, int64_t at, vec x) { store(base, DS_F32, at, LANES, x); }
