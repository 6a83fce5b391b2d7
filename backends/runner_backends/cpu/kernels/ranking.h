/* Finding where the top of a row ends, without sorting it. */
#pragma once
#include "tensor.h"

/* Floats in their own order as integers, and back. */
INLINE i64 rank_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, 4);
    return bits < 0 ? -(i64)(bits & INT32_MAX) : bits;
}

INLINE float value_of(i64 rank) {
    uint32_t bits = rank < 0 ? (uint32_t)-rank | 0x80000000u : (uint32_t)rank;
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

/* What the values that reach `bar` weigh together; each weighs 1 without `weights`.
   Both rows are padded to a multiple of LANES, `values` with minus infinity. */
INLINE float weight_from(const float *values, const float *weights, i64 size, float bar) {
    vec even = {0}, odd = {0};
    _Pragma("GCC unroll 2") for (i64 i = 0; i < size; i += LANES) {
        const vec sum = even + (vec)((VEC(values + i) >= bar) & (ivec)(weights ? VEC(weights + i) : splat(1)));
        even = odd, odd = sum;
    }
    return sum_lanes(even + odd);
}

/* The highest bar at which they weigh at least `needed`. */
INLINE float threshold(const float *values, const float *weights, i64 size, float needed) {
    i64 low = rank_of(-INFINITY), high = rank_of(INFINITY);
    while (low < high) {
        const i64 middle = high - (high - low) / 2;
        if (weight_from(values, weights, size, value_of(middle)) >= needed) low = middle;
        else high = middle - 1;
    }
    return value_of(low);
}
