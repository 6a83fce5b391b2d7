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

/* The largest threshold at which the values that reach it weigh at least `needed`; each weighs 1 without
   `weights`. Both rows are padded to a multiple of LANES, `values` with minus infinity. */
INLINE float threshold(const float *values, const float *weights, i64 size, float needed) {
    i64 low = rank_of(-INFINITY), high = rank_of(INFINITY);
    while (low < high) {
        const i64 middle = high - (high - low) / 2;
        const float bar = value_of(middle);
        vec even = {0}, odd = {0};
        for (i64 i = 0; i < size; i += LANES) {
            const vec sum = even + choose(VEC(values + i) >= bar, weights ? VEC(weights + i) : splat(1), splat(0));
            even = odd, odd = sum;
        }
        if (sum_lanes(even + odd) >= needed) low = middle;
        else high = middle - 1;
    }
    return value_of(low);
}
