/* Integers in 32-bit lanes: to and from bytes and halves in memory, and the operations on them that
 * the compiler does badly. Stored values must fit, except that an unsigned byte is raised to 0. */
#pragma once

#include "simd.h"

#if defined(DS_ISA_AVX512)
DS_INLINE uvec load_bytes(const uint8_t *from) { return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)); }
DS_INLINE ivec load_signed_bytes(const int8_t *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}
DS_INLINE void store_32_halves(void *to, const ivec x[2]) {
    __m512i packed = _mm512_packus_epi32((__m512i)x[0], (__m512i)x[1]);
    _mm512_storeu_si512(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
}
DS_INLINE void store_32_bytes(void *to, const ivec x[2], int is_signed) {
    __m512i halves = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]);
    __m512i bytes = is_signed ? _mm512_packs_epi16(halves, halves) : _mm512_packus_epi16(halves, halves);
    ivec order = {0, 4, 8, 12, 1, 5, 9, 13};
    _mm256_storeu_si256(to, _mm512_castsi512_si256(_mm512_permutexvar_epi32((__m512i)order, bytes)));
}
DS_INLINE ivec smaller_integers(ivec a, ivec b) { return (ivec)_mm512_min_epi32((__m512i)a, (__m512i)b); }
DS_INLINE ivec shift_left(ivec x, ivec by) { return (ivec)_mm512_sllv_epi32((__m512i)x, (__m512i)by); }
DS_INLINE ivec shift_right(ivec x, ivec by) { return (ivec)_mm512_srav_epi32((__m512i)x, (__m512i)by); }
DS_INLINE ivec zero_unless(ivec code, ivec x) {
    return (ivec)_mm512_maskz_mov_epi32(_mm512_test_epi32_mask((__m512i)code, (__m512i)code), (__m512i)x);
}
DS_INLINE vec if_below(ivec x, int32_t limit, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_cmplt_epi32_mask((__m512i)x, _mm512_set1_epi32(limit)), no, yes);
}
DS_INLINE vec if_number(vec x, vec otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), x, otherwise);
}

#elif defined(DS_ISA_AVX2)
DS_INLINE uvec load_bytes(const uint8_t *from) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)); }
DS_INLINE ivec load_signed_bytes(const int8_t *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
}
DS_INLINE void store_32_halves(void *to, const ivec x[4]) {
    for (int k = 0; k < 2; k++) {
        __m256i packed = _mm256_packus_epi32((__m256i)x[2 * k], (__m256i)x[2 * k + 1]);
        _mm256_storeu_si256((__m256i *)to + k, _mm256_permute4x64_epi64(packed, 0xd8));
    }
}
DS_INLINE void store_32_bytes(void *to, const ivec x[4], int is_signed) {
    __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    __m256i high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    __m256i bytes = is_signed ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
DS_INLINE ivec smaller_integers(ivec a, ivec b) { return (ivec)_mm256_min_epi32((__m256i)a, (__m256i)b); }
DS_INLINE ivec shift_left(ivec x, ivec by) { return (ivec)_mm256_sllv_epi32((__m256i)x, (__m256i)by); }
DS_INLINE ivec shift_right(ivec x, ivec by) { return (ivec)_mm256_srav_epi32((__m256i)x, (__m256i)by); }
DS_INLINE ivec zero_unless(ivec code, ivec x) { return (ivec)_mm256_sign_epi32((__m256i)x, (__m256i)code); }
DS_INLINE vec if_below(ivec x, int32_t limit, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)(x - limit)); }
DS_INLINE vec if_number(vec x, vec otherwise) { return _mm256_blendv_ps(x, otherwise, (vec)(x != x)); }

#else
DS_INLINE uvec load_bytes(const uint8_t *from) { return (uvec){from[0], from[1], from[2], from[3]}; }
DS_INLINE ivec load_signed_bytes(const int8_t *from) { return (ivec){from[0], from[1], from[2], from[3]}; }
DS_INLINE void store_32_halves(void *to, const ivec x[8]) {
    for (int k = 0; k < 8; k++) {
        hvec halves = shorten((uvec)x[k]);
        memcpy((uint16_t *)to + 4 * k, &halves, sizeof halves);
    }
}
DS_INLINE void store_32_bytes(void *to, const ivec x[8], int is_signed) {
    int32_t values[32];
    memcpy(values, x, sizeof values);
    for (int k = 0; k < 32; k++) ((uint8_t *)to)[k] = is_signed || values[k] > 0 ? values[k] : 0;
}
DS_INLINE ivec smaller_integers(ivec a, ivec b) { return (ivec)choose_bits(a < b, (uvec)a, (uvec)b); }
DS_INLINE ivec shift_left(ivec x, ivec by) { return (ivec)((uvec)x << (uvec)by); }
DS_INLINE ivec shift_right(ivec x, ivec by) { return x >> by; }
DS_INLINE ivec zero_unless(ivec code, ivec x) { return x & (code != 0); }
DS_INLINE vec if_below(ivec x, int32_t limit, vec yes, vec no) { return choose(x < limit, yes, no); }
DS_INLINE vec if_number(vec x, vec otherwise) { return choose(x != x, otherwise, x); }
#endif
