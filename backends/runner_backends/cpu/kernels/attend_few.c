/* Attention for a few queries over a cache in the model's type. */
#include "attend_few.h"

/* Attends `count` queries, from `first` on, to one run. Meanwhile it prefetches as many bytes from `ahead` as it
   reads. */
static void attend_run(const Attention *a, Task *t, i64 first, i64 count, const Run *run, const char *ahead,
                       const float *query, float *out) {
    vec products[AT_ONCE][RUN];
    float weights[AT_ONCE][RUN], fade[AT_ONCE];
    plain_dots(count, &a->keys, run->keys, run->count, query, ahead, products);
    for (i64 q = 0; q < count; q++) fade[q] = weigh(a, t, first + q, run, products[q], weights[q]);
    ahead += run->count * a->keys.shape[3] * a->keys.item;
    add_values(a, a->values.dtype, run, count, weights[0], fade, ahead, out);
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
        to_lane_order(dtype, queries + q * key_size, row, key_size);
    }
    memset(out, 0, t->count * value_size * sizeof(float));
    for (Run next; run.count; run = next) {
        next = run_from(a, t, run.start + run.count);
        const char *ahead = next.count ? next.keys : next_head;
        for (i64 q = 0, count; q < t->count; q += count) {
            count = queries_at_once(t->count - q);
            attend_run(a, t, q, count, &run, ahead, queries + q * key_size, out + q * value_size);
        }
    }
    for (i64 q = 0; q < t->count; q++) {
        from_lane_order(dtype, row, out + q * value_size, value_size);
        finish_query(a, t, q, row);
    }
}
