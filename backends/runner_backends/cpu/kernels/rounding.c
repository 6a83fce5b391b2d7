/* What a quantised layer does to its input before the product: the Kronecker transform, and rounding. */
#include "rounding.h"
#include "tile.h"

/* Returns one matrix's number, from a tensor with one for each matrix or one for all. Without data, `otherwise`. */
INLINE float of_matrix(const Tensor *numbers, i64 matrix, float otherwise) {
    return numbers->data ? real(numbers, numbers->shape[0] > 1 ? matrix % numbers->shape[0] : 0, 0) : otherwise;
}

Grid grid_for(const Rounding *r, i64 matrix, const float *x, i64 count) {
    if (r->scale.data) return (Grid){of_matrix(&r->scale, matrix, 1), of_matrix(&r->zero_point, matrix, 0)};
    vec above = {0}, below = {0};
    for (i64 i = 0; i < count; i += LANES) {
        const vec values = first_lanes(x + i, count - i);
        above = vmax(values, above), below = vmax(-values, below);
    }
    const float least = r->least, largest = r->largest;
    if (!r->symmetric) {
        const float low = -max_lanes(below), scale = MAX((max_lanes(above) - low) / (largest - least), SMALLEST_SCALE);
        return (Grid){scale, rintf(least - low / scale)};
    }
    float scale = plain_scales(r, splat(max_lanes(vmax(above, below))))[0];
    if (r->scale_dtype == FLOAT8_E8M0) { /* any bit of the mantissa carries into the exponent */
        scale = ((vec)(((uvec)splat(scale) + 0x7fffff) & 0x7f800000))[0];
    } else if (r->scale_dtype == FLOAT8) {
        const float unit = of_matrix(&r->global_scale, matrix, 1);
        scale = MAX(nearest(TO_FLOAT8, splat(MIN(scale / unit, FLOAT8_LARGEST)))[0] * unit, SMALLEST_SCALE);
    }
    return (Grid){scale, 0};
}

void round_row(const Rounding *r, i64 matrix, float *row, i64 size) {
    const i64 group = r->group ? r->group : size;
    for (i64 start = 0; start < size; start += group) {
        const i64 end = MIN(start + group, size);
        const Grid grid = grid_for(r, matrix, row + start, end - start);
        for (i64 i = start; i < end; i += LANES) {
            const vec x = VEC(row + i);
            VEC(row + i) = choose(LANE_NUMBERS < (int32_t)(end - i), steps_of(r->type, r, grid, x) * grid.scale, x);
        }
    }
}

typedef struct {
    Tensor out, x; /* [tokens, size]; `out` is float32 */
    Tensor left;   /* [a, a or fewer] */
    Tensor right;  /* [b, b], with its rows padded to whole panels */
} Transform;

/* Views each token as a matrix X of [a, b], and computes left.T @ X @ right. */
KERNEL(kronecker_transform, Transform) {
    const i64 height = a->left.shape[0], width = a->right.shape[0], stride = a->right.shape[1];
    float *x = scratch((height + TILE_ROWS) * stride), *mixed = x + height * stride;
    EACH_ROW(token, a->x.shape[0]) {
        memset(x, 0, height * stride * sizeof(float));
        for (i64 i = 0; i < height; i++) widen(x + i * stride, at(&a->x, token, i * width, 0), a->x.dtype, width);
        for (i64 first = 0; first < a->left.shape[1]; first += TILE_ROWS) {
            const i64 rows = MIN(TILE_ROWS, a->left.shape[1] - first), step = stride * sizeof(float);
            Columns sums[TILE_ROWS];
            for (i64 j = 0; j < width; j += PANEL) {
                const float *left = (const float *)at(&a->left, 0, first, 0);
                const Product p = {left, 1, a->left.stride[0], (char *)(x + j), FLOAT32, height, step, 0, (char *)x};
                multiply_tile(&p, rows, 1, sums);
                for (i64 i = 0; i < rows; i++) memcpy(mixed + i * stride + j, sums[i], sizeof(Columns));
            }
            for (i64 j = 0; j < width; j += PANEL) {
                const Product p = {mixed, stride, 1, at(&a->right, 0, j, 0), FLOAT32, width, step, 0, (char *)x};
                multiply_tile(&p, rows, 1, sums);
                for (i64 i = 0; i < rows; i++)
                    narrow_as(FLOAT32, at(&a->out, token, (first + i) * width + j, 0), (float *)sums[i],
                              MIN(PANEL, width - j));
            }
        }
    }
}
