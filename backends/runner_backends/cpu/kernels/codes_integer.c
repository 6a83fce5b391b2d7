/* Products of codes with inputs that are rounded to integers. Each segment's sum is exact, in int32.

   A term is what one instruction multiplies in each lane: four pairs of bytes with VNNI, and otherwise two pairs of
   16-bit integers. Masking a word picks codes that are not neighbours, so the inputs are reordered to match. With T
   terms in a word, term j holds its inputs j, j + T, and so on. */
#include "codes.h"

#ifdef ADD_PAIR_PRODUCTS
INLINE int terms_in_word(i64 kind, int vnni) { return codes_in_word(kind) / (vnni ? 4 : 2); }

INLINE uvec term_of(const i64 kind, const int vnni, uvec words, const int term) {
    if (kind == BYTES) return words >> 8 * term & (vnni ? 0xffffffff : 0x00ff00ff);
    return words >> 4 * term & (vnni ? 0x0f0f0f0f : 0x000f000f);
}

/* Stores `words` words' worth of inputs, given as steps from their zero point. A byte has no room for all such steps,
   so with VNNI it holds the rounded value itself. */
INLINE void store_terms(const i64 kind, const int vnni, const float *restrict steps, i64 words, int32_t zero,
                        uint32_t *restrict out) {
    const int terms = terms_in_word(kind, vnni), width = vnni ? 8 : 16;
    for (i64 word = 0; word < words; word++)
        UNROLL for (int j = 0; j < terms; j++) {
            uint32_t term = 0;
            UNROLL for (int i = 0; i < 32 / width; i++) {
                const int32_t value = (int32_t)steps[word * codes_in_word(kind) + j + terms * i] + (vnni ? zero : 0);
                term |= (uint32_t)(value & ((1 << width) - 1)) << width * i;
            }
            out[word * terms + j] = term;
        }
}

void prepare_integers(const Quantization *q, i64 matrix, float *row, i64 size, i64 span, float *out,
                      Segment segments[]) {
    enum { AT_ONCE = 256 };
    const Rounding *r = &q->rounding;
    const i64 codes = codes_in_word(q->kind), vnni = has_vnni();
    uint32_t *terms = (uint32_t *)out;
    Grid grid = {0};
    for (i64 start = 0; start < size; start += span) {
        const i64 end = MIN(start + span, size);
        if (r->group || !start) grid = grid_for(r, matrix, row + start, r->group ? end - start : size);
        vec total = {0};
        for (i64 first = start; first < end; first += AT_ONCE) {
            const i64 count = MIN(AT_ONCE, end - first), words = ceil_div(count, codes);
            float steps[AT_ONCE];
            for (i64 i = 0; i < count; i += LANES) {
                VEC(steps + i) = steps_of(r, grid, VEC(row + first + i));
                total += VEC(steps + i) = first_lanes(steps + i, count - i);
            }
            if (vnni && q->kind == BYTES) store_terms(BYTES, 1, steps, words, grid.zero, terms);
            else if (vnni) store_terms(NIBBLES, 1, steps, words, grid.zero, terms);
            else if (q->kind == BYTES) store_terms(BYTES, 0, steps, words, 0, terms);
            else store_terms(NIBBLES, 0, steps, words, 0, terms);
            terms += words * terms_in_word(q->kind, vnni);
        }
        const float sum = sum_lanes(total);
        /* An integer cannot hold NaN, so the scale passes it on. */
        if (isnan(sum)) *segments++ = (Segment){.scale = NAN};
        else *segments++ = (Segment){.sum = sum, .zero = grid.zero, .scale = grid.scale};
    }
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

/* Adds one segment of `words` words to `sums`. The const arguments must be literals at the call. */
INLINE void add_segment(const int rows, const int panels, const i64 kind, const int vnni, const Product *p,
                        const Scaling *s, i64 segment, i64 words, Columns sums[]) {
    const int terms = terms_in_word(kind, vnni);
    const i64 before = segment * s->words, right_panel = p->right_panel;
    Rows left = rows_from(p->left + before * terms, p->left_row);
    const char *const start = p->right + before * sizeof(Columns);
    const char *right = start, *ahead = p->ahead + before * p->ahead_step;
    uvec total[TILE_ROWS][2];
    UNROLL for (int i = 0; i < rows * panels; i++) total[i][0] = total[i][1] = (uvec){0};
    for (i64 k = words; k > 0; k--, advance(&left, rows, terms), right += sizeof(Columns), ahead += p->ahead_step)
        UNROLL for (int panel = 0; panel < panels; panel++) {
            fetch_far(ahead + panel * right_panel, sizeof(Columns));
            UNROLL for (int term = 0; term < terms; term++) {
                OPAQUE(right);
                uvec codes[2];
                UNROLL for (int h = 0; h < 2; h++)
                    codes[h] = term_of(kind, vnni, ((const uvec *)(right + panel * right_panel))[h], term);
                UNROLL for (int row = 0; row < rows; row++) {
                    const uvec x = broadcast(&left, row, term);
                    UNROLL for (int h = 0; h < 2; h++) {
                        if (vnni) ADD_BYTE_PRODUCTS(total[row * panels + panel][h], codes[h], x);
                        else ADD_PAIR_PRODUCTS(total[row * panels + panel][h], codes[h], x);
                    }
                }
            }
        }
    const Rounding *r = &s->quantization->rounding;
    const int shifted = vnni && (r->zero_point.data || !r->symmetric);
    UNROLL for (int panel = 0; panel < panels; panel++) {
        Columns scales;
        load_scales(s, panel, segment, scales);
        UNROLL for (int h = 0; h < 2; h++) {
            if (shifted) {
                const uvec codes = sum_codes(kind, (const uvec *)(start + panel * right_panel) + h, words);
                UNROLL for (int row = 0; row < rows; row++)
                    total[row * panels + panel][h] -= codes * (uint32_t)segment_of(p, s, row, segment)->zero;
            }
            uvec zero = (uvec){0} + (uint32_t)s->quantization->offset;
            if (s->zero_points) zero = load_zero_points(s, panel, segment, h);
            UNROLL for (int row = 0; row < rows; row++) {
                const Segment *inputs = segment_of(p, s, row, segment);
                const ivec exact = (ivec)(total[row * panels + panel][h] - zero * (uint32_t)inputs->sum);
                sums[row * panels + panel][h] += __builtin_convertvector(exact, vec) * (scales[h] * inputs->scale);
            }
        }
    }
}

INLINE void tile(const int rows, const int panels, const i64 kind, const int vnni, const Product *p, const Scaling *s,
                 Columns sums[]) {
    const Product product = *p; /* copies, which a store to `sums` cannot change */
    const Scaling scaling = *s;
    UNROLL for (int i = 0; i < rows * panels; i++) sums[i][0] = sums[i][1] = splat(0);
    for (i64 segment = 0, left = product.depth; left > 0; segment++, left -= scaling.words)
        add_segment(rows, panels, kind, vnni, &product, &scaling, segment, MIN(left, scaling.words), sums);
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
