/* Vectors of LANES floats, in the compiler's vector extensions. The primitives that differ between instruction sets
   have a header for each set, and are documented in portable.h. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Hides a value from the compiler, which would otherwise precompute more from it than there are registers for. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#define EVENS_FIRST 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15 /* see store_bytes */

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "portable.h"
#endif

#define VEC(address) (*(vec *)(address))
#define LANE_NUMBERS (*(const ivec *)(const int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE void fetch(const char *address, i64 size) {
    for (i64 i = 0; i < size; i += 64) __builtin_prefetch(address + i);
}

/* Prefetches into the L2 cache only, which can have more lines in flight than L1. */
INLINE void fetch_far(const char *address, i64 size) {
    for (i64 i = 0; i < size; i += 64) __builtin_prefetch(address + i, 0, 2);
}

INLINE vec splat(float x) { return x - (vec){0}; } /* adding zero would lose the sign of -0 */
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE int any(ivec mask) { return lanes_of(mask) != 0; }

/* NaN stays NaN. */
INLINE vec clamp(vec x, float least, float largest) { return vmin(splat(largest), vmax(splat(least), x)); }

/* Computes e^x as 2^n e^r, with |r| <= ln(2)/2. The result is exactly zero below -87, so a masked score has no
   weight. */
INLINE vec vexp(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves n in the low bits */
    vec clamped = vmin(splat(88), vmax(splat(-87), x));
    vec shifted = clamped * 1.44269504f + rounder, n = shifted - rounder;
    vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ), series, n);
#else
    return choose(x < -87, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
#endif
}

INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }
INLINE vec vtanh(vec x) { return 2 * vsigmoid(2 * x) - 1; }

INLINE vec from_bfloat16(halves h) { return (vec)(extend_halves(h) << 16); }

INLINE halves to_bfloat16(vec x) {
#ifdef __AVX512BF16__
    enum { SUBNORMAL = 0x20 }; /* the instruction would flush these to zero */
    if (__builtin_expect(!_mm512_fpclass_ps_mask(x, SUBNORMAL), 1)) return (halves)_mm512_cvtneps_pbh(x);
#endif
    const uvec bits = (uvec)x;
    return low_halves((uvec)choose(x != x, splat(NAN), (vec)(bits + 0x7fff + (bits >> 16 & 1))) >> 16);
}

/* Loads two vectors of FP8 e4m3 values: those at even indices, then those at odd ones. The bits move into a float32
   without rebiasing the exponent, so each result is too small by a factor of 2^120. */
INLINE void from_float8(const char *source, vec out[2]) {
    const uvec pairs = extend_bytes(source);
    out[0] = (vec)(pairs << 20 & 0x87f00000);
    out[1] = (vec)(pairs << 4 & 0x87f00000);
}

/* Loads one vector of FP8 e4m3 values, in order and at their true size. */
INLINE vec load_float8(const char *source) {
    return (vec)((uvec)((ivec)(load_unsigned(source) << 24) >> 4) & 0x87f00000) * 0x1p120f;
}

static const float FLOAT8_AS_HALF_GAIN = 0x1p8f;

/* Loads two vectors of FP8 e4m3 values in order, each too small by FLOAT8_AS_HALF_GAIN. Going by way of float16 is
   slower on AMD's processors, but makes no subnormal floats, which are very slow on Intel's. */
INLINE void from_float8_as_half(const char *source, vec out[2]) {
    const union {
        uvec both;
        halves each[2];
    } bits = {extend_bytes(source) << 7 & 0xbf80bf80};
    out[0] = from_float16(bits.each[0]), out[1] = from_float16(bits.each[1]);
}
