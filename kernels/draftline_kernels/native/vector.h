/* Vectors of WIDTH floats. Only fused multiply-add and widening loads name an instruction set. */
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

INLINE Floats load_int8(const void *from) {
#if defined(USE_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(USE_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#elif defined(USE_NEON)
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))));
#else
    int8_t __attribute__((vector_size(WIDTH))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(__builtin_convertvector(bytes, Ints), Floats);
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
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Floats shifted = fused(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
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
