/* The one matrix product: a few rows of float32 times panels of 16 columns, summed in registers. */
#pragma once
#include "tensor.h"

/* 6 x 16 sums, two weight vectors and a broadcast fill AVX2's sixteen registers. */
enum { PANEL = 16, TILE_ROWS = 6 };

/* Left alone, the compiler loads every row's broadcast first, and then has too few registers for the sums. */
#ifdef __AVX2__
#define FINISH(a, b) __asm__ volatile("" : "+x"(a), "+x"(b))
#else
#define FINISH(a, b)
#endif

typedef struct {
    const float *left;
    i64 left_row, left_step; /* floats between rows, and between terms of the sum */
    const char *right;       /* [depth][PANEL] */
    i64 right_panel;         /* bytes to the next panel */
    i64 depth;
    const char *ahead; /* memory that is needed next, fetched `ahead_step` bytes a term */
    i64 ahead_step;
} Product;

INLINE i64 term_bytes(i64 dtype) { return PANEL * (dtype == FLOAT32 ? 4 : dtype == INT8 || dtype == FLOAT8 ? 1 : 2); }

INLINE void load_term(const i64 dtype, const char *term, vec out[2]) {
    if (dtype == BFLOAT16) { /* columns i and i + 8 share a lane, so widening is a shift and a mask */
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

/* sums[row * panels + panel] = left @ right. The const arguments must be literals at the call. */
INLINE void tile(const int rows, const int panels, const i64 dtype, const Product *p, vec sums[][2]) {
    vec total[TILE_ROWS][2];
    UNROLL for (int i = 0; i < rows * panels; i++) total[i][0] = total[i][1] = splat(0);
    const float *left = p->left;
    const char *right = p->right, *ahead = p->ahead;
    const i64 left_row = p->left_row, left_step = p->left_step, right_panel = p->right_panel;
    const i64 ahead_step = p->ahead_step;
    _Pragma("GCC unroll 2") for (i64 k = p->depth; k > 0; k--) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            vec weights[2];
            __builtin_prefetch(ahead + panel * right_panel);
            load_term(dtype, right + panel * right_panel, weights);
            UNROLL for (int row = 0; row < rows; row++) {
                vec x = splat(left[row * left_row]);
                total[row * panels + panel][0] += x * weights[0];
                total[row * panels + panel][1] += x * weights[1];
                FINISH(total[row * panels + panel][0], total[row * panels + panel][1]);
            }
        }
        left += left_step, right += term_bytes(dtype), ahead += ahead_step;
    }
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] = total[i][0], sums[i][1] = total[i][1];
}

/* `tile` for a number of rows known only at run time, on one panel. */
INLINE void any_tile(i64 rows, const i64 dtype, const Product *p, vec sums[][2]) {
    switch (rows) {
    case 1: tile(1, 1, dtype, p, sums); break;
    case 2: tile(2, 1, dtype, p, sums); break;
    case 3: tile(3, 1, dtype, p, sums); break;
    case 4: tile(4, 1, dtype, p, sums); break;
    case 5: tile(5, 1, dtype, p, sums); break;
    default: tile(6, 1, dtype, p, sums);
    }
}

/* Any number of rows times one float32 panel. */
INLINE void times_panel(Product p, i64 rows, vec sums[][2]) {
    p.ahead = p.right;
    for (i64 row = 0; row < rows; row += TILE_ROWS, p.left += TILE_ROWS * p.left_row)
        any_tile(rows - row, FLOAT32, &p, sums + row);
}
