/* The microkernel of tile.h, specialised for each shape and dtype. */
#include "tile.h"

/* With TALL rows or more, the panel does not stay in the L1 cache. It is prefetched again, FETCH_AGAIN bytes before its
   use. */
enum { TALL = 7, FETCH_AGAIN = 1024 };

/* The const arguments must be literals at the call, so that the loops unroll and the sums stay in registers. */
INLINE void tile(const int rows, const int panels, const i64 dtype, const Product *p, Columns sums[]) {
    Columns total[TILE_ROWS];
    UNROLL for (int i = 0; i < rows * panels; i++) total[i][0] = total[i][1] = splat(0);
    const float *left[3] = {p->left, p->left + 4 * p->left_row, p->left + 8 * p->left_row};
    const char *right = p->right, *ahead = p->ahead;
    const i64 row_bytes = p->left_row * sizeof(float), left_step = p->left_step, ahead_step = p->ahead_step;
    const i64 right_step = p->right_step, right_panel = p->right_panel;
    i64 apart[4] = {0, row_bytes, 2 * row_bytes, 3 * row_bytes};
    __asm__("" : "+r"(apart[2]), "+r"(apart[3])); /* keeps the compiler from recomputing these for every term */
    _Pragma("GCC unroll 2") for (i64 k = p->depth; k > 0; k--) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Columns weights;
            fetch_weights(ahead + panel * right_panel, term_bytes(dtype));
            if (rows >= TALL) fetch(right + FETCH_AGAIN, term_bytes(dtype));
            load_term(dtype, right + panel * right_panel, weights);
            UNROLL for (int row = 0; row < rows; row++) {
                vec x = splat(*(const float *)((const char *)left[row / 4] + apart[row % 4]));
                UNROLL for (int h = 0; h < 2; h++) {
                    if (dtype == TWO_BFLOAT16) ADD_TWO_PRODUCTS(total[row * panels + panel][h], x, weights[h]);
                    else ADD_PRODUCT(total[row * panels + panel][h], x, weights[h]);
                }
            }
        }
        UNROLL for (int i = 0; 4 * i < rows; i++) {
            left[i] += left_step;
            /* This keeps the compiler from holding an offset for each row, which would exhaust the registers. */
            __asm__("" : "+r"(left[i]));
        }
        right += right_step, ahead += ahead_step;
    }
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] = total[i][0], sums[i][1] = total[i][1];
}

#define ROWS(count) \
    case count: \
        if (panels == 1 && count <= TILE_ROWS) tile(count, 1, dtype, p, sums); \
        else if (2 * count <= TILE_ROWS) tile(count, 2, dtype, p, sums); \
        break;

INLINE void any_tile(i64 rows, i64 panels, const i64 dtype, const Product *p, Columns sums[]) {
    switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12) }
}

void multiply_tile(const Product *p, i64 rows, i64 panels, Columns sums[]) {
    if (TWO_AT_ONCE && p->dtype == TWO_BFLOAT16) return any_tile(rows, panels, TWO_BFLOAT16, p, sums);
    if (CONVERTS_HALVES && p->dtype == FLOAT8_AS_HALF) return any_tile(rows, panels, FLOAT8_AS_HALF, p, sums);
    switch (p->dtype) {
    case FLOAT32: return any_tile(rows, panels, FLOAT32, p, sums);
    case BFLOAT16: return any_tile(rows, panels, BFLOAT16, p, sums);
    case FLOAT16: return any_tile(rows, panels, FLOAT16, p, sums);
    case INT8: return any_tile(rows, panels, INT8, p, sums);
    default: return any_tile(rows, panels, FLOAT8, p, sums);
    }
}

void times_panel(i64 dtype, const float *left, i64 left_row, i64 left_step, i64 rows, const void *panel, i64 depth,
                 Columns sums[]) {
    Product p = {left, left_row, left_step, panel, dtype, depth, sizeof(Columns), .ahead = panel};
    for (i64 tiles = ceil_div(rows, TILE_ROWS), count; tiles; tiles--, rows -= count, sums += count) {
        multiply_tile(&p, count = ceil_div(rows, tiles), 1, sums);
        p.left += count * left_row;
    }
}
