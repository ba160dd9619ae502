/* Vectors of LANES floats, and their 16-bit forms. Only this file knows the instruction sets. */
#pragma once

#include <math.h>
#include <string.h>

#include "../ds_cpu.h"

#if defined(DS_ISA_AVX512)
#define LANES 16
#elif defined(DS_ISA_AVX2)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(DS_ISA_AVX512) || defined(DS_ISA_NEON)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

/* Unrolls the whole loop, so that the arrays which it indexes stay in registers. Given a count, older
 * clangs unroll in part before inlining has shown the loop's length, and the arrays stay in memory. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));

DS_INLINE vec splat(float value) { return value - (vec){0}; }
DS_INLINE uvec choose_bits(ivec mask, uvec yes, uvec no) {
    return (yes & (uvec)mask) | (no & ~(uvec)mask);
}
DS_INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)choose_bits(mask, (uvec)yes, (uvec)no);
}
/* As in torch, a NaN on either side wins. */
DS_INLINE vec maximum(vec a, vec b) { return choose((a > b) | (a != a), a, b); }
DS_INLINE vec minimum(vec a, vec b) { return choose((a < b) | (a != a), a, b); }

#if defined(DS_ISA_AVX512)
#include <immintrin.h>
/* Bit i is set where lane i of the mask is. */
DS_INLINE unsigned lane_bits(ivec mask) { return _mm512_movepi32_mask((__m512i)mask); }
DS_INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
DS_INLINE vec root(vec x) { return _mm512_sqrt_ps(x); }
DS_INLINE uvec extend(hvec x) { return (uvec)_mm512_cvtepu16_epi32((__m256i)x); }
DS_INLINE hvec shorten(uvec x) { return (hvec)_mm512_cvtepi32_epi16((__m512i)x); }
DS_INLINE vec from_f16(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
DS_INLINE hvec to_f16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
/* The lanes of a and b in turn, from their low or their high halves. */
DS_INLINE vec zip(vec a, vec b, int high) {
    ivec order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(a, (__m512i)(order + 8 * high), b);
}
/* c plus the products of the two bfloat16 in each lane. Only some processors have this, so it is
 * assembly: with a compiler flag, the extension could turn up anywhere. */
#define HAS_BF16_PAIRS
DS_INLINE vec fused_pairs(vec a, vec b, vec c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

#elif defined(DS_ISA_AVX2)
#include <immintrin.h>
DS_INLINE unsigned lane_bits(ivec mask) { return _mm256_movemask_ps((__m256)mask); }
DS_INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
DS_INLINE vec root(vec x) { return _mm256_sqrt_ps(x); }
DS_INLINE uvec extend(hvec x) { return (uvec)_mm256_cvtepu16_epi32((__m128i)x); }
DS_INLINE hvec shorten(uvec x) {
    return (hvec)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
DS_INLINE vec from_f16(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
DS_INLINE hvec to_f16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
DS_INLINE vec zip(vec a, vec b, int high) {
    vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    return high ? _mm256_permute2f128_ps(first, second, 0x31)
                : _mm256_permute2f128_ps(first, second, 0x20);
}

#elif defined(DS_ISA_NEON)
#include <arm_neon.h>
DS_INLINE unsigned lane_bits(ivec mask) { return vaddvq_s32((int32x4_t)(mask & (ivec){1, 2, 4, 8})); }
DS_INLINE vec fused(vec a, vec b, vec c) {
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
DS_INLINE vec root(vec x) { return (vec)vsqrtq_f32((float32x4_t)x); }
DS_INLINE uvec extend(hvec x) { return (uvec)vmovl_u16((uint16x4_t)x); }
DS_INLINE hvec shorten(uvec x) { return (hvec)vmovn_u32((uint32x4_t)x); }
DS_INLINE vec from_f16(hvec x) { return (vec)vcvt_f32_f16((float16x4_t)x); }
DS_INLINE hvec to_f16(vec x) { return (hvec)vcvt_f16_f32((float32x4_t)x); }

#else
DS_INLINE unsigned lane_bits(ivec mask) {
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}
DS_INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }
DS_INLINE vec root(vec x) { return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
DS_INLINE uvec extend(hvec x) { return __builtin_convertvector(x, uvec); }
DS_INLINE hvec shorten(uvec x) { return __builtin_convertvector(x, hvec); }

DS_INLINE vec from_f16(hvec half) {
    uvec bits = extend(half), size = bits & 0x7fff;
    uvec normal = (size << 13) + ((127 - 15) << 23);
    uvec tiny = (uvec)(__builtin_convertvector((ivec)size, vec) * 0x1p-24f);
    uvec wide = choose_bits((ivec)size < 0x0400, tiny, normal);
    return (vec)(wide | ((uvec)((ivec)size >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

DS_INLINE hvec to_f16(vec x) {
    uvec size = (uvec)x & 0x7fffffff;
    uvec normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    uvec tiny = (uvec)((vec)size + 0.5f) - (uvec)splat(0.5f);
    uvec half = choose_bits((vec)size < 0x1p-14f, tiny, normal);
    half = choose_bits((vec)size >= 0x1p16f, (uvec){0} + 0x7c00, half);
    half = choose_bits(x != x, (uvec){0} + 0x7e00, half);
    return shorten(half | ((uvec)x >> 16 & 0x8000));
}
#endif

/* Unlike `maximum` and `minimum`, these give `limit` for a NaN, as one instruction does on x86. */
#if defined(DS_ISA_AVX512)
DS_INLINE vec at_least(vec x, vec limit) { return _mm512_max_ps(x, limit); }
DS_INLINE vec at_most(vec x, vec limit) { return _mm512_min_ps(x, limit); }
#elif defined(DS_ISA_AVX2)
DS_INLINE vec at_least(vec x, vec limit) { return _mm256_max_ps(x, limit); }
DS_INLINE vec at_most(vec x, vec limit) { return _mm256_min_ps(x, limit); }
#else
DS_INLINE vec at_least(vec x, vec limit) { return choose(x > limit, x, limit); }
DS_INLINE vec at_most(vec x, vec limit) { return choose(x < limit, x, limit); }
#endif

#if LANES == 4
DS_INLINE vec zip(vec a, vec b, int high) {
    return high ? (vec){a[2], b[2], a[3], b[3]} : (vec){a[0], b[0], a[1], b[1]};
}
#endif

/* The nearest bfloat16, ties to even, in the top half of each lane. */
DS_INLINE uvec nearest_bf16(vec x) {
    uvec bits = (uvec)x;
    return choose_bits(x != x, (uvec){0} + 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1));
}

/* The value that x would have after a trip through dtype. */
DS_INLINE vec rounded(vec x, int dtype) {
    if (dtype == DS_F32) return x;
    return dtype == DS_F16 ? from_f16(to_f16(x)) : (vec)(nearest_bf16(x) & 0xffff0000);
}

/* Loads and stores move `count` <= LANES elements from index `at`; other lanes read as zero.
 * A tail thus goes through the same arithmetic as the rest, and touches nothing past its end. */
DS_INLINE vec load(const void *base, int dtype, int64_t at, int64_t count) {
    if (dtype == DS_F32) {
        vec x = {0};
        memcpy(&x, (const float *)base + at, count * 4);
        return x;
    }
    hvec half = {0};
    memcpy(&half, (const uint16_t *)base + at, count * 2);
    return dtype == DS_F16 ? from_f16(half) : (vec)(extend(half) << 16);
}

DS_INLINE void store(void *base, int dtype, int64_t at, int64_t count, vec x) {
    if (dtype == DS_F32) {
        memcpy((float *)base + at, &x, count * 4);
        return;
    }
    hvec half = dtype == DS_F16 ? to_f16(x) : shorten(nearest_bf16(x) >> 16);
    memcpy((uint16_t *)base + at, &half, count * 2);
}

/* Hardware prefetchers stop at each 4 KiB page; this runs on into the next. It cannot fault. */
DS_INLINE void fetch_ahead(const void *base, int dtype, int64_t at) {
    __builtin_prefetch((const void *)((uintptr_t)base + at * ds_element_size(dtype) + 1024));
}

/* Expands `statement` once for each dtype, with `name` a constant, so that it is specialised. */
#define FOR_DTYPE(dtype, name, statement)                         \
    switch (dtype) {                                              \
    case DS_F32: { enum { name = DS_F32 }; statement; break; }    \
    case DS_BF16: { enum { name = DS_BF16 }; statement; break; }  \
    default: { enum { name = DS_F16 }; statement; break; }        \
    }
