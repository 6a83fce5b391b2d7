/* The primitives of portable.h, for AVX2 with FMA and F16C. */
#pragma once
#include <immintrin.h>

/* This is assembly because the compiler would otherwise move sums between registers, or reload an operand for each
   use. */
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

INLINE vec choose(ivec mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, (vec)mask); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE int lanes_of(ivec mask) { return _mm256_movemask_ps((vec)mask); }

INLINE float sum_lanes(vec v) {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    return (four[0] + four[1]) + (four[2] + four[3]);
}

INLINE float max_lanes(vec v) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    return MAX(MAX(four[0], four[1]), MAX(four[2], four[3]));
}

INLINE vec sum_each(const vec v[LANES]) {
    vec low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    vec high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

INLINE vec max_each(const vec v[LANES]) {
#define MAX_OF_PAIRS(a, b) vmax(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd))
    vec low = MAX_OF_PAIRS(MAX_OF_PAIRS(v[0], v[1]), MAX_OF_PAIRS(v[2], v[3]));
    vec high = MAX_OF_PAIRS(MAX_OF_PAIRS(v[4], v[5]), MAX_OF_PAIRS(v[6], v[7]));
#undef MAX_OF_PAIRS
    return vmax(_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31));
}

INLINE uvec extend_halves(halves h) { return (uvec)_mm256_cvtepu16_epi32((__m128i)h); }

INLINE halves low_halves(uvec x) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

INLINE uvec extend_bytes(const char *source) { return (uvec)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)source)); }
INLINE vec from_int8(bytes b) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, (i64)b))); }
INLINE vec from_float16(halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE halves to_float16(vec x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE uvec load_unsigned(const char *source) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)source)); }

INLINE uvec load_table(const uint8_t table[16]) {
    return (uvec)_mm256_broadcastsi128_si256(_mm_loadu_si128((void *)table));
}

INLINE uvec look_up(uvec table, uvec codes) { return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }

/* Each lane of a and b holds two signed 16-bit integers. Adds both products to the lane's sum. The portable build has
   no such operation: in plain C it is slower than multiplying floats. */
#define ADD_PAIR_PRODUCTS(sum, a, b) \
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)(a), (__m256i)(b))))

/* Stores each lane as a signed byte. With `evens_first`, each eight are in the order 0, 2, 4, 6, 1, 3, 5, 7. */
INLINE void store_bytes(char *out, ivec x, const int evens_first) {
    __m128i packed = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    packed = _mm_packs_epi16(packed, packed);
    _mm_storel_epi64((void *)out, evens_first ? _mm_shuffle_epi8(packed, _mm_setr_epi8(EVENS_FIRST)) : packed);
}

/* With VNNI, ADD_BYTE_PRODUCTS does the same for four unsigned bytes in a and four signed ones in b. */
#if __GNUC__ >= 12 /* older compilers often come with an assembler that lacks AVX-VNNI */
INLINE int has_vnni(void) { return __builtin_cpu_supports("avxvnni") != 0; }
#define ADD_BYTE_PRODUCTS(sum, a, b) __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
INLINE int has_vnni(void) { return 0; }
#define ADD_BYTE_PRODUCTS(sum, a, b) ((void)0)
#endif

/* AMD's processors do from Zen 3 on, which is also the first with VPCLMULQDQ. A thread can be set to read subnormal
   numbers as zero, as torch.set_flush_denormal does. */
INLINE int subnormals_are_fast(void) {
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq") && !_MM_GET_DENORMALS_ZERO_MODE();
}
