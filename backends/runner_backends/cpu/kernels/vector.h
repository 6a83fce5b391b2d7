/* Eight floats at a time, in the compiler's vector extensions: one source serves AVX2, SSE2 and NEON. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { LANES = 8 };
typedef int64_t i64;
typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t uvec __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(16), aligned(1), may_alias));
typedef int8_t bytes __attribute__((vector_size(8), aligned(1), may_alias));

#define VEC(address) (*(vec *)(address))
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7})

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE void fetch(const char *address, i64 size) {
    for (i64 i = 0; i < size; i += 64) __builtin_prefetch(address + i);
}

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }

/* vmax and vmin return b where a is NaN. */
#ifdef __AVX2__
INLINE vec choose(ivec mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)mask); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
#else
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec vmax(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return choose(a < b, a, b); }
#endif

/* Left alone, the compiler moves sums between registers, or loads an operand again for each use. */
#ifdef __AVX2__
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) += (a) * (b))
#endif

/* A bit for each lane that is set. */
INLINE int lanes_of(ivec mask) {
#ifdef __AVX2__
    return _mm256_movemask_ps((vec)mask);
#else
    const ivec bits = mask & (ivec){1, 2, 4, 8, 16, 32, 64, 128};
    return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
#endif
}

INLINE int any(ivec mask) { return lanes_of(mask) != 0; }

INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

INLINE float max_lanes(vec v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}

/* Lane i of the result is the sum of v[i]. */
INLINE vec sum_each(const vec v[LANES]) {
#ifdef __AVX2__
    vec low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    vec high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
    vec sums = {0};
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(v[i]);
    return sums;
#endif
}

/* e^x = 2^n e^r with |r| <= ln(2)/2. Exactly zero below -87, so a masked score weighs nothing. */
INLINE vec vexp(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves n in the low bits */
    vec clamped = vmin(splat(88), vmax(splat(-87), x));
    vec shifted = clamped * 1.44269504f + rounder, n = shifted - rounder;
    vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return choose(x < -87, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }
INLINE vec vtanh(vec x) { return 2 * vsigmoid(2 * x) - 1; }

INLINE vec from_bfloat16(halves h) {
#ifdef __AVX2__
    return (vec)((uvec)_mm256_cvtepu16_epi32((__m128i)h) << 16);
#else
    return (vec)(__builtin_convertvector(h, uvec) << 16);
#endif
}

INLINE halves to_bfloat16(vec x) {
    uvec bits = (uvec)x;
    uvec rounded = (uvec)choose(x != x, splat(NAN), (vec)(bits + 0x7fff + (bits >> 16 & 1))) >> 16;
#ifdef __AVX2__
    const __m256i wide = (__m256i)rounded;
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
    return __builtin_convertvector(rounded, halves);
#endif
}

INLINE vec from_float16(halves h) {
#ifdef __AVX2__
    return _mm256_cvtph_ps((__m128i)h);
#else
    uvec bits = __builtin_convertvector(h, uvec), magnitude = (bits & 0x7fff) << 13;
    vec value = choose(magnitude >= 0x7c00 << 13, (vec)(magnitude | 0x7f800000), (vec)magnitude * 0x1p112f);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
#endif
}

INLINE halves to_float16(vec x) {
#ifdef __AVX2__
    return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uvec magnitude = (uvec)x & 0x7fffffff;
    uvec normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)((vec)magnitude + 0.5f) - (126u << 23);
    vec bits = choose((vec)magnitude < 0x1p-14f, (vec)subnormal, (vec)normal);
    bits = choose((vec)magnitude >= 65520.0f, (vec)((uvec){0} + 0x7c00), bits);
    bits = choose(x != x, (vec)((uvec){0} + 0x7e00), bits);
    return __builtin_convertvector((uvec)bits | ((uvec)x >> 16 & 0x8000), halves);
#endif
}

INLINE vec from_int8(bytes b) {
#ifdef __AVX2__
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, (i64)b)));
#else
    return __builtin_convertvector(__builtin_convertvector(b, ivec), vec);
#endif
}

/* Sixteen e4m3 values, the even ones first. Their bits move into a float32 unchanged, so each is 2^120 too small. */
INLINE void from_float8(const char *source, vec out[2]) {
#ifdef __AVX2__
    const uvec pairs = (uvec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)source));
#else
    typedef int8_t narrow __attribute__((vector_size(16), aligned(1), may_alias));
    typedef int16_t wide __attribute__((vector_size(32)));
    const uvec pairs = (uvec)__builtin_convertvector(*(const narrow *)source, wide);
#endif
    out[0] = (vec)(pairs << 20 & 0x87f00000);
    out[1] = (vec)(pairs << 4 & 0x87f00000);
}
