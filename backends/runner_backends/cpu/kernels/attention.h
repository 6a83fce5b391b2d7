/* Paged attention. runner_strategies/portable/attention.py defines what it computes.

   A query is one (token, head) pair. A task is a set of queries that read the same KV head of the same sequence.

   The context is cut into chunks at fixed positions. Each chunk gives a query a partial result, and these are merged in
   the order of their positions. Every sum within a chunk has a fixed order too, and a masked key adds exactly zero. So
   a query's result is the same bits in decoding and in prefill, in any batch, and however threads share the chunks.
   The one exception is `attend_few_quantized`, which `batch_invariant` turns off. */
#pragma once
#include "cache.h"

enum { CHUNK = 128, TASK_QUERIES = 192, FEW_QUERIES = 12 };

typedef struct {
    /* `table` is the block table. `visible_lens` is the optional `Sequences.visible`, and `selected` the optional key
       positions of sparse attention. */
    Tensor out, lse, query, keys, values, table, query_starts, kv_lens, visible_lens, selected;
    double scale;
    i64 window;
    double soft_cap;
    i64 causal, chunk;    /* `chunk` is the model's own, as in Llama 4 */
    Tensor slopes;        /* optional, for ALiBi: [heads] */
    Tensor shared;        /* room for one address, through which the threads share their partial results */
    i64 batch_invariant;
    QuantizedCache cache; /* optional; with it, `keys` and `values` are the data of its parts */
} Attention;

INLINE int is_quantized(const Attention *a) { return a->cache.values.data.data != NULL; }

/* With a bfloat16 dot product, a bfloat16 model multiplies in that type. The softmax's weights are rounded to it. */
INLINE int attends_in_twos(const Attention *a) {
    return TWO_AT_ONCE && a->query.dtype == BFLOAT16 && (is_quantized(a) || a->keys.dtype == BFLOAT16);
}

/* A range of one KV head's keys. In sparse attention, `first` and `end` count within the selection of `token`. */
typedef struct {
    i64 sequence, kv_head, token, first, end;
} Keys;

/* Finds the first of `keys` in the cache. Returns how many of them lie one after another from there. */
INLINE i64 find_run(const Attention *a, const Keys *keys, Place *place) {
    const i64 position = a->selected.data ? integer(&a->selected, keys->token, keys->first) : keys->first;
    *place = place_of(&a->keys, &a->table, keys->sequence, position);
    return a->selected.data ? 1 : MIN(keys->end - keys->first, a->keys.shape[2] - place->offset);
}

typedef struct {
    Keys keys;
    i64 count;
    /* The range of keys that each query sees. Neither bound decreases from one query to the next. */
    int32_t first[TASK_QUERIES], end[TASK_QUERIES];
    float slope[TASK_QUERIES]; /* set only with ALiBi */
    float *queries;            /* as `load_left` writes them, in rows of `query_floats` */
    Keys unfetched[2];         /* what has yet to be prefetched, of this task and of the likely next one */
} Task;

INLINE i64 query_floats(const Attention *a) { return round_up(a->query.shape[2], LANES); }

/* Turns query q's products with the keys from `key` on into scores. */
INLINE vec scores_of(const Attention *a, const Task *t, i64 q, i64 key, vec products) {
    const float soft_cap = a->soft_cap;
    vec scores = products * (float)a->scale;
    if (soft_cap) scores = vtanh(scores / soft_cap) * soft_cap;
    if (!a->slopes.data) return scores;
    return scores + t->slope[q] * __builtin_convertvector(LANE_NUMBERS + (int32_t)(key + 1 - t->end[q]), vec);
}

/* One query's attention over some of its keys. Without keys, `total` is zero. */
typedef struct {
    float top, total;         /* the largest score, and the sum of exp(score - top) */
    _Alignas(64) float out[]; /* the sum of the values with those weights, padded to whole panels */
} Partial;

INLINE i64 partial_floats(const Attention *a) { return sizeof(Partial) / 4 + round_up(a->values.shape[3], PANEL); }
INLINE Partial *partial_at(const Attention *a, float *all, i64 i) { return (Partial *)(all + i * partial_floats(a)); }

/* Writes each query's partial result for the chunk at `start`. `work` is scratch for `chunk_floats`. */
void attend_chunk(const Attention *a, Task *t, i64 start, float *partials, float *work);
i64 chunk_floats(const Attention *a);

/* Writes the partial results for all of the task's keys. It reads an 8-bit cache in place, which is faster for a few
   queries but sums in another order. Their sizes must be whole panels, and the queries float32. */
void attend_few_quantized(const Attention *a, Task *t, float *partials, float *work);
