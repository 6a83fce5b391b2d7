/* Paged attention with an online softmax, as in FlashAttention.
 * runner_strategies/portable/attention.py defines what it computes.

   A query is one (token, head) pair. A task is a set of queries that read the same KV head of the same sequence. */
#pragma once
#include "cache.h"
#include "tile.h"

enum { FEW_QUERIES = 12, TASK_QUERIES = 192, CHUNK = 6 * LANES };

typedef struct {
    /* `table` is the block table. `visible_lens` is the optional `Sequences.visible`, and `selected` the optional key
       positions of sparse attention. */
    Tensor out, lse, query, keys, values, table, query_starts, kv_lens, visible_lens, selected;
    double scale;
    i64 window;
    double soft_cap;
    i64 causal, chunk;
    Tensor slopes; /* optional, for ALiBi: [heads] */
} Attention;

typedef struct {
    const QuantizedCache *quantized; /* if not null, `keys` and `values` are the data of its parts */
    i64 sequence, kv_head, count;
    i64 token[TASK_QUERIES], head[TASK_QUERIES];
    /* The range of keys that each query sees. Neither bound decreases from one query to the next. */
    int32_t first[TASK_QUERIES], end[TASK_QUERIES];
    float top[TASK_QUERIES], total[TASK_QUERIES];   /* the online softmax's maximum and denominator */
    float slope[TASK_QUERIES];                      /* set only with ALiBi */
} Task;

/* For a few queries whose head sizes are multiples of PANEL. It is memory-bound. */
void attend_few(const Attention *a, Task *t);
void attend_few_quantized(const Attention *a, Task *t);

/* For any task. It is compute-bound. */
void attend_many(const Attention *a, Task *t);

/* Normalises `row`, query q's weighted sum of values, in place. Then stores it and its log-sum-exp. */
void finish_query(const Attention *a, const Task *t, i64 q, float *row);

INLINE vec scores_of(vec products, float scale, float soft_cap) {
    return soft_cap ? vtanh(products * scale / soft_cap) * soft_cap : products * scale;
}

/* ALiBi's bias of keys, for queries whose own key is the one before `end`. */
INLINE vec alibi(vec slope, ivec key, ivec end) { return slope * __builtin_convertvector(key + 1 - end, vec); }
