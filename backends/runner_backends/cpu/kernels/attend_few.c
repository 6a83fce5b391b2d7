/* Attention for a few queries, as in decoding. Keys and values are read from the cache in place, and a vector of scores
   holds one key in each lane. Queries and outputs are permuted to match the order in which `load_term` loads a row. */
#include "attention.h"

/* The most keys in a run, and the most queries that go over it together. */
enum { RUN = 64, AT_ONCE = 3 };

/* Consecutive keys and values within one cache block. */
typedef struct {
    i64 start, count;
    const char *keys, *values;
} Run;

static Run run_from(const Attention *a, const Task *t, i64 start) {
    const i64 left = t->end[t->count - 1] - start, block = a->keys.shape[2];
    if (left <= 0) return (Run){0};
    return (Run){start, MIN(MIN(left, RUN), block - start % block),
                 cached(&a->keys, &a->table, t->sequence, t->kv_head, start),
                 cached(&a->values, &a->table, t->sequence, t->kv_head, start)};
}

/* Computes products[query][key]. Each is a vector whose lanes have yet to be summed. The const arguments must be
   literals at the call. */
INLINE void dots(const int queries, const i64 dtype, const Tensor *keys, const float *query, const Run *run,
                 const char *ahead, vec products[][RUN]) {
    const i64 size = keys->shape[3], step = keys->stride[2] * keys->item;
    for (i64 i = 0; i < run->count; i += 2) {
        const char *pair[2] = {run->keys + i * step, run->keys + MIN(i + 1, run->count - 1) * step};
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

INLINE void any_dots(i64 queries, const i64 dtype, const Tensor *keys, const float *query, const Run *run,
                     const char *ahead, vec products[][RUN]) {
    if (queries == 1) dots(1, dtype, keys, query, run, ahead, products);
    else if (queries == 2) dots(2, dtype, keys, query, run, ahead, products);
    else dots(3, dtype, keys, query, run, ahead, products);
}

/* Adds a run to query q's online softmax, and writes its `weights`. Returns the factor that rescales the earlier
   output. */
static float weigh(const Attention *a, Task *t, i64 q, const Run *run, vec products[RUN], float weights[RUN]) {
    vec top = splat(t->top[q]), total = {0};
    for (i64 i = run->count; i % LANES; i++) products[i] = splat(0);
    for (i64 i = 0; i < run->count; i += LANES) {
        const ivec key = LANE_NUMBERS + (int32_t)(run->start + i);
        const ivec visible = (key >= t->first[q]) & (key < (int32_t)MIN(t->end[q], run->start + run->count));
        const vec scores = scores_of(sum_each(products + i), a->scale, a->soft_cap);
        VEC(weights + i) = choose(visible, scores, splat(-INFINITY));
        top = vmax(VEC(weights + i), top);
    }
    const float new_top = max_lanes(top), fade = vexp(splat(t->top[q] - new_top))[0];
    for (i64 i = 0; i < run->count; i += LANES) total += VEC(weights + i) = vexp(VEC(weights + i) - new_top);
    t->top[q] = new_top, t->total[q] = t->total[q] * fade + sum_lanes(total);
    return fade;
}

/* Attends `count` queries, from `first` on, to one run. Meanwhile it prefetches as many bytes from `ahead` as it
   reads. */
static void attend_run(const Attention *a, Task *t, i64 first, i64 count, const Run *run, const char *ahead,
                       const float *query, float *out) {
    vec products[AT_ONCE][RUN];
    float weights[AT_ONCE][RUN], fade[AT_ONCE];
    if (a->keys.dtype == BFLOAT16) any_dots(count, BFLOAT16, &a->keys, query, run, ahead, products);
    else if (a->keys.dtype == FLOAT16) any_dots(count, FLOAT16, &a->keys, query, run, ahead, products);
    else any_dots(count, FLOAT32, &a->keys, query, run, ahead, products);
    for (i64 q = 0; q < count; q++) fade[q] = weigh(a, t, first + q, run, products[q], weights[q]);

    const i64 size = a->values.shape[3], item = a->values.item, step = a->values.stride[2] * item;
    for (i64 d = 0; d < size; d += 2 * PANEL) {
        const i64 panels = MIN(2, (size - d) / PANEL);
        const Product p = {weights[0], RUN, 1, run->values + d * item, a->values.dtype, run->count, step, PANEL * item,
                           ahead + run->count * (a->keys.shape[3] + d) * item, panels * PANEL * item};
        Columns sums[TILE_ROWS];
        multiply_tile(&p, count, panels, sums);
        for (i64 q = 0; q < count; q++) {
            vec *part = (vec *)(out + q * size + d), *update = (vec *)(sums + q * panels);
            for (i64 i = 0; i < 2 * panels; i++) part[i] = part[i] * fade[q] + update[i];
        }
    }
}

void attend_few(const Attention *a, Task *t) {
    const i64 key_size = a->keys.shape[3], value_size = a->values.shape[3], dtype = a->keys.dtype;
    float *queries = scratch((t->count + 1) * (key_size + value_size)), *out = queries + t->count * key_size;
    float *row = out + t->count * value_size;
    Run run = run_from(a, t, t->first[0]);
    const char *next_head = run.keys + a->keys.stride[1] * a->keys.item; /* where the next task is likely to begin */
    fetch(run.keys, MIN(run.count, LANES) * a->keys.stride[2] * a->keys.item);
    for (i64 q = 0; q < t->count; q++) {
        widen(row, at(&a->query, t->token[q], t->head[q], 0), a->query.dtype, key_size);
        for (i64 d = 0; d < key_size; d += PANEL)
            UNROLL for (int i = 0; i < PANEL; i++) queries[q * key_size + d + lane_of(dtype, i)] = row[d + i];
    }
    memset(out, 0, t->count * value_size * sizeof(float));
    for (Run next; run.count; run = next) {
        next = run_from(a, t, run.start + run.count);
        const char *ahead = next.count ? next.keys : next_head;
        for (i64 q = 0, count; q < t->count; q += count) {
            count = ceil_div(t->count - q, ceil_div(t->count - q, AT_ONCE));
            attend_run(a, t, q, count, &run, ahead, queries + q * key_size, out + q * value_size);
        }
    }
    for (i64 q = 0; q < t->count; q++) {
        for (i64 d = 0; d < value_size; d += PANEL)
            UNROLL for (int i = 0; i < PANEL; i++) row[d + i] = out[q * value_size + d + lane_of(dtype, i)];
        finish_query(a, t, q, row);
    }
}
