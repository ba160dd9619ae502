/* Products of bytes. Each 32-bit lane has four codes of a weight, and four signed activations. */
#pragma once

#include "simd.h"

typedef int16_t svec __attribute__((vector_size(LANES * 4)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

/* `nibble_pairs` and `signed_pairs` add the products of neighbouring bytes into 16 bits, and
 * `add_halves` adds those into 32. No activation is -128, so nothing saturates.
 *
 * `add_dots` does it all in one instruction, which only some processors have. It is assembly: with
 * a compiler flag, the extension could turn up anywhere. */
#if defined(DS_ISA_AVX512)
enum { HAS_DOTS = 1, DOTS_ARE_UNSIGNED = 1 };
DS_INLINE ivec add_dots(ivec sums, uvec codes, ivec x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
    return sums;
}
DS_INLINE svec nibble_pairs(uvec codes, ivec x) { return (svec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x); }
DS_INLINE svec signed_pairs(uvec codes, ivec x) {
    __m512i w = (__m512i)codes, zeros = _mm512_setzero_si512();
    __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask(w), zeros, (__m512i)x);
    return (svec)_mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped);
}
DS_INLINE ivec add_halves(svec x) { return (ivec)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
DS_INLINE ivec larger_integers(ivec a, ivec b) { return (ivec)_mm512_max_epi32((__m512i)a, (__m512i)b); }
DS_INLINE ivec from_bytes(const uint8_t *at) { return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)at)); }
DS_INLINE bvec low_bytes(ivec x) { return (bvec)_mm512_cvtepi32_epi8((__m512i)x); }

#elif defined(DS_ISA_AVX2)
enum { HAS_DOTS = 1, DOTS_ARE_UNSIGNED = 1 };
DS_INLINE ivec add_dots(ivec sums, uvec codes, ivec x) { /* without the prefix it would be AVX-512's */
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(x));
    return sums;
}
DS_INLINE svec nibble_pairs(uvec codes, ivec x) { return (svec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x); }
DS_INLINE svec signed_pairs(uvec codes, ivec x) {
    __m256i w = (__m256i)codes;
    return (svec)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w));
}
DS_INLINE ivec add_halves(svec x) { return (ivec)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
DS_INLINE ivec larger_integers(ivec a, ivec b) { return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b); }
DS_INLINE ivec from_bytes(const uint8_t *at) { return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at)); }
DS_INLINE bvec low_bytes(ivec x) {
    __m128i halves = (__m128i)shorten((uvec)x & 0xff);
    return (bvec)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
}

#elif defined(DS_ISA_NEON)
enum { HAS_DOTS = 1, DOTS_ARE_UNSIGNED = 0 };
DS_INLINE ivec add_dots(ivec sums, uvec codes, ivec x) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}
DS_INLINE svec signed_pairs(uvec codes, ivec x) {
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
    return (svec)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
DS_INLINE ivec add_halves(svec x) { return (ivec)vpaddlq_s16((int16x8_t)x); }

#else
DS_INLINE svec low_signed(svec x) { return (svec)((uvec)x << 8 & 0xff00ff00) >> 8; }
DS_INLINE svec signed_pairs(uvec codes, ivec x) {
    return low_signed((svec)codes) * low_signed((svec)x) + ((svec)codes >> 8) * ((svec)x >> 8);
}
DS_INLINE ivec add_halves(svec x) { return ((ivec)((uvec)x << 16) >> 16) + ((ivec)x >> 16); }
#endif

#if LANES == 4
DS_INLINE svec nibble_pairs(uvec codes, ivec x) { return signed_pairs(codes, x); }
DS_INLINE ivec larger_integers(ivec a, ivec b) { return (ivec)choose_bits(a > b, (uvec)a, (uvec)b); }
DS_INLINE ivec from_bytes(const uint8_t *at) { return (ivec){at[0], at[1], at[2], at[3]}; }
DS_INLINE bvec low_bytes(ivec x) { return __builtin_convertvector(x, bvec); }
#endif

#if LANES == 4 && !defined(DS_ISA_NEON)
enum { HAS_DOTS = 0, DOTS_ARE_UNSIGNED = 0 };
DS_INLINE ivec add_dots(ivec sums, uvec codes, ivec x) { return sums + add_halves(signed_pairs(codes, x)); }
#endif

/* Magnitudes are ordered as their bits are, with a NaN above them all. */
DS_INLINE ivec magnitudes(vec x) { return (ivec)x & INT32_MAX; }

/* It is the first lane of the result. */
DS_INLINE ivec largest_lane(ivec most) {
    for (int width = LANES; width > 1; width /= 2)
        most = larger_integers((ivec)zip((vec)most, (vec)most, 0), (ivec)zip((vec)most, (vec)most, 1));
    return most;
}

/* The compiler may reorder a chain of integer sums, and then runs out of registers. */
DS_INLINE ivec kept_in_order(ivec sums) {
#if defined(__x86_64__)
    __asm__("" : "+v"(sums));
#elif defined(__aarch64__)
    __asm__("" : "+w"(sums));
#endif
    return sums;
}
