/* The primitives of portable.h, for AVX-512 (F, BW, DQ and VL). */
#pragma once
#include <immintrin.h>

#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

#ifdef __AVX512BF16__
/* Each lane of a and b holds two bfloat16 values. Both products are exact, and are added in float32. */
#define ADD_TWO_PRODUCTS(sum, a, b) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

INLINE vec choose(ivec mask, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_movepi32_mask((__m512i)mask), no, yes);
}

INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE int lanes_of(ivec mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE float sum_lanes(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vec v) { return _mm512_reduce_max_ps(v); }

INLINE vec reduce_each(const int largest, const vec v[LANES]) {
    const ivec even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    vec parts[LANES];
    UNROLL for (int i = 0; i < LANES; i++) parts[i] = v[i];
    UNROLL for (int count = LANES / 2; count; count /= 2)
        UNROLL for (int i = 0; i < count; i++) {
            const vec evens = _mm512_permutex2var_ps(parts[2 * i], (__m512i)even, parts[2 * i + 1]);
            const vec odds = _mm512_permutex2var_ps(parts[2 * i], (__m512i)(even + 1), parts[2 * i + 1]);
            if (largest) parts[i] = vmax(evens, odds);
            else parts[i] = evens + odds;
        }
    return parts[0];
}

INLINE vec sum_each(const vec v[LANES]) { return reduce_each(0, v); }
INLINE vec max_each(const vec v[LANES]) { return reduce_each(1, v); }

INLINE uvec extend_halves(halves h) { return (uvec)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE halves low_halves(uvec x) { return (halves)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE uvec extend_bytes(const char *source) { return (uvec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((void *)source)); }
INLINE vec from_int8(bytes b) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)b)); }
INLINE vec from_float16(halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE halves to_float16(vec x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE uvec load_unsigned(const char *source) { return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((void *)source)); }

INLINE uvec load_table(const uint8_t table[16]) { return (uvec)_mm512_broadcast_i32x4(_mm_loadu_si128((void *)table)); }
INLINE uvec look_up(uvec table, uvec codes) { return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }

#define ADD_PAIR_PRODUCTS(sum, a, b) \
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)(a), (__m512i)(b))))

INLINE void store_bytes(char *out, ivec x, const int evens_first) {
    const __m128i packed = _mm512_cvtepi32_epi8((__m512i)x);
    _mm_storeu_si128((void *)out, evens_first ? _mm_shuffle_epi8(packed, _mm_setr_epi8(EVENS_FIRST)) : packed);
}

INLINE int has_vnni(void) { return __builtin_cpu_supports("avx512vnni") != 0; }
#define ADD_BYTE_PRODUCTS(sum, a, b) __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INLINE int subnormals_are_fast(void) { return 0; }
