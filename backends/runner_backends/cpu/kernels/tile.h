/* The one matrix product: a few rows of float32 times panels of 16 columns, summed in registers. */
#pragma once
#include "tensor.h"

/* 6 x 16 sums, two weight vectors and a broadcast fill AVX2's sixteen registers. */
enum { PANEL = 16, TILE_ROWS = 6 };

typedef vec Columns[2]; /* one row of a panel */

typedef struct {
    const float *left;
    i64 left_row, left_step; /* floats between rows, and between terms of the sum */
    const char *right;
    i64 dtype, depth;
    i64 right_step, right_panel; /* bytes between terms, and to a second panel */
    const char *ahead;           /* memory that is needed next, fetched `ahead_step` bytes a term */
    i64 ahead_step;
} Product;

INLINE i64 term_bytes(i64 dtype) { return PANEL * (dtype == FLOAT32 ? 4 : dtype == INT8 || dtype == FLOAT8 ? 1 : 2); }

/* Sixteen stored values. In bfloat16 and FP8 the even ones fill the first vector: widening is shifts and masks. */
INLINE void load_term(const i64 dtype, const char *term, Columns out) {
    if (dtype == BFLOAT16) {
        uvec pairs = *(const uvec *)term;
        out[0] = (vec)(pairs << 16);
        out[1] = (vec)(pairs & 0xffff0000);
    } else if (dtype == FLOAT8) {
        from_float8(term, out);
    } else {
        UNROLL for (int h = 0; h < 2; h++) {
            const char *half = term + h * term_bytes(dtype) / 2;
            out[h] = dtype == INT8 ? from_int8(*(const bytes *)half) : load_as(dtype, half);
        }
    }
}

/* Where `load_term` puts the stored value `i` of a 16- or 32-bit type. */
INLINE i64 lane_of(i64 dtype, i64 i) { return dtype == BFLOAT16 ? i - i % PANEL + i % 2 * LANES + i % PANEL / 2 : i; }

/* sums[row * panels + panel] = left @ right, for one or two panels and at most TILE_ROWS sums. */
void multiply_tile(const Product *p, i64 rows, i64 panels, Columns sums[]);

/* Any number of rows times one dense float32 panel. */
void times_panel(const float *left, i64 left_row, i64 left_step, i64 rows, const void *panel, i64 depth,
                 Columns sums[]);
