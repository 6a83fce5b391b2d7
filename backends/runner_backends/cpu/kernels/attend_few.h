/* The steps of attend_few_quantized.c. Keys and values are read from the cache in place, and a
   vector of scores holds one key in each lane. Queries and outputs are permuted to match the order in which `load_term`
   loads a row. */
#pragma once
#include "attention.h"

/* The most keys in a run, and the most queries that go over it together. */
enum { RUN = 64, AT_ONCE = 3 };

/* Consecutive keys and values within one cache block. */
typedef struct {
    i64 start, count;
    Place place;
    const char *values;
} Run;

static inline Run run_from(const Attention *a, Keys keys, i64 start) {
    if ((keys.first = start) >= keys.end) return (Run){0};
    Place place;
    const i64 count = find_run(a, &keys, &place);
    return (Run){start, MIN(count, RUN), place, at(&a->values, place.block, keys.kv_head, place.offset)};
}

/* Splits the queries that are left evenly. */
INLINE i64 queries_at_once(i64 left) { return ceil_div(left, ceil_div(left, AT_ONCE)); }

/* Both permute a row of whole panels: into the order in which `load_term` loads that type, and back. */
INLINE void to_lane_order(i64 dtype, float *out, const float *row, i64 size) {
    for (i64 d = 0; d < size; d += PANEL)
        UNROLL for (int i = 0; i < PANEL; i++) out[d + lane_of(dtype, i)] = row[d + i];
}

INLINE void from_lane_order(i64 dtype, float *row, const float *source, i64 size) {
    for (i64 d = 0; d < size; d += PANEL)
        UNROLL for (int i = 0; i < PANEL; i++) row[d + i] = source[d + lane_of(dtype, i)];
}

/* Computes products[query][key] for `count` keys from `start` on. Each is a vector whose lanes have yet to be summed.
   The const arguments must be literals at the call. */
INLINE void dots(const int queries, const i64 dtype, const Tensor *keys, const char *start, i64 count,
                 const float *query, const char *ahead, vec products[][RUN]) {
    const i64 size = keys->shape[3], step = keys->stride[2] * keys->item;
    for (i64 i = 0; i < count; i += 2) {
        const char *pair[2] = {start + i * step, start + MIN(i + 1, count - 1) * step};
        vec sums[AT_ONCE][2] = {0};
        for (i64 d = 0, offset = 0; d < size; d += PANEL, offset += term_bytes(dtype)) {
            Columns key[2];
            UNROLL for (int j = 0; j < 2; j++) load_term(dtype, pair[j] + offset, key[j]);
            fetch_far(ahead, 2 * term_bytes(dtype)), ahead += 2 * term_bytes(dtype);
            UNROLL for (int h = 0; h < 2; h++)
                UNROLL for (int q = 0; q < queries; q++) {
                    const vec x = VEC(query + q * size + d + h * LANES);
                    UNROLL for (int j = 0; j < 2; j++) ADD_PRODUCT(sums[q][j], x, key[j][h]);
                }
        }
        UNROLL for (int q = 0; q < queries; q++) products[q][i] = sums[q][0], products[q][i + 1] = sums[q][1];
    }
}

INLINE void any_dots(i64 queries, const i64 dtype, const Tensor *keys, const char *start, i64 count,
                     const float *query, const char *ahead, vec products[][RUN]) {
    if (queries == 1) dots(1, dtype, keys, start, count, query, ahead, products);
    else if (queries == 2) dots(2, dtype, keys, start, count, query, ahead, products);
    else dots(3, dtype, keys, start, count, query, ahead, products);
}

/* `any_dots` for keys in the model's type. */
INLINE void plain_dots(i64 queries, const Tensor *keys, const char *start, i64 count, const float *query,
                       const char *ahead, vec products[][RUN]) {
    if (keys->dtype == BFLOAT16) any_dots(queries, BFLOAT16, keys, start, count, query, ahead, products);
    else if (keys->dtype == FLOAT16) any_dots(queries, FLOAT16, keys, start, count, query, ahead, products);
    else any_dots(queries, FLOAT32, keys, start, count, query, ahead, products);
}

/* Adds a run to query q's online softmax, and turns its products into `weights`. Returns the factor that rescales the
   earlier output. */
INLINE float weigh(const Attention *a, const Task *t, i64 q, const Run *run, Partial *partial, float weights[RUN]) {
    vec top = splat(partial->top), total = {0};
    for (i64 i = 0; i < run->count; i += LANES) {
        const ivec key = LANE_NUMBERS + (int32_t)(run->start + i);
        const ivec visible = (key >= t->first[q]) & (key < (int32_t)MIN(t->end[q], run->start + run->count));
        VEC(weights + i) = choose(visible, scores_of(a, t, q, run->start + i, VEC(weights + i)), splat(-INFINITY));
        top = vmax(VEC(weights + i), top);
    }
    const float new_top = max_lanes(top), fade = vexp(splat(partial->top - new_top))[0];
    for (i64 i = 0; i < run->count; i += LANES) total += VEC(weights + i) = vexp(VEC(weights + i) - new_top);
    partial->top = new_top, partial->total = partial->total * fade + sum_lanes(total);
    return fade;
}

/* Fades the outputs of `count` queries, and adds the run's weighted values. `weights` is [count, RUN]. It prefetches
   as many bytes as it reads. */
INLINE void add_values(const Attention *a, i64 dtype, const Run *run, i64 count, const float *weights,
                       const float fade[], const char *ahead, float *out) {
    const i64 size = a->values.shape[3], item = a->values.item, step = a->values.stride[2] * item;
    for (i64 d = 0; d < size; d += 2 * PANEL) {
        const i64 panels = MIN(2, (size - d) / PANEL);
        const Product p = {weights, RUN, 1, run->values + d * item, dtype, run->count, step, PANEL * item,
                           ahead + run->count * d * item, panels * PANEL * item};
        Columns sums[TILE_ROWS];
        multiply_tile(&p, count, panels, sums);
        for (i64 q = 0; q < count; q++) {
            vec *part = (vec *)(out + q * size + d), *update = (vec *)(sums + q * panels);
            for (i64 i = 0; i < 2 * panels; i++) part[i] = part[i] * fade[q] + update[i];
        }
    }
}
