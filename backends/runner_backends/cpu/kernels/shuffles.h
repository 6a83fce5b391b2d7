/* Operations that move values between the lanes of vectors. */
#pragma once
#include "vector.h"

#ifdef __AVX2__
#ifdef __AVX512F__
#define X86(operation) _mm512_##operation
#else
#define X86(operation) _mm256_##operation
#endif

/* Transposes four vectors within each 128 bits. */
INLINE void transpose_fours(vec v[4]) {
    const vec low[2] = {X86(unpacklo_ps)(v[0], v[1]), X86(unpacklo_ps)(v[2], v[3])};
    const vec high[2] = {X86(unpackhi_ps)(v[0], v[1]), X86(unpackhi_ps)(v[2], v[3])};
    v[0] = X86(shuffle_ps)(low[0], low[1], 0x44), v[1] = X86(shuffle_ps)(low[0], low[1], 0xee);
    v[2] = X86(shuffle_ps)(high[0], high[1], 0x44), v[3] = X86(shuffle_ps)(high[0], high[1], 0xee);
}

/* Of the 128-bit parts of both vectors, `a` gets those at even places and `b` those at odd ones. */
INLINE void unzip_parts(vec *a, vec *b) {
    const vec first = *a, second = *b;
#ifdef __AVX512F__
    *a = _mm512_shuffle_f32x4(first, second, 0x88), *b = _mm512_shuffle_f32x4(first, second, 0xdd);
#else
    *a = _mm256_permute2f128_ps(first, second, 0x20), *b = _mm256_permute2f128_ps(first, second, 0x31);
#endif
}
#endif

/* Lane j of vector i changes places with lane i of vector j. */
INLINE void transpose(vec v[LANES]) {
#ifdef __AVX2__
    UNROLL for (int i = 0; i < LANES; i += 4) transpose_fours(v + i);
    UNROLL for (int i = 0; i < LANES / 2; i++) unzip_parts(v + i + (i & 4), v + i + (i & 4) + 4);
    UNROLL for (int i = 0; i < LANES - 8; i++) unzip_parts(v + i, v + i + 8);
#else
    float before[LANES][LANES], after[LANES][LANES];
    memcpy(before, v, sizeof before);
    for (int i = 0; i < LANES; i++)
        UNROLL for (int j = 0; j < LANES; j++) after[j][i] = before[i][j];
    memcpy(v, after, sizeof after);
#endif
}

/* Rounds two vectors to bfloat16, and returns their values in order. Subnormal numbers may become zero. */
INLINE vec pack_bfloat16(vec first, vec second) {
#ifdef __AVX512BF16__
    return (vec)_mm512_cvtne2ps_pbh(second, first);
#else
    const halves both[2] = {to_bfloat16(first), to_bfloat16(second)};
    return VEC(both);
#endif
}

/* `a` and `b` hold 16-bit values. Lane i of the two results, taken as one row, gets value i of each. */
INLINE void zip_halves(vec a, vec b, vec out[2]) {
#ifdef __AVX512F__
    const uvec from = (uvec)LANE_NUMBERS * 0x10001 + (2 * LANES << 16);
    out[0] = (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)from, (__m512i)b);
    out[1] = (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(from + LANES * 0x10001), (__m512i)b);
#else
    const halves *first = (const halves *)&a, *second = (const halves *)&b;
    UNROLL for (int h = 0; h < 2; h++) out[h] = (vec)(extend_halves(first[h]) | extend_halves(second[h]) << 16);
#endif
}

/* Loads a vector of which only the first `count` bytes may exist. The others are zero. */
INLINE vec load_bytes(const char *source, i64 count) {
    if (count >= (i64)sizeof(vec)) return VEC(source);
#ifdef __AVX512F__
    return (vec)_mm512_maskz_loadu_epi8((1ull << MAX(count, 0)) - 1, source);
#else
    char tail[sizeof(vec)] = {0};
    return VEC(memcpy(tail, source, MAX(count, 0)));
#endif
}
