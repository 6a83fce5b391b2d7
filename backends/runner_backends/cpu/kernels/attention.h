/* Paged attention with a running softmax. reference/attention.py defines what it computes.

   A task is a set of queries (token, head) that read one KV head of one sequence. */
#pragma once
#include "tile.h"

enum { TASK_QUERIES = 192, CHUNK = 6 * LANES };

typedef struct {
    Tensor out, lse, query, keys, values, table, query_starts, kv_lens, seen, selected;
    double scale;
    i64 window;
    double soft_cap;
    i64 causal;
} Attention;

typedef struct {
    i64 sequence, kv_head, count;
    i64 token[TASK_QUERIES], head[TASK_QUERIES];
    int32_t first[TASK_QUERIES], end[TASK_QUERIES]; /* the keys that each query sees; neither ever falls */
    float top[TASK_QUERIES], total[TASK_QUERIES];   /* the running softmax */
} Task;

/* For a few queries, whose heads are whole panels wide. Bound by memory. */
void attend_few(const Attention *a, Task *t);

/* For any task. Bound by arithmetic. */
void attend_many(const Attention *a, Task *t);

/* `row` is the query's sum of weighted values, and is overwritten. */
void finish_query(const Attention *a, const Task *t, i64 q, float *row);

INLINE vec scores_of(vec products, float scale, float soft_cap) {
    return soft_cap ? vtanh(products * scale / soft_cap) * soft_cap : products * scale;
}
