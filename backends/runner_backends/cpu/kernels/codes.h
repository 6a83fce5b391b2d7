/* Weights that are stored as unsigned codes of 4 or 8 bits. A weight stands for (code - zero point) * scale.

   A word is 32 bits of one output's consecutive codes, and a panel is [words, PANEL]. The inputs are cut into segments
   that share a scale. Each segment is summed on its own, from minus its zero point times the sum of its inputs, and is
   then scaled and added to the total. So the inner loop sees only codes. Every tile does this in the same order, which
   is why a row's result does not depend on the batch. */
#pragma once
#include "rounding.h"
#include "tile.h"

enum { NO_CODES, BYTES, NIBBLES, LEVELS }; /* as packing.Codes */

#ifdef ADD_PAIR_PRODUCTS
enum { HAS_INTEGERS = 1 };
#else
enum { HAS_INTEGERS = 0 };
#endif

/* What a quantised product has beyond a plain one. */
typedef struct {
    i64 kind;
    uint8_t levels[16];   /* for LEVELS: the byte that each code of 4 bits stands for */
    double unit;          /* a factor for all scales; products in integers need it to be 1 */
    i64 offset;           /* the zero point of all codes, unless there are `zero_points` */
    Tensor zero_points;   /* uint8, in the shape of the scales */
    Tensor output_scales; /* float32 [matrices, panels, 1, PANEL] */
    i64 in_integers;      /* whether the rounded inputs are multiplied as integers */
    Rounding rounding;
} Quantization;

/* Integer products take CHUNK inputs at a time. Their segments, and their weights' rows, are whole chunks. */
enum { CHUNK = 32 };

/* With AVX-512, an integer tile of this height leaves registers for its sums in float32 too. */
enum { INTEGER_TILE_ROWS = 6 };

/* One segment of a row of rounded inputs.

   A term is what one instruction multiplies in each lane: four pairs of bytes with VNNI, and otherwise two pairs of
   16-bit integers. Masking a word picks codes that are not neighbours, so the inputs are reordered to match. With T
   terms in a word, term j holds its inputs j, j + T, and so on. */
typedef struct __attribute__((may_alias)) {
    int32_t sum, zero; /* the sum of the inputs, counted from their zero point; and that zero point */
    int32_t start;     /* minus `sum` times the codes' offset */
    float scale;
    uint32_t terms[];
} Segment;

INLINE i64 bytes_of_terms(i64 inputs, int vnni) { return inputs * (vnni ? 1 : 2); }

/* The scales of one panel or of two, and how the inputs are cut. */
typedef struct {
    const Quantization *quantization;
    const char *scales, *zero_points; /* [groups, PANEL] */
    i64 scale_dtype, scale_bytes;
    i64 segment_step, panel_step; /* scales between segments, which is 0 if all share one; and to the second panel */
    i64 words;                    /* in each segment but the last */
    i64 segments_at;              /* floats from the start of a row in float32 to its segments' starts */
} Scaling;

/* How many scales ahead to prefetch. */
enum { SCALES_AHEAD = 16 * PANEL };

INLINE i64 codes_in_word(i64 kind) { return kind == BYTES ? 4 : 8; }
INLINE int terms_in_word(i64 kind, int vnni) { return codes_in_word(kind) / (vnni ? 4 : 2); }

INLINE uvec levels_of(const Scaling *s) { return load_table(s->quantization->levels); }

INLINE void widen_scales(i64 dtype, const char *source, Columns out) {
#define BOTH_HALVES(value) UNROLL for (int h = 0; h < 2; h++) out[h] = value
    if (dtype == BFLOAT16) BOTH_HALVES(from_bfloat16(((const halves *)source)[h]));
    else if (dtype == FLOAT16) BOTH_HALVES(from_float16(((const halves *)source)[h]));
    else if (dtype == FLOAT32) BOTH_HALVES(((const vec *)source)[h]);
    else if (dtype == FLOAT8_E8M0) BOTH_HALVES((vec)(load_unsigned(source + h * LANES) << 23));
    else BOTH_HALVES(load_float8(source + h * LANES));
#undef BOTH_HALVES
}

INLINE void load_scales(const Scaling *s, i64 panel, i64 segment, Columns out) {
    const char *source = s->scales + (panel * s->panel_step + segment * s->segment_step) * s->scale_bytes;
    __builtin_prefetch(source + SCALES_AHEAD * s->scale_bytes);
    widen_scales(s->scale_dtype, source, out);
}

INLINE uvec load_zero_points(const Scaling *s, i64 panel, i64 segment, int half) {
    const char *source = s->zero_points + panel * s->panel_step + segment * s->segment_step;
    if (!half) __builtin_prefetch(source + SCALES_AHEAD);
    return load_unsigned(source + half * LANES);
}

typedef void Tile(const Product *p, const Scaling *s, Columns sums[]);

/* Defines `name` as a table of Tiles by rows and panels, from the including file's `tile` and MOST_ROWS. Each shape has
   a function of its own, since the compiler allocates registers badly in a large one. linear.c gives few rows two
   panels, and never gives one panel less than half a tile of rows. */
#define TILES(name, ...) \
    EACH_HEIGHT(DEFINE_TILES, name, __VA_ARGS__) \
    static Tile *const name[][2] = {{0}, EACH_HEIGHT(NAME_TILES, name, __VA_ARGS__)};
#define EACH_HEIGHT(DO, ...) \
    DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) DO(4, __VA_ARGS__) DO(5, __VA_ARGS__) DO(6, __VA_ARGS__) \
    DO(7, __VA_ARGS__) DO(8, __VA_ARGS__) DO(9, __VA_ARGS__) DO(10, __VA_ARGS__) DO(11, __VA_ARGS__) DO(12, __VA_ARGS__)
#define NAME_TILES(rows, name, ...) {name##_##rows##x1, name##_##rows##x2},
#define DEFINE_TILES(rows, name, ...) \
    static void name##_##rows##x1(const Product *p, const Scaling *s, Columns sums[]) { \
        if (2 * rows >= MOST_ROWS && rows <= MOST_ROWS) tile(rows, 1, __VA_ARGS__, p, s, sums); \
    } \
    static void name##_##rows##x2(const Product *p, const Scaling *s, Columns sums[]) { \
        if (2 * rows <= MOST_ROWS) tile(rows, 2, __VA_ARGS__, p, s, sums); \
    }

/* Each of the two ways to multiply has two functions. The first turns `size` float32 inputs, cut every `span`, into a
   row of the left operand. Both rows need a spare chunk at their end. The second is like `multiply_tile`.

   Each of `starts` is minus the sum of a segment's inputs, times the offset if there are no zero points. */
void prepare_floats(const Quantization *q, i64 matrix, float *row, i64 size, i64 span, float *out, float starts[]);
void multiply_floats(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]);

void prepare_integers(const Quantization *q, i64 matrix, const float *row, i64 size, i64 span, char *out);
void multiply_integers(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]);
