/* The product of tile.h, compiled once for each shape and type. */
#include "tile.h"

/* The const arguments must be literals at the call. */
INLINE void tile(const int rows, const int panels, const i64 dtype, const Product *p, Columns sums[]) {
    Columns total[TILE_ROWS];
    UNROLL for (int i = 0; i < rows * panels; i++) total[i][0] = total[i][1] = splat(0);
    const float *left = p->left;
    const char *right = p->right, *ahead = p->ahead;
    const i64 left_row = p->left_row, left_step = p->left_step, ahead_step = p->ahead_step;
    const i64 right_step = p->right_step, right_panel = p->right_panel;
    _Pragma("GCC unroll 2") for (i64 k = p->depth; k > 0; k--) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Columns weights;
            __builtin_prefetch(ahead + panel * right_panel);
            load_term(dtype, right + panel * right_panel, weights);
            UNROLL for (int row = 0; row < rows; row++) {
                vec x = splat(left[row * left_row]);
                UNROLL for (int h = 0; h < 2; h++) ADD_PRODUCT(total[row * panels + panel][h], x, weights[h]);
            }
        }
        left += left_step, right += right_step, ahead += ahead_step;
    }
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] = total[i][0], sums[i][1] = total[i][1];
}

INLINE void any_tile(i64 rows, i64 panels, const i64 dtype, const Product *p, Columns sums[]) {
    switch (panels == 1 ? rows : -rows) {
    case -1: tile(1, 2, dtype, p, sums); break;
    case -2: tile(2, 2, dtype, p, sums); break;
    case -3: tile(3, 2, dtype, p, sums); break;
    case 1: tile(1, 1, dtype, p, sums); break;
    case 2: tile(2, 1, dtype, p, sums); break;
    case 3: tile(3, 1, dtype, p, sums); break;
    case 4: tile(4, 1, dtype, p, sums); break;
    case 5: tile(5, 1, dtype, p, sums); break;
    default: tile(6, 1, dtype, p, sums);
    }
}

void multiply_tile(const Product *p, i64 rows, i64 panels, Columns sums[]) {
    switch (p->dtype) {
    case FLOAT32: any_tile(rows, panels, FLOAT32, p, sums); break;
    case BFLOAT16: any_tile(rows, panels, BFLOAT16, p, sums); break;
    case FLOAT16: any_tile(rows, panels, FLOAT16, p, sums); break;
    case INT8: any_tile(rows, panels, INT8, p, sums); break;
    default: any_tile(rows, panels, FLOAT8, p, sums);
    }
}

void times_panel(const float *left, i64 left_row, i64 left_step, i64 rows, const void *panel, i64 depth,
                 Columns sums[]) {
    Product p = {left, left_row, left_step, panel, FLOAT32, depth, sizeof(Columns), .ahead = panel};
    for (i64 row = 0; row < rows; row += TILE_ROWS, p.left += TILE_ROWS * left_row)
        any_tile(rows - row, 1, FLOAT32, &p, sums + row);
}
