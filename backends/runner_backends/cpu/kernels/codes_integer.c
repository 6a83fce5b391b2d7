/* Products of codes with inputs that integer_inputs.c has rounded. Each segment's sum is exact, in int32. */
#include "codes.h"

#ifdef ADD_PAIR_PRODUCTS
enum { MOST_ROWS = INTEGER_TILE_ROWS };

INLINE uvec term_of(const i64 kind, const int vnni, uvec levels, uvec words, const int term) {
    if (kind == BYTES) return words >> 8 * term & (vnni ? 0xffffffff : 0x00ff00ff);
    const uvec codes = words >> 4 * term & (vnni ? 0x0f0f0f0f : 0x000f000f);
    if (kind == NIBBLES) return codes;
    return look_up(levels, codes) & (vnni ? 0xffffffff : 0x00ff00ff);
}

/* The addresses of a tile's input rows, in few registers. */
typedef struct {
    const char *third[2]; /* every third row */
    i64 apart;            /* bytes between rows */
} Rows;

INLINE const void *row_of(Rows left, int row) { return left.third[row / 3] + row % 3 * left.apart; }
INLINE const Segment *segment_of(Rows left, int row) { return row_of(left, row); }
INLINE Rows after(Rows left, i64 bytes) { return (Rows){{left.third[0] + bytes, left.third[1] + bytes}, left.apart}; }

/* Sums each output's codes over a segment. VNNI needs that to take the inputs' zero point out. */
INLINE uvec sum_codes(const i64 kind, uvec levels, const uvec *words, i64 count) {
    const int terms = terms_in_word(kind, 1);
    uvec total = {0};
    for (i64 k = 0; k < count; k++)
        UNROLL for (int term = 0; term < terms; term++)
            ADD_BYTE_PRODUCTS(total, term_of(kind, 1, levels, words[2 * k], term), (uvec){0} + 0x01010101);
    return total;
}

/* Finds what the sums of a segment start from, if the weight or the inputs have zero points of their own. */
INLINE void starts_with_zero_points(const int rows, const int panels, const i64 kind, const int vnni, const Scaling *s,
                                    i64 segment, Rows heads, const char *right, i64 right_panel, i64 words,
                                    uvec starts[][2]) {
    for (int panel = 0; panel < panels; panel++)
        for (int h = 0; h < 2; h++) {
            uvec zero = (uvec){0} + (uint32_t)s->quantization->offset, codes = {0};
            if (s->zero_points) zero = load_zero_points(s, panel, segment, h);
            if (vnni && has_zero_point(&s->quantization->rounding))
                codes = sum_codes(kind, levels_of(s), (const uvec *)(right + panel * right_panel) + h, words);
            UNROLL for (int row = 0; row < rows; row++) {
                const uint32_t sum = segment_of(heads, row)->sum, input_zero = segment_of(heads, row)->zero;
                starts[row * panels + panel][h] = -zero * sum - codes * input_zero;
            }
        }
}

/* Adds the products of one chunk to `total`. The const arguments must be literals at the call. */
INLINE void add_chunk(const int rows, const int panels, const i64 kind, const int vnni, uvec levels, Rows left,
                      const char *right, i64 right_panel, const char *ahead, i64 ahead_step, uvec total[][2]) {
    const int terms = terms_in_word(kind, vnni), words = CHUNK / codes_in_word(kind);
    UNROLL for (int word = 0; word < words; word++, ahead += ahead_step)
        UNROLL for (int panel = 0; panel < panels; panel++) {
            fetch_weights(ahead + panel * right_panel, sizeof(Columns));
            UNROLL for (int term = 0; term < terms; term++) {
                OPAQUE(right);
                const uvec *stored = (const uvec *)(right + panel * right_panel);
                uvec codes[2];
                UNROLL for (int h = 0; h < 2; h++)
                    codes[h] = term_of(kind, vnni, levels, stored[2 * word + h], term);
                OPAQUE(left.third[0]);
                OPAQUE(left.third[1]);
                UNROLL for (int row = 0; row < rows; row++) {
                    const uvec x = (uvec){0} + ((const uint32_t *)row_of(left, row))[word * terms + term];
                    UNROLL for (int h = 0; h < 2; h++) {
                        if (vnni) ADD_BYTE_PRODUCTS(total[row * panels + panel][h], codes[h], x);
                        else ADD_PAIR_PRODUCTS(total[row * panels + panel][h], codes[h], x);
                    }
                }
            }
        }
}

/* Keeps the compiler from holding second copies of the sums, for which there are no registers. */
INLINE void pin(const int count, uvec total[][2]) {
    UNROLL for (int i = 0; i < count; i++) __asm__ volatile("" : "+v"(total[i][0]), "+v"(total[i][1]));
}

INLINE void tile(const int rows, const int panels, const i64 kind, const int vnni, const Product *product,
                 const Scaling *scaling, Columns out[]) {
    const Product p = *product; /* copies, which a store to `out` cannot change */
    const Scaling s = *scaling;
    const int count = rows * panels, words = CHUNK / codes_in_word(kind);
    const int with_zero_points = s.zero_points || has_zero_point(&s.quantization->rounding);
    Columns in_registers[MOST_ROWS], *sums = 2 * count <= TILE_ROWS ? in_registers : out;
    UNROLL for (int i = 0; i < count; i++) sums[i][0] = sums[i][1] = splat(0);
    const char *right = p.right, *ahead = p.ahead;
    Rows left = {{(const char *)p.left, (const char *)(p.left + 3 * p.left_row)}, p.left_row * sizeof(float)};
    const uvec levels = levels_of(&s);
    for (i64 segment = 0, done = 0; done < p.depth; segment++) {
        const Rows heads = left;
        left = after(left, sizeof(Segment));
        const i64 end = MIN(done + s.words, p.depth);
        uvec total[MOST_ROWS][2], starts[MOST_ROWS][2];
        if (__builtin_expect(with_zero_points, 0)) {
            starts_with_zero_points(rows, panels, kind, vnni, &s, segment, heads, right, p.right_panel, end - done,
                                    starts);
            __asm__ volatile("" : "+m"(starts));
            UNROLL for (int i = 0; i < count; i++) total[i][0] = starts[i][0], total[i][1] = starts[i][1];
        } else {
            UNROLL for (int i = 0; i < count; i++)
                total[i][0] = total[i][1] = (uvec){0} + (uint32_t)segment_of(heads, i / panels)->start;
        }
        pin(count, total);
        do {
            add_chunk(rows, panels, kind, vnni, levels, left, right, p.right_panel, ahead, p.ahead_step, total);
            left = after(left, bytes_of_terms(CHUNK, vnni));
            right += words * sizeof(Columns), ahead += words * p.ahead_step;
        } while ((done += words) < end);
        pin(count, total);
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Columns scales;
            load_scales(&s, panel, segment, scales);
            UNROLL for (int i = panel; i < count; i += panels)
                UNROLL for (int h = 0; h < 2; h++) {
                    const vec exact = __builtin_convertvector((ivec)total[i][h], vec);
                    ADD_PRODUCT(sums[i][h], exact, scales[h] * segment_of(heads, i / panels)->scale);
                }
        }
    }
    if (sums != out) UNROLL for (int i = 0; i < count; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
}

TILES(bytes_in_pairs, BYTES, 0)
TILES(nibbles_in_pairs, NIBBLES, 0)
TILES(levels_in_pairs, LEVELS, 0)
TILES(bytes_with_vnni, BYTES, 1)
TILES(nibbles_with_vnni, NIBBLES, 1)
TILES(levels_with_vnni, LEVELS, 1)

void multiply_integers(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]) {
    const i64 kind = s->quantization->kind, vnni = has_vnni();
    if (kind == BYTES) (vnni ? bytes_with_vnni : bytes_in_pairs)[rows][panels - 1](p, s, sums);
    else if (kind == NIBBLES) (vnni ? nibbles_with_vnni : nibbles_in_pairs)[rows][panels - 1](p, s, sums);
    else (vnni ? levels_with_vnni : levels_in_pairs)[rows][panels - 1](p, s, sums);
}
#endif
