/* Finds the cutoff of a top-k or top-p by binary search, without sorting. */
#pragma once
#include "tensor.h"

/* Maps floats to integers that have the same order. `value_of` is the inverse. */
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

/* Returns the total weight of the values that are at least `min_kept`. Without `weights`, it counts them. Both rows
   must be padded to a multiple of LANES, `values` with minus infinity. */
INLINE float weight_from(const float *values, const float *weights, i64 size, float min_kept) {
    vec even = {0}, odd = {0};
    _Pragma("GCC unroll 2") for (i64 i = 0; i < size; i += LANES) {
        const vec sum = even + (vec)((VEC(values + i) >= min_kept) & (ivec)(weights ? VEC(weights + i) : splat(1)));
        even = odd, odd = sum;
    }
    return sum_lanes(even + odd);
}

/* Returns the highest cutoff for which the values at or above it have a total weight of at least `needed`. */
INLINE float threshold(const float *values, const float *weights, i64 size, float needed) {
    i64 low = rank_of(-INFINITY), high = rank_of(INFINITY);
    while (low < high) {
        const i64 middle = high - (high - low) / 2;
        if (weight_from(values, weights, size, value_of(middle)) >= needed) low = middle;
        else high = middle - 1;
    }
    return value_of(low);
}
