/* Divides attention into tasks, and merges partial results and sinks by their log-sum-exp. */
#include "attention.h"

enum { LATENT_QUERIES = 64 };

void finish_query(const Attention *a, const Task *t, i64 q, float *row) {
    const float share = t->total[q] ? 1 / t->total[q] : 0;
    for (i64 d = 0; d < a->values.shape[3]; d++) row[d] *= share;
    narrow(at(&a->out, t->token[q], t->head[q], 0), row, a->out.dtype, a->values.shape[3]);
    if (a->lse.data) *(float *)at(&a->lse, t->token[q], t->head[q], 0) = t->top[q] + logf(t->total[q]);
}

INLINE i64 tokens_of(const Attention *a, i64 sequence) {
    return integer(&a->query_starts, sequence + 1, 0) - integer(&a->query_starts, sequence, 0);
}

/* The number of query heads for each KV head. */
INLINE i64 group_of(const Attention *a) { return a->query.shape[1] / a->keys.shape[1]; }

/* A task takes fewer wide queries, such as MLA's, so that they stay in the processor's cache. */
INLINE i64 queries_in_task(const Attention *a) { return a->query.shape[2] > 256 ? LATENT_QUERIES : TASK_QUERIES; }

/* The number of tasks for one KV head of a sequence. In sparse attention each token has its own keys, so tokens cannot
   share a task. */
INLINE i64 tasks_of(const Attention *a, i64 sequence) {
    const i64 tokens = tokens_of(a, sequence), most = queries_in_task(a);
    return a->selected.data ? tokens * ceil_div(group_of(a), most) : ceil_div(tokens * group_of(a), most);
}

/* Fills in the queries and key ranges of task `index` of the sequence and KV head that `t` names. */
static void describe_task(const Attention *a, Task *t, i64 index) {
    const i64 tokens = tokens_of(a, t->sequence), length = integer(&a->kv_lens, t->sequence, 0);
    const i64 group = group_of(a), most = queries_in_task(a);
    i64 first = index * most, limit = tokens * group;
    if (a->selected.data) {
        const i64 per_token = ceil_div(group, most);
        first = index / per_token * group + index % per_token * most, limit = (index / per_token + 1) * group;
    }
    t->count = MIN(most, limit - first);
    i64 chosen = 0;
    for (i64 q = 0; q < t->count; q++) {
        const i64 offset = (first + q) / group;
        t->token[q] = integer(&a->query_starts, t->sequence, 0) + offset;
        const i64 end = a->visible_lens.data ? MIN(integer(&a->visible_lens, t->token[q], 0), length)
                        : a->causal  ? length - tokens + offset + 1
                                     : length;
        t->head[q] = t->kv_head * group + (first + q) % group;
        while (a->selected.data && chosen < a->selected.shape[1] && integer(&a->selected, t->token[0], chosen) >= 0)
            chosen++;
        t->end[q] = a->selected.data ? chosen : MAX(end, 0);
        t->first[q] = a->window ? MAX(end - a->window, 0) : 0;
        if (a->chunk) t->first[q] = MAX(t->first[q], (end - 1) / a->chunk * a->chunk * (end > 0));
        if (a->slopes.data) t->slope[q] = real(&a->slopes, t->head[q], 0);
        t->top[q] = -1e30f, t->total[q] = 0;
    }
}

/* Gives the padding tokens an output of zero and a log-sum-exp of minus infinity. */
static void clear_padding(const Attention *a) {
    for (i64 token = integer(&a->query_starts, a->kv_lens.shape[0], 0); token < a->out.shape[0]; token++) {
        for (i64 head = 0; head < a->out.shape[1]; head++) {
            memset(at(&a->out, token, head, 0), 0, a->out.shape[2] * a->out.item);
            if (a->lse.data) *(float *)at(&a->lse, token, head, 0) = -INFINITY;
        }
    }
}

static void attend_all(const Attention *a, const QuantizedCache *quantized, Member *me) {
    const i64 kv_heads = a->keys.shape[1];
    const int readable_in_place = !a->selected.data && a->keys.shape[3] % PANEL == 0 && a->values.shape[3] % PANEL == 0;
    if (me->index == 0) clear_padding(a);
    i64 tasks = 0, before = 0;
    for (i64 sequence = 0; sequence < a->kv_lens.shape[0]; sequence++) tasks += tasks_of(a, sequence) * kv_heads;
    Task t;
    t.sequence = 0, t.quantized = quantized;
    EACH_TASK(task, tasks) {
        /* Find the task's sequence. `before` counts the tasks of earlier sequences. A stolen task may lie behind it. */
        if (task < before) before = t.sequence = 0;
        i64 per_head;
        for (; task >= before + (per_head = tasks_of(a, t.sequence)) * kv_heads; t.sequence++)
            before += per_head * kv_heads;
        t.kv_head = (task - before) / per_head;
        /* Late tokens see the most keys, so running them first balances the threads. */
        describe_task(a, &t, per_head - 1 - (task - before) % per_head);
        if (!readable_in_place || t.count > FEW_QUERIES) attend_many(a, &t);
        else (quantized ? attend_few_quantized : attend_few)(a, &t);
    }
}

KERNEL(attend, Attention) { attend_all(a, NULL, me); }

typedef struct {
    Attention attention;
    QuantizedCache cache;
} QuantizedAttention;

KERNEL(attend_quantized, QuantizedAttention) { attend_all(&a->attention, &a->cache, me); }

typedef struct {
    Tensor out, lse, first, first_lse, second, second_lse;
} Merge;

KERNEL(merge, Merge) {
    const i64 heads = a->out.shape[1], size = a->out.shape[2], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
    EACH_ROW(task, a->out.shape[0] * heads) {
        const i64 token = task / heads, head = task % heads;
        const float first = real(&a->first_lse, token, head), second = real(&a->second_lse, token, head);
        const float top = MAX(MAX(first, second), -1e30f), x = expf(first - top), y = expf(second - top);
        const float share = x + y ? 1 / (x + y) : 0;
        widen(row, at(&a->first, token, head, 0), a->first.dtype, size);
        widen(other, at(&a->second, token, head, 0), a->second.dtype, size);
        for (i64 i = 0; i < size; i += LANES) VEC(row + i) = VEC(row + i) * (x * share) + VEC(other + i) * (y * share);
        narrow(at(&a->out, token, head, 0), row, a->out.dtype, size);
        *(float *)at(&a->lse, token, head, 0) = top + logf(x + y);
    }
}

typedef struct {
    Tensor out, attended, lse, sinks;
} AddSinks;

/* A sink is one more score with a value of zero, so the keys keep only their share of the softmax's sum. */
KERNEL(add_sinks, AddSinks) {
    const i64 heads = a->out.shape[1], size = a->out.shape[2];
    float *row = scratch(round_up(size, LANES));
    EACH_ROW(task, a->out.shape[0] * heads) {
        const i64 token = task / heads, head = task % heads;
        const float share = 1 / (1 + expf(real(&a->sinks, head, 0) - real(&a->lse, token, head)));
        widen(row, at(&a->attended, token, head, 0), a->attended.dtype, size);
        for (i64 i = 0; i < size; i += LANES) VEC(row + i) *= share;
        narrow(at(&a->out, token, head, 0), row, a->out.dtype, size);
    }
}
