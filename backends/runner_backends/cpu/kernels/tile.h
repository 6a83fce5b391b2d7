/* The matrix microkernel that all products use. A tile is a few rows times one or two panels, accumulated in float32
   registers. A panel is PANEL columns of the right-hand matrix, two vectors wide. A term is one step along the inner
   dimension. */
#pragma once
#include "tensor.h"

/* The sums take three quarters of the registers: 12 of AVX2's 16, and 24 of AVX-512's 32. */
enum { PANEL = 2 * LANES, TILE_ROWS = LANES * 3 / 4 };

/* An extra dtype for processors with a bfloat16 dot product. Each 32-bit lane of both operands holds two consecutive
   terms in bfloat16. */
enum { TWO_BFLOAT16 = DTYPES };
#ifdef ADD_TWO_PRODUCTS
enum { TWO_AT_ONCE = 1 };
#else
enum { TWO_AT_ONCE = 0 };
#define ADD_TWO_PRODUCTS(sum, a, b) __builtin_unreachable()
#endif

/* Another for FP8 that is loaded with `from_float8_as_half`. It helps only if the processor converts float16. */
enum { FLOAT8_AS_HALF = DTYPES + 1 };
#ifdef __F16C__
enum { CONVERTS_HALVES = 1 };
#else
enum { CONVERTS_HALVES = 0 };
#endif

/* On a processor with a bfloat16 dot product, bfloat16 weights are packed as TWO_BFLOAT16. */
INLINE int packed_in_twos(const Tensor *weight) { return TWO_AT_ONCE && weight->dtype == BFLOAT16; }

/* `from_float8` gives weights that are too small by 2^120. The inputs are multiplied by this part of that factor, so
   that no product underflows. The packed scales hold the rest. */
static const float FLOAT8_INPUT_GAIN = 0x1p80f;

typedef vec Columns[2]; /* one row of a panel */

/* The operands of a tile: left is [rows, depth], and right is [depth, PANEL] for each panel. */
typedef struct {
    const float *left;
    i64 left_row, left_step; /* floats between rows, and between terms of the sum */
    const char *right;
    i64 dtype, depth;
    i64 right_step, right_panel; /* bytes between terms, and to a second panel */
    const char *ahead;           /* memory to prefetch, `ahead_step` bytes for each term */
    i64 ahead_step;
} Product;

/* Prefetches a product's weights. Zen 5 is a little faster if they go straight to the L1 cache. */
INLINE void fetch_weights(const char *address, i64 size) {
    if (TWO_AT_ONCE) fetch(address, size);
    else fetch_far(address, size);
}

INLINE i64 term_bytes(i64 dtype) {
    if (dtype == INT8 || dtype == FLOAT8 || dtype == FLOAT8_AS_HALF) return PANEL;
    return PANEL * (dtype == BFLOAT16 || dtype == FLOAT16 ? 2 : 4);
}

/* Loads one row of a panel as float32. For bfloat16 and FP8, the values at even indices fill the first vector and the
   odd ones the second, so that the conversion needs only shifts and masks. */
INLINE void load_term(const i64 dtype, const char *term, Columns out) {
    if (dtype == BFLOAT16) {
        uvec pairs = *(const uvec *)term;
        out[0] = (vec)(pairs << 16);
        out[1] = (vec)(pairs & 0xffff0000);
    } else if (dtype == FLOAT8) {
        from_float8(term, out);
    } else if (dtype == FLOAT8_AS_HALF) {
        from_float8_as_half(term, out);
    } else if (dtype == TWO_BFLOAT16) {
        out[0] = VEC(term), out[1] = VEC(term + sizeof(vec));
    } else {
        UNROLL for (int h = 0; h < 2; h++) {
            const char *half = term + h * term_bytes(dtype) / 2;
            out[h] = dtype == INT8 ? from_int8(*(const bytes *)half) : load_as(dtype, half);
        }
    }
}

/* Returns the index at which `load_term` puts the stored value `i`. */
INLINE i64 lane_of(i64 dtype, i64 i) {
    return dtype == BFLOAT16 || dtype == FLOAT8 ? i - i % PANEL + i % 2 * LANES + i % PANEL / 2 : i;
}

/* Converts a row into the left operand of a FLOAT32 or TWO_BFLOAT16 product. Returns its number of terms. */
INLINE i64 load_left(i64 product, float *out, const char *source, i64 dtype, i64 count) {
    if (product != TWO_BFLOAT16) return widen(out, source, dtype, count), count;
    widen_as(FLOAT32, out, source, count / 2); /* copies the pairs, without calling memcpy */
    if (count % 2) ((uint32_t *)out)[count / 2] = ((const uint16_t *)source)[count - 1];
    return ceil_div(count, 2);
}

/* Computes sums[row * panels + panel] = left @ right. `panels` is 1 or 2, and rows * panels is at most TILE_ROWS. */
void multiply_tile(const Product *p, i64 rows, i64 panels, Columns sums[]);

/* Multiplies any number of rows by one contiguous panel, in FLOAT32 or TWO_BFLOAT16. */
void times_panel(i64 dtype, const float *left, i64 left_row, i64 left_step, i64 rows, const void *panel, i64 depth,
                 Columns sums[]);
