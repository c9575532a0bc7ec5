/* Vectors of WIDTH floats. Only multiply-adds and widening loads name an instruction set. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(USE_AVX512) || defined(USE_AVX2)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(UNROLL)
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float Floats __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH)));
typedef int16_t Shorts __attribute__((vector_size(2 * WIDTH)));

#define ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats load(const void *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, Floats v) { memcpy(to, &v, sizeof v); }

/* The first `count` lanes come from memory, the rest are `fill`. */
INLINE Floats load_some(const float *from, int count, float fill) {
    if (count >= WIDTH) return load(from);
    Floats v = splat(fill);
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, Floats v, int count) {
    if (count >= WIDTH) store(to, v);
    else memcpy(to, &v, count * sizeof(float));
}

INLINE Ints lanes(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

INLINE Floats where(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

INLINE Floats fused(Floats a, Floats b, Floats sum) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, sum);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(USE_NEON)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

/* The same, in the sum's own register. In an unrolled loop GCC otherwise moves sums about until it spills them. */
INLINE void accumulate(Floats *sum, Floats a, Floats b) {
#if defined(USE_AVX512) || defined(USE_AVX2)
    Floats held = *sum;
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
    *sum = held;
#else
    *sum = fused(a, b, *sum);
#endif
}

INLINE Floats load_float16(const void *from) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(USE_NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    uint16_t __attribute__((vector_size(2 * WIDTH))) halves;
    memcpy(&halves, from, sizeof halves);
    Bits bits = __builtin_convertvector(halves, Bits);
    Floats size = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
    Bits not_finite = (Bits)(size >= 0x1p16f) & 0x7f800000;
    return (Floats)((Bits)size | not_finite | (bits & 0x8000) << 16);
#endif
}

/* WIDTH pairs of 8-bit integers, in whatever form accumulate_pairs wants them. */
INLINE Floats load_pairs(const void *from) {
#if defined(USE_AVX512)
    return (Floats)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#elif defined(USE_AVX2)
    return (Floats)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif defined(USE_NEON)
    return (Floats)vmovl_s8(vtbl1_s8(vld1_s8(from), (int8x8_t){0, 2, 4, 6, 1, 3, 5, 7}));
#else
    Shorts pairs;
    memcpy(&pairs, from, sizeof pairs);
    return (Floats)__builtin_convertvector(pairs, Ints);
#endif
}

/* Adds each pair's dot product with the two 16-bit integers at `input`. The sums are 32-bit integers. */
INLINE void accumulate_pairs(Floats *sum, Floats pairs, const void *input) {
    int32_t both;
    memcpy(&both, input, sizeof both);
#if defined(USE_AVX512) || defined(USE_AVX2)
    Floats held = *sum, products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(held), "=&v"(products) : "v"(pairs), "v"(both + (Ints){0}));
    *sum = held;
#elif defined(USE_NEON)
    const int16x4_t x = (int16x4_t)vdup_n_s32(both);
    const int32x4_t half_done = vmlal_lane_s16((int32x4_t)*sum, vget_low_s16((int16x8_t)pairs), x, 0);
    *sum = (Floats)vmlal_high_lane_s16(half_done, (int16x8_t)pairs, x, 1);
#else
    *sum = (Floats)((Ints)*sum + ((Ints)((Bits)pairs << 24) >> 24) * (int16_t)both + ((Ints)pairs >> 8) * (both >> 16));
#endif
}

INLINE float sum_lanes(Floats v) {
    float sum = 0;
    for (int i = 0; i < WIDTH; i++) sum += v[i];
    return sum;
}

INLINE float max_lanes(Floats v) {
    float most = v[0];
    for (int i = 1; i < WIDTH; i++) most = MAX(v[i], most);
    return most;
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and the Taylor series for e^r. NaN stays NaN. */
INLINE Floats vector_exp(Floats x) {
    Ints vanishes = x < -87.0f;
    x = where(vanishes, splat(0), where(x > 88.0f, splat(88.0f), x));
    Floats shifted = fused(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    Floats r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));
    static const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    Floats series = splat(1 / 5040.0f);
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
    return where(vanishes, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}

/* For positive, normal x = 2^n m with m near 1: ln(m) = 2 artanh((m - 1) / (m + 1)), by its series. */
INLINE Floats vector_log(Floats x) {
    Ints n = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
    Floats m = (Floats)((Bits)x - ((Bits)n << 23));
    Floats s = (m - 1.0f) / (m + 1.0f), square = s * s;
    static const float terms[] = {2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2};
    Floats series = splat(2 / 9.0f);
    UNROLL for (int i = 0; i < 4; i++) series = fused(series, square, splat(terms[i]));
    return fused(__builtin_convertvector(n, Floats), splat(0.69314718f), series * s);
}
