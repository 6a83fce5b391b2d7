/* Products of codes with float32 inputs.

   Decoding a request is limited by the work for each weight, so a code is only masked out of its word, not shifted. It
   is then too large by a power of two, and its input is made smaller by as much. Both steps are exact.

   The masked bits, read as a float, are a subnormal number: the code times 2^-149. A processor that multiplies such
   numbers at full speed needs no conversion at all. Both ways give the same bits, for inputs from 2^-50 to 2^25. */
#include "codes.h"

/* With subnormal codes, the inputs are multiplied by the first factor and the sums by the second. */
static const float INPUT_GAIN = 0x1p90f, OUTPUT_GAIN = 0x1p59f;

/* The masks of the codes in the lower three bytes of a word: low nibbles, high nibbles and whole bytes. */
static const uint32_t MASKS[3][3] = {{0xf, 0xf00, 0xf0000}, {0xf0, 0xf000, 0xf00000}, {0xff, 0xff00, 0xff0000}};

/* Returns the code in this byte of each word. `half` picks the low or the high nibble. */
INLINE vec code_of(const i64 kind, const int subnormal, const uint32_t masks[3][3], uvec words, const int half,
                   const int byte) {
    if (byte < 3) words &= masks[kind == NIBBLES ? half : 2][byte];
    else if (kind == NIBBLES && !half) words = words >> 24 & masks[0][0];
    else words >>= kind == NIBBLES ? 28 : 24;
    if (subnormal) return (vec)words;
    return __builtin_convertvector((ivec)words, vec);
}

void prepare_floats(const Quantization *q, i64 matrix, float *row, i64 size, i64 span, float *out, Segment segments[]) {
    if (q->rounding.type) round_row(&q->rounding, matrix, row, size);
    const int subnormal = subnormals_are_fast();
    /* How far up in its word each input's code lies. The top byte's codes would reach into the exponent, so `code_of`
       shifts them down. */
    const ivec byte = q->kind == BYTES ? LANE_NUMBERS & 3 : LANE_NUMBERS >> 1 & 3;
    const ivec places = (8 * byte + (LANE_NUMBERS & 1) * (q->kind == NIBBLES ? 4 : 0)) & (byte != 3);
    const vec gains = (vec)((127 - places) << 23) * (subnormal ? INPUT_GAIN : 1);
    const float unit = (q->zero_points.data ? 1 : q->offset) * (subnormal ? 1 / OUTPUT_GAIN : 1);
    const i64 padded = round_up(span, codes_in_word(q->kind));
    for (i64 start = 0; start < size; start += span, out += padded) {
        const i64 count = MIN(span, size - start);
        vec total = {0};
        for (i64 i = 0; i < count; i += LANES) {
            const vec x = first_lanes(row + start + i, count - i);
            total += x, VEC(out + i) = x * gains;
        }
        segments++->start = -sum_lanes(total) * unit;
    }
}

/* Adds `together` consecutive segments of `words` words to `sums`. The const arguments must be literals at the call. */
INLINE void add_segments(const int rows, const int panels, const int together, const i64 kind, const int subnormal,
                         const Product *p, const Scaling *s, i64 first, i64 words, Columns sums[]) {
    const int halves = codes_in_word(kind) / 4;
    Columns total[2][TILE_ROWS];
    UNROLL for (int g = 0; g < together; g++) {
        UNROLL for (int i = 0; i < rows * panels; i++)
            total[g][i][0] = total[g][i][1] = splat(segment_of(p, s, i / panels, first + g)->start);
    }
    if (s->zero_points)
        UNROLL for (int g = 0; g < together; g++)
            UNROLL for (int panel = 0; panel < panels; panel++)
                UNROLL for (int h = 0; h < 2; h++) {
                    const vec zero = __builtin_convertvector((ivec)load_zero_points(s, panel, first + g, h), vec);
                    UNROLL for (int row = 0; row < rows; row++) total[g][row * panels + panel][h] *= zero;
                }
    const i64 before = first * s->words, ahead_step = p->ahead_step * together;
    const uint32_t(*masks)[3] = MASKS;
    const char *right[2], *ahead = p->ahead + before * p->ahead_step;
    i64 right_panel = p->right_panel;
    Rows left[2];
    UNROLL for (int g = 0; g < together; g++) {
        left[g] = rows_from(p->left + (before + g * words) * 4 * halves, p->left_row);
        right[g] = p->right + (before + g * words) * sizeof(Columns);
    }
    for (i64 k = words; k > 0; k--, ahead += ahead_step) {
        OPAQUE(right_panel);
        UNROLL for (int panel = 0; panel < panels; panel++)
            fetch_far(ahead + panel * right_panel, together * sizeof(Columns));
        UNROLL for (int half = 0; half < halves; half++)
            UNROLL for (int g = 0; g < together; g++) {
                OPAQUE(right[g]);
                OPAQUE(masks);
                uvec loaded[2][2];
                UNROLL for (int i = 0; i < 2 * panels; i++) {
                    const uvec word = ((const uvec *)(right[g] + i / 2 * right_panel))[i % 2];
                    loaded[i / 2][i % 2] = kind == E2M1 ? from_e2m1(word >> 4 * half & 0x0f0f0f0f) : word;
                }
                UNROLL for (int byte = 0; byte < 4; byte++)
                    UNROLL for (int panel = 0; panel < panels; panel++) {
                        Columns codes;
                        UNROLL for (int h = 0; h < 2; h++)
                            codes[h] = code_of(kind, subnormal, masks, loaded[panel][h], half, byte);
                        UNROLL for (int row = 0; row < rows; row++) {
                            const vec x = (vec)broadcast(&left[g], row, byte * halves + half);
                            UNROLL for (int h = 0; h < 2; h++)
                                ADD_PRODUCT(total[g][row * panels + panel][h], x, codes[h]);
                        }
                    }
            }
        UNROLL for (int g = 0; g < together; g++) advance(&left[g], rows, 4 * halves), right[g] += sizeof(Columns);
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
    const float gain = (subnormal ? OUTPUT_GAIN : 1) * (kind == E2M1 ? 0.5f : 1); /* `from_e2m1` doubles */
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] *= gain, sums[i][1] *= gain;
}

TILES(converted_bytes, BYTES, 0)
TILES(converted_nibbles, NIBBLES, 0)
TILES(converted_e2m1, E2M1, 0)
TILES(subnormal_bytes, BYTES, 1)
TILES(subnormal_nibbles, NIBBLES, 1)
TILES(subnormal_e2m1, E2M1, 1)

void multiply_floats(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]) {
    const i64 kind = s->quantization->kind, fast = subnormals_are_fast();
    if (kind == BYTES) (fast ? subnormal_bytes : converted_bytes)[rows][panels - 1](p, s, sums);
    else if (kind == NIBBLES) (fast ? subnormal_nibbles : converted_nibbles)[rows][panels - 1](p, s, sums);
    else (fast ? subnormal_e2m1 : converted_e2m1)[rows][panels - 1](p, s, sums);
}
