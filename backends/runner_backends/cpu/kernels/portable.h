/* vector.h's primitives for any processor. They compile to SSE2 or NEON. */
#pragma once

#define ADD_PRODUCT(sum, a, b) ((sum) += (a) * (b))

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* Both return b where a is NaN. */
INLINE vec vmax(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return choose(a < b, a, b); }

/* Returns a bitmask with one bit for each lane that is set. */
INLINE int lanes_of(ivec mask) {
    const ivec bits = mask & (ivec){1, 2, 4, 8, 16, 32, 64, 128};
    return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
}

INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

INLINE float max_lanes(vec v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}

/* Lane i of the result is the sum of v[i]. */
INLINE vec sum_each(const vec v[LANES]) {
    vec sums = {0};
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(v[i]);
    return sums;
}

/* Lane i of the result is the largest value of v[i]. */
INLINE vec max_each(const vec v[LANES]) {
    vec tops = {0};
    UNROLL for (int i = 0; i < LANES; i++) tops[i] = max_lanes(v[i]);
    return tops;
}

INLINE uvec extend_halves(halves h) { return __builtin_convertvector(h, uvec); }

/* Packs each lane into 16 bits. The high 16 bits must be zero. */
INLINE halves low_halves(uvec x) { return __builtin_convertvector(x, halves); }

/* Loads two bytes into each lane, each sign-extended to 16 bits. */
INLINE uvec extend_bytes(const char *source) {
    typedef int8_t narrow __attribute__((vector_size(16), aligned(1), may_alias));
    typedef int16_t wide __attribute__((vector_size(32)));
    return (uvec)__builtin_convertvector(*(const narrow *)source, wide);
}

/* It widens in two steps, because GCC would otherwise take one byte at a time. */
INLINE vec from_int8(bytes b) {
    typedef int16_t shorts __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector(__builtin_convertvector(__builtin_convertvector(b, shorts), ivec), vec);
}

INLINE vec from_float16(halves h) {
    uvec bits = extend_halves(h), magnitude = (bits & 0x7fff) << 13;
    vec value = choose(magnitude >= 0x7c00 << 13, (vec)(magnitude | 0x7f800000), (vec)magnitude * 0x1p112f);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
}

INLINE halves to_float16(vec x) {
    uvec magnitude = (uvec)x & 0x7fffffff;
    uvec normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)((vec)magnitude + 0.5f) - (126u << 23);
    vec bits = choose((vec)magnitude < 0x1p-14f, (vec)subnormal, (vec)normal);
    bits = choose((vec)magnitude >= 65520.0f, (vec)((uvec){0} + 0x7c00), bits);
    bits = choose(x != x, (vec)((uvec){0} + 0x7e00), bits);
    return low_halves((uvec)bits | ((uvec)x >> 16 & 0x8000));
}

/* Loads one byte into each lane, without a sign. */
INLINE uvec load_unsigned(const char *source) {
    typedef uint8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const narrow *)source, uvec);
}

/* Loads a table for `look_up`. */
INLINE uvec load_table(const uint8_t table[16]) {
    uvec loaded = {0};
    memcpy(&loaded, table, 16);
    return loaded;
}

/* Replaces each byte, which must be below 16, with that entry of the table. */
INLINE uvec look_up(uvec table, uvec codes) {
    typedef uint8_t sixteen __attribute__((vector_size(16)));
    union {
        uvec whole;
        sixteen halves[2];
    } entries = {table}, bytes = {codes};
    for (int h = 0; h < 2; h++) {
#ifdef __clang__
        for (int i = 0; i < 16; i++) bytes.halves[h][i] = entries.halves[0][bytes.halves[h][i]];
#else
        bytes.halves[h] = __builtin_shuffle(entries.halves[0], bytes.halves[h]);
#endif
    }
    return bytes.whole;
}

/* Whether this thread multiplies subnormal numbers exactly and at full speed. */
INLINE int subnormals_are_fast(void) { return 0; }
