/* Products of codes with float32 inputs.

   Decoding a request is limited by the work for each weight, so a code is only masked out of its word, not shifted. It
   is then too large by a power of two, and its input is made smaller by as much. Both steps are exact.

   The masked bits, read as a float, are a subnormal number: the code times 2^-149. A processor that multiplies such
   numbers at full speed needs no conversion at all. Both ways give the same bits, for inputs from 2^-50 to 2^25. */
#include "codes.h"

enum { MOST_ROWS = TILE_ROWS }; /* for TILES in codes.h */

/* With subnormal codes, the inputs are multiplied by the first factor and the sums by the second. */
static const float INPUT_GAIN = 0x1p90f, OUTPUT_GAIN = 0x1p59f;

/* The addresses of a tile's input rows, in few registers. */
typedef struct {
    const char *fourth[3]; /* every fourth row */
    i64 apart[4];          /* bytes from one of those to the rows after it */
} Rows;

INLINE Rows rows_from(const float *first, i64 row_floats) {
    const i64 step = row_floats * sizeof(float);
    const char *start = (const char *)first;
    return (Rows){{start, start + 4 * step, start + 8 * step}, {0, step, 2 * step, 3 * step}};
}

/* Returns 32 bits of a row in every lane. */
INLINE uvec broadcast(const Rows *rows, const int row, i64 index) {
    typedef uint32_t bits __attribute__((may_alias));
    return (uvec){0} + ((const bits *)(rows->fourth[row / 4] + rows->apart[row % 4]))[index];
}

INLINE void advance(Rows *rows, const int count, i64 floats) {
    UNROLL for (int i = 0; 4 * i < count; i++) {
        rows->fourth[i] += floats * sizeof(float);
        OPAQUE(rows->fourth[i]);
    }
    UNROLL for (int i = 1; i < 4; i++)
        if (i < count) OPAQUE(rows->apart[i]);
}

/* A quad is four consecutive codes: a word of bytes, or half a word of nibbles. LEVELS are first turned into bytes,
   and their quads are the even and the odd inputs of a word. Returns which input of its word a code belongs to. */
INLINE int input_of(i64 kind, int quad, int code) { return kind == LEVELS ? 2 * code + quad : 4 * quad + code; }

/* Returns how far up an input's code lies once it is masked. A subnormal number has only 24 bits, so a second quad of
   nibbles is loaded from two bytes further on. The top code of a word is otherwise shifted down. */
INLINE int shift_of(i64 kind, int subnormal, int input) {
    if (kind == NIBBLES) return 4 * (input % (subnormal ? 4 : 7));
    return 8 * ((kind == LEVELS ? input / 2 : input % 4) % 3);
}

/* The masks for each shift, in steps of 4 bits. */
enum { LOW_NIBBLES = 5 };
static const uint32_t NIBBLE_MASKS[] = {0xf, 0xf0, 0xf00, 0xf000, 0xf0000, 0xf00000, 0xf000000};
static const uint32_t BYTE_MASKS[] = {0xff, 0, 0xff00, 0, 0xff0000, [LOW_NIBBLES] = 0x0f0f0f0f};

INLINE vec code_of(const i64 kind, const int subnormal, const uint32_t *masks, uvec words, const int quad,
                   const int code) {
    const int shift = shift_of(kind, subnormal, input_of(kind, quad, code));
    if (code == 3 && !shift) words >>= kind == NIBBLES ? 28 : 24;
    else words &= masks[shift / 4];
    if (subnormal) return (vec)words;
    return __builtin_convertvector((ivec)words, vec);
}

void prepare_floats(const Quantization *q, i64 matrix, float *row, i64 size, i64 span, float *out, float starts[]) {
    if (q->rounding.type) round_row(&q->rounding, matrix, row, size);
    const int subnormal = subnormals_are_fast();
    vec gains;
    for (int i = 0; i < LANES; i++)
        gains[i] = (subnormal ? INPUT_GAIN : 1) / (1 << shift_of(q->kind, subnormal, i % 8));
    const float unit = (q->zero_points.data ? 1 : q->offset) * (subnormal ? 1 / OUTPUT_GAIN : 1);
    const i64 padded = round_up(span, codes_in_word(q->kind));
    for (i64 start = 0; start < size; start += span, out += padded) {
        const i64 count = MIN(span, size - start);
        vec total = {0};
        for (i64 i = 0; i < count; i += LANES) {
            const vec x = first_lanes(row + start + i, count - i);
            total += x, VEC(out + i) = x * gains;
        }
        *starts++ = -sum_lanes(total) * unit;
    }
}

#if defined(__AVX2__) && !defined(__AVX512F__)
/* `add_quad` for one row and two panels of subnormal nibbles, which is how a request decodes. It needs every register,
   which the compiler does not manage, and Zen 3 is fastest when masks and products come in twos. */
#define HAS_QUAD_OF_ONE_ROW 1
#define ONE_CODE(offset) \
    "vbroadcastss " #offset "(%[masks]), %%ymm12; vbroadcastss " #offset "(%[x]), %%ymm13\n" \
    "vpand %%ymm8, %%ymm12, %%ymm14; vpand %%ymm9, %%ymm12, %%ymm15\n" \
    "vfmadd231ps %%ymm14, %%ymm13, %0; vfmadd231ps %%ymm15, %%ymm13, %1\n" \
    "vpand %%ymm10, %%ymm12, %%ymm14; vpand %%ymm11, %%ymm12, %%ymm15\n" \
    "vfmadd231ps %%ymm14, %%ymm13, %2; vfmadd231ps %%ymm15, %%ymm13, %3\n"
#define ADD_QUAD_OF_ONE_ROW(total, inputs, words, second_panel) \
    __asm__ volatile("vmovdqu (%[w]), %%ymm8; vmovdqu 32(%[w]), %%ymm9\n" \
                     "vmovdqu (%[w], %[apart]), %%ymm10; vmovdqu 32(%[w], %[apart]), %%ymm11\n" \
                     ONE_CODE(0) ONE_CODE(4) ONE_CODE(8) ONE_CODE(12) \
                     : "+x"(total[0][0]), "+x"(total[0][1]), "+x"(total[1][0]), "+x"(total[1][1]) \
                     : [x] "r"(inputs), [w] "r"(words), [apart] "r"(second_panel), [masks] "r"(NIBBLE_MASKS) \
                     : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#else
#define HAS_QUAD_OF_ONE_ROW 0
#define ADD_QUAD_OF_ONE_ROW(total, inputs, words, second_panel) ((void)0)
#endif

/* Adds the products of one quad of the words at `right`. */
INLINE void add_quad(const int rows, const int panels, const i64 kind, const int subnormal, const int quad,
                     const uint8_t *levels, const Rows *left, const char *right, i64 right_panel, Columns total[]) {
    if (kind == NIBBLES && subnormal) right += 2 * quad;
    if (HAS_QUAD_OF_ONE_ROW && kind == NIBBLES && subnormal && rows == 1) {
        ADD_QUAD_OF_ONE_ROW(total, left->fourth[0] + 4 * quad * sizeof(float), right, right_panel);
        return;
    }
    const uint32_t *masks = kind == NIBBLES ? NIBBLE_MASKS : BYTE_MASKS;
    /* With this many sums, no registers are left for the words. They are read from memory for each code. */
    const int crowded = rows * panels > TILE_ROWS * 2 / 3;
    uvec decoded[2][2];
#ifdef __AVX2__
    OPAQUE(masks); /* loading one for each use keeps registers free */
#endif
    if (kind == LEVELS) {
        OPAQUE(levels); /* a tile has no register to keep them in */
        UNROLL for (int i = 0; i < 2 * panels; i++) {
            const uvec words = ((const uvec *)(right + i / 2 * right_panel))[i % 2];
            decoded[i / 2][i % 2] = look_up(load_table(levels), words >> 4 * quad & masks[LOW_NIBBLES]);
        }
        right = (const char *)decoded, right_panel = sizeof decoded[0];
    }
    UNROLL for (int code = 0; code < 4; code++) {
        if (crowded) OPAQUE(right);
        UNROLL for (int panel = 0; panel < panels; panel++) {
            const uvec *words = (const uvec *)(right + panel * right_panel);
            Columns codes;
            UNROLL for (int h = 0; h < 2; h++) codes[h] = code_of(kind, subnormal, masks, words[h], quad, code);
            Rows inputs = *left;
            if (crowded && panel) OPAQUE(inputs.fourth[0]);
            UNROLL for (int row = 0; row < rows; row++) {
                const vec x = (vec)broadcast(&inputs, row, input_of(kind, quad, code));
                UNROLL for (int h = 0; h < 2; h++) ADD_PRODUCT(total[row * panels + panel][h], x, codes[h]);
            }
        }
    }
}

/* Adds `together` consecutive segments of `words` words to `sums`. The const arguments must be literals at the call. */
INLINE void add_segments(const int rows, const int panels, const int together, const i64 kind, const int subnormal,
                         const Product *p, const Scaling *s, i64 first, i64 words, Columns sums[]) {
    const int quads = codes_in_word(kind) / 4;
    const uint8_t *levels = s->quantization->levels;
    Columns total[2][TILE_ROWS];
    UNROLL for (int g = 0; g < together; g++) {
        UNROLL for (int i = 0; i < rows * panels; i++)
            total[g][i][0] = total[g][i][1] = splat(p->left[i / panels * p->left_row + s->segments_at + first + g]);
    }
    if (s->zero_points)
        UNROLL for (int g = 0; g < together; g++)
            UNROLL for (int panel = 0; panel < panels; panel++)
                UNROLL for (int h = 0; h < 2; h++) {
                    const vec zero = __builtin_convertvector((ivec)load_zero_points(s, panel, first + g, h), vec);
                    UNROLL for (int row = 0; row < rows; row++) total[g][row * panels + panel][h] *= zero;
                }
    const i64 before = first * s->words, ahead_step = p->ahead_step * together;
    const char *right[2], *ahead = p->ahead + before * p->ahead_step;
    i64 right_panel = p->right_panel;
    Rows left[2];
    UNROLL for (int g = 0; g < together; g++) {
        left[g] = rows_from(p->left + (before + g * words) * 4 * quads, p->left_row);
        right[g] = p->right + (before + g * words) * sizeof(Columns);
    }
    for (i64 k = words; k > 0; k--, ahead += ahead_step) {
        OPAQUE(right_panel);
        UNROLL for (int panel = 0; panel < panels; panel++)
            fetch_far(ahead + panel * right_panel, together * sizeof(Columns));
        UNROLL for (int quad = 0; quad < quads; quad++)
            UNROLL for (int g = 0; g < together; g++)
                add_quad(rows, panels, kind, subnormal, quad, levels, &left[g], right[g], right_panel, total[g]);
        UNROLL for (int g = 0; g < together; g++) advance(&left[g], rows, 4 * quads), right[g] += sizeof(Columns);
    }
    UNROLL for (int g = 0; g < together; g++)
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Columns scales;
            load_scales(s, panel, first + g, scales);
            UNROLL for (int i = panel; i < rows * panels; i += panels)
                UNROLL for (int h = 0; h < 2; h++) sums[i][h] += total[g][i][h] * scales[h];
        }
}

INLINE void tile(const int rows, const int panels, const i64 kind, const int subnormal, const Product *p,
                 const Scaling *s, Columns sums[]) {
    const Product product = *p; /* copies, which a store to `sums` cannot change */
    const Scaling scaling = *s;
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] = sums[i][1] = splat(0);
    i64 segment = 0, left = product.depth;
    /* One row has too few independent sums to hide the latency of the multiply-add, so it takes two segments. */
    for (; rows == 1 && left >= 2 * scaling.words; segment += 2, left -= 2 * scaling.words)
        add_segments(rows, panels, 2, kind, subnormal, &product, &scaling, segment, scaling.words, sums);
    for (; left > 0; segment++, left -= scaling.words)
        add_segments(rows, panels, 1, kind, subnormal, &product, &scaling, segment, MIN(left, scaling.words), sums);
    const float gain = (subnormal ? OUTPUT_GAIN : 1) * (float)s->quantization->unit;
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] *= gain, sums[i][1] *= gain;
}

TILES(converted_bytes, BYTES, 0)
TILES(converted_nibbles, NIBBLES, 0)
TILES(converted_levels, LEVELS, 0)
TILES(subnormal_bytes, BYTES, 1)
TILES(subnormal_nibbles, NIBBLES, 1)
TILES(subnormal_levels, LEVELS, 1)

void multiply_floats(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]) {
    const i64 kind = s->quantization->kind, fast = subnormals_are_fast();
    if (kind == BYTES) (fast ? subnormal_bytes : converted_bytes)[rows][panels - 1](p, s, sums);
    else if (kind == NIBBLES) (fast ? subnormal_nibbles : converted_nibbles)[rows][panels - 1](p, s, sums);
    else (fast ? subnormal_levels : converted_levels)[rows][panels - 1](p, s, sums);
}
