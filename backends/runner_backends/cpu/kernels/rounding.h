/* Rounding of float32 values to int8, FP8 and FP4, for a layer's inputs and for 8-bit caches.
 * InputQuantization in runner_strategies/rounding.py defines the results, which are matched bit for bit. */
#pragma once
#include "tensor.h"

static const float SMALLEST_SCALE = 1e-30f, FLOAT8_LARGEST = 448;

enum { NOT_ROUNDED, TO_INTEGER, TO_FLOAT8, TO_FLOAT4 }; /* as ROUNDED_TYPES in products.py */

/* The fields of InputQuantization. */
typedef struct {
    Tensor scale, zero_point, global_scale; /* optional: one number, or one for each matrix */
    i64 type, group;                        /* a group of 0 is the whole row */
    i64 symmetric, scale_dtype;
    double least, largest, clip;
} Rounding;

/* What a group of inputs is rounded with. A rounded value stands for (value - zero) * scale. */
typedef struct {
    float scale, zero;
} Grid;

/* Rounds to the nearest value of a type, with ties to even. `x` must be within the type's range. Adding a large number
   pushes the bits that the type lacks out of the mantissa. */
INLINE vec nearest(i64 type, vec x) {
    const vec power = (vec)((uvec)x & 0x7f800000);
    vec large = splat(0x1.8p23f);
    if (type == TO_FLOAT8) large = vmax(power, splat(0x1p-6f)) * 0x1.8p20f;
    else if (type == TO_FLOAT4) large = vmax(power, splat(1)) * 0x1.8p22f;
    return x + large - large;
}

/* Returns `x` in steps of the grid, rounded to `type` and counted from the grid's zero. */
INLINE vec steps_of(i64 type, const Rounding *r, Grid grid, vec x) {
    return nearest(type, clamp(x / grid.scale + grid.zero, r->least, r->largest)) - grid.zero;
}

INLINE int has_zero_point(const Rounding *r) { return r->zero_point.data || !r->symmetric; }

/* Whether a grid is only the scale that `plain_scales` gives. */
INLINE int has_plain_scales(const Rounding *r) { return !r->scale.data && r->symmetric && r->scale_dtype == FLOAT32; }

/* Returns the dynamic scales for inputs of up to these magnitudes. */
INLINE vec plain_scales(const Rounding *r, vec largest) {
    return vmax(largest * (float)r->clip / (float)r->largest, splat(SMALLEST_SCALE));
}

/* Loads a vector, with zeros in the lanes from `count` on. */
INLINE vec first_lanes(const float *source, i64 count) {
    return (vec)((ivec)VEC(source) & (LANE_NUMBERS < (int32_t)count));
}

/* Returns the grid for these `count` inputs of a matrix. It reads whole vectors. */
Grid grid_for(const Rounding *r, i64 matrix, const float *x, i64 count);

/* Replaces each input with the value that it is rounded to. `row` needs a spare vector at its end. */
void round_row(const Rounding *r, i64 matrix, float *row, i64 size);
