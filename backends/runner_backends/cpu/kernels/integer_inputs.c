/* Rounds a row of inputs to integers, and lays it out for codes_integer.c. */
#include "codes.h"

#ifdef ADD_PAIR_PRODUCTS
/* Stores a chunk's inputs, given as steps from their zero point. A byte has no room for all such steps, so with VNNI it
   holds the rounded value itself. */
INLINE void store_terms(const i64 kind, const int vnni, const vec steps[], float zero, char *out) {
    if (vnni) {
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
            const ivec rounded = __builtin_convertvector(steps[i] + zero, ivec);
            store_bytes(out + i * LANES, rounded, kind != BYTES);
        }
        return;
    }
    const int terms = terms_in_word(kind, 0);
    UNROLL for (int i = 0; i < CHUNK / 2; i++) {
        const float *pair = (const float *)steps + i / terms * codes_in_word(kind) + i % terms;
        ((uint32_t *)out)[i] = (uint16_t)(int32_t)pair[0] | (uint32_t)(int32_t)pair[terms] << 16;
    }
}

/* Rounds one segment of `count` inputs. Returns a vector whose lanes add up to the sum of their steps. */
INLINE vec round_segment(const i64 kind, const int vnni, const Rounding *r, Grid grid, const float *x, i64 count,
                         char *out) {
    vec total = {0};
    for (; count > 0; count -= CHUNK, x += CHUNK, out += bytes_of_terms(CHUNK, vnni)) {
        vec steps[CHUNK / LANES];
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
            steps[i] = steps_of(TO_INTEGER, r, grid, VEC(x + i * LANES));
            if (count < CHUNK) steps[i] = first_lanes((float *)&steps[i], count - i * LANES);
            total += steps[i];
        }
        store_terms(kind, vnni, steps, grid.zero, out);
    }
    return total;
}

/* Finds the scale and zero point of up to LANES segments, which begin at input `first`. */
INLINE void find_grids(const Rounding *r, i64 matrix, const float *row, i64 size, i64 span, i64 first, vec *scales,
                       vec *zeros) {
    if (!r->group) {
        if (first) return; /* the whole row has one grid */
        const Grid grid = grid_for(r, matrix, row, size);
        *scales = splat(grid.scale), *zeros = splat(grid.zero);
    } else if (size % span == 0 && has_plain_scales(r)) { /* the usual case, which is worth doing in vectors */
        vec largest[LANES];
        for (i64 i = 0, k = first; i < LANES; i++) {
            vec top = {0};
            for (const i64 end = MIN(k + span, size); k < end; k += CHUNK)
                UNROLL for (int j = 0; j < CHUNK; j += LANES) top = vmax(magnitude(VEC(row + k + j)), top);
            largest[i] = top;
        }
        *scales = plain_scales(r, max_each(largest));
    } else {
        for (i64 i = 0, k = first; i < LANES && k < size; i++, k += span) {
            const Grid grid = grid_for(r, matrix, row + k, MIN(span, size - k));
            (*scales)[i] = grid.scale, (*zeros)[i] = grid.zero;
        }
    }
}

/* Takes LANES segments at a time, so that one vector holds a number for each. */
INLINE void prepare(const i64 kind, const int vnni, const Quantization *q, i64 matrix, const float *row, i64 size,
                    i64 span, char *out) {
    const i64 segment_step = sizeof(Segment) + bytes_of_terms(span, vnni);
    vec scales = {0}, zeros = {0};
    for (i64 first = 0; first < size; first += LANES * span, out += LANES * segment_step) {
        find_grids(&q->rounding, matrix, row, size, span, first, &scales, &zeros);
        vec totals[LANES];
        for (i64 i = 0, k = first; i < LANES; i++, k += span)
            totals[i] = round_segment(kind, vnni, &q->rounding, (Grid){scales[i], zeros[i]}, row + k,
                                      MIN(span, size - k), out + i * segment_step + sizeof(Segment));
        /* An integer cannot hold NaN, so the scale passes it on. */
        const vec exact = sum_each(totals), checked = choose(exact != exact, exact, scales);
        const ivec sums = __builtin_convertvector(choose(exact != exact, splat(0), exact), ivec);
        for (i64 i = 0; i < LANES && first + i * span < size; i++) {
            Segment *head = (Segment *)(out + i * segment_step);
            head->sum = sums[i], head->zero = zeros[i], head->start = -sums[i] * q->offset, head->scale = checked[i];
        }
    }
}

void prepare_integers(const Quantization *q, i64 matrix, const float *row, i64 size, i64 span, char *out) {
    const Quantization own = *q; /* a copy, which a store to `out` cannot change */
    if (has_vnni() && q->kind == BYTES) prepare(BYTES, 1, &own, matrix, row, size, span, out);
    else if (has_vnni()) prepare(NIBBLES, 1, &own, matrix, row, size, span, out); /* LEVELS have the same order */
    else if (q->kind == BYTES) prepare(BYTES, 0, &own, matrix, row, size, span, out);
    else prepare(NIBBLES, 0, &own, matrix, row, size, span, out);
}
#endif
