/* Products of codes with inputs that integer_inputs.c has rounded. Each segment's sum is exact, in int32. */
#include "codes.h"

#ifdef ADD_PAIR_PRODUCTS
enum { MOST_ROWS = INTEGER_TILE_ROWS };

INLINE uvec term_of(const i64 kind, const int vnni, uvec words, const int term) {
    if (kind == BYTES) return words >> 8 * term & (vnni ? 0xffffffff : 0x00ff00ff);
    return words >> 4 * term & (vnni ? 0x0f0f0f0f : 0x000f000f);
}

/* Sums each output's codes over a segment. VNNI needs that to take the inputs' zero point out. */
INLINE uvec sum_codes(const i64 kind, const uvec *words, i64 count) {
    const int terms = terms_in_word(kind, 1);
    uvec total = {0};
    for (i64 k = 0; k < count; k++)
        UNROLL for (int term = 0; term < terms; term++)
            ADD_BYTE_PRODUCTS(total, term_of(kind, 1, words[2 * k], term), (uvec){0} + 0x01010101);
    return total;
}

/* Finds what the sums of a segment start from, if the weight or the inputs have zero points of their own. */
INLINE void starts_with_zero_points(const int rows, const int panels, const i64 kind, const int vnni, const Scaling *s,
                                    i64 segment, const Chunk *inputs, const char *right, i64 right_panel, i64 words,
                                    uvec starts[][2]) {
    for (int panel = 0; panel < panels; panel++)
        for (int h = 0; h < 2; h++) {
            uvec zero = (uvec){0} + (uint32_t)s->quantization->offset, codes = {0};
            if (s->zero_points) zero = load_zero_points(s, panel, segment, h);
            if (vnni && has_zero_point(&s->quantization->rounding))
                codes = sum_codes(kind, (const uvec *)(right + panel * right_panel) + h, words);
            for (int row = 0; row < rows; row++) {
                const uint32_t sum = inputs[row].sum, input_zero = inputs[row].zero;
                starts[row * panels + panel][h] = -zero * sum - codes * input_zero;
            }
        }
}

/* Adds the products of one chunk to `total`. The const arguments must be literals at the call. */
INLINE void add_chunk(const int rows, const int panels, const i64 kind, const int vnni, const Chunk *inputs,
                      const char *right, i64 right_panel, const char *ahead, i64 ahead_step, uvec total[][2]) {
    const int terms = terms_in_word(kind, vnni), words = CHUNK / codes_in_word(kind);
    UNROLL for (int word = 0; word < words; word++, ahead += ahead_step)
        UNROLL for (int panel = 0; panel < panels; panel++) {
            fetch_far(ahead + panel * right_panel, sizeof(Columns));
            UNROLL for (int term = 0; term < terms; term++) {
                OPAQUE(right);
                uvec codes[2];
                UNROLL for (int h = 0; h < 2; h++)
                    codes[h] = term_of(kind, vnni, ((const uvec *)(right + panel * right_panel))[2 * word + h], term);
                OPAQUE(inputs);
                UNROLL for (int row = 0; row < rows; row++) {
                    const uvec x = (uvec){0} + inputs[row].terms[word * terms + term];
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
    const float *left = p.left;
    for (i64 segment = 0, done = 0; done < p.depth; segment++) {
        const Chunk *heads = (const Chunk *)left;
        const i64 end = MIN(done + s.words, p.depth);
        uvec total[MOST_ROWS][2], starts[MOST_ROWS][2];
        if (__builtin_expect(with_zero_points, 0)) {
            starts_with_zero_points(rows, panels, kind, vnni, &s, segment, heads, right, p.right_panel, end - done, starts);
            __asm__ volatile("" : "+m"(starts));
            UNROLL for (int i = 0; i < count; i++) total[i][0] = starts[i][0], total[i][1] = starts[i][1];
        } else {
            UNROLL for (int i = 0; i < count; i++) total[i][0] = total[i][1] = (uvec){0} + (uint32_t)heads[i / panels].start;
        }
        pin(count, total);
        do {
            add_chunk(rows, panels, kind, vnni, (const Chunk *)left, right, p.right_panel, ahead, p.ahead_step, total);
            left += p.left_step, right += words * sizeof(Columns), ahead += words * p.ahead_step;
        } while ((done += words) < end);
        pin(count, total);
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Columns scales;
            load_scales(&s, panel, segment, scales);
            UNROLL for (int i = panel; i < count; i += panels)
                UNROLL for (int h = 0; h < 2; h++) {
                    const vec exact = __builtin_convertvector((ivec)total[i][h], vec);
                    ADD_PRODUCT(sums[i][h], exact, scales[h] * heads[i / panels].scale);
                }
        }
    }
    if (sums != out) UNROLL for (int i = 0; i < count; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
}

TILES(bytes_in_pairs, BYTES, 0)
TILES(nibbles_in_pairs, NIBBLES, 0)
TILES(bytes_with_vnni, BYTES, 1)
TILES(nibbles_with_vnni, NIBBLES, 1)

void multiply_integers(const Product *p, const Scaling *s, i64 rows, i64 panels, Columns sums[]) {
    const int is_bytes = s->quantization->kind == BYTES;
    if (has_vnni()) (is_bytes ? bytes_with_vnni : nibbles_with_vnni)[rows][panels - 1](p, s, sums);
    else (is_bytes ? bytes_in_pairs : nibbles_in_pairs)[rows][panels - 1](p, s, sums);
}
#endif
