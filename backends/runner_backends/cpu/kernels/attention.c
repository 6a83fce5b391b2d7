/* Divides attention into tasks, and merges the partial results of their chunks.

   A task usually takes its chunks one after another. If a few sequences would leave threads idle, they are split: each
   chunk is a task of its own, and a second loop merges the results. Both ways give the same bits. */
#include "attention.h"

enum {
    FEWEST_QUERIES = 24,       /* in a task, unless the sequence has fewer */
    READING_COST = 8,          /* reading an entry takes about as long as attending this many queries to it */
    LEAST_SPLIT_WORK = 400000, /* products; less than that does not repay two more barriers */
    MOST_SHARED_FLOATS = 16 << 20,
};

/* How one sequence is divided. The last three count what the sequences before it have. */
typedef struct {
    i64 queries, groups;     /* for each KV head: its queries, and into how many tasks they are put */
    i64 first_chunk, chunks; /* if it is split; otherwise `chunks` is zero */
    i64 task, split_query, partial;
} Division;

typedef struct {
    Division *sequences, *totals; /* the latter follows the last sequence */
    i64 group;                    /* the query heads for each KV head */
    i64 most;                     /* the queries in a task */
} Plan;

/* The queries that a task takes of one KV head, counted by token and then by head. `chunk` matters only if split. */
typedef struct {
    const Division *division;
    i64 first, count, chunk;
    Keys keys;
} Share;

INLINE i64 first_token(const Attention *a, i64 sequence) { return integer(&a->query_starts, sequence, 0); }

/* The keys that a token sees. */
static Keys keys_of(const Attention *a, i64 sequence, i64 token) {
    const i64 length = integer(&a->kv_lens, sequence, 0);
    Keys keys = {sequence, 0, token};
    if (a->selected.data) { /* the selection is padded with -1 */
        for (i64 limit = a->selected.shape[1], middle; middle = (keys.end + limit) / 2, keys.end < limit;)
            integer(&a->selected, token, middle) < 0 ? (limit = middle) : (keys.end = middle + 1);
        return keys;
    }
    keys.end = a->visible_lens.data ? MIN(integer(&a->visible_lens, token, 0), length)
               : a->causal          ? length - (first_token(a, sequence + 1) - token - 1)
                                    : length;
    if (keys.end <= 0) return (Keys){sequence, 0, token};
    if (a->window) keys.first = MAX(keys.end - a->window, 0);
    if (a->chunk) keys.first = MAX(keys.first, (keys.end - 1) / a->chunk * a->chunk);
    return keys;
}

/* The keys that any token from `first` to `last` sees. */
static Keys keys_of_all(const Attention *a, i64 sequence, i64 first, i64 last) {
    Keys keys = keys_of(a, sequence, first);
    for (i64 token = a->selected.data ? first + 1 : last; first < token && token <= last; token++) {
        const i64 end = keys_of(a, sequence, token).end;
        keys.end = MAX(keys.end, end);
    }
    return keys;
}

/* Every thread makes the same plan. */
static void make_plan(const Attention *a, i64 threads, Plan *p) {
    const i64 sequences = a->kv_lens.shape[0], kv_heads = a->keys.shape[1];
    const i64 all_queries = first_token(a, sequences) * a->query.shape[1];
    const i64 width = a->query.shape[2] + a->values.shape[3];
    p->group = a->query.shape[1] / kv_heads, p->totals = p->sequences + sequences;
    p->most = MIN(MAX(all_queries / (2 * threads), FEWEST_QUERIES), TASK_QUERIES);
    i64 work[sequences + 1], all_work = 0;
    for (i64 s = 0; s < sequences; s++) {
        const i64 first = first_token(a, s), tokens = first_token(a, s + 1) - first, queries = tokens * p->group;
        const Keys keys = tokens ? keys_of_all(a, s, first, first + tokens - 1) : (Keys){0};
        /* In sparse attention each token has its own keys, so tokens cannot share a task. */
        const i64 groups = a->selected.data ? tokens * ceil_div(p->group, p->most) : ceil_div(queries, p->most);
        const i64 first_chunk = keys.first / CHUNK;
        p->sequences[s] = (Division){queries, groups, first_chunk, ceil_div(keys.end, CHUNK) - first_chunk};
        work[s] = (keys.end - keys.first) * (queries + groups * READING_COST) * width, all_work += work[s] * kv_heads;
    }
    Division before = {0};
    for (i64 s = 0; s < sequences; s++) {
        Division *d = &p->sequences[s];
        const i64 partials = d->queries * kv_heads * d->chunks, task_work = work[s] / MAX(d->groups, 1);
        const int is_long = threads > 1 && d->chunks > 1 && task_work > MAX(LEAST_SPLIT_WORK, all_work / (4 * threads));
        if (!is_long || (before.partial + partials) * partial_floats(a) > MOST_SHARED_FLOATS) d->chunks = 0;
        d->task = before.task, d->split_query = before.split_query, d->partial = before.partial;
        before.task += d->groups * kv_heads * MAX(d->chunks, 1);
        if (d->chunks) before.split_query += d->queries * kv_heads, before.partial += partials;
    }
    *p->totals = before;
}

/* `near` is the division of any sequence, from which the search begins. */
static Share share_of(const Attention *a, const Plan *p, i64 task, const Division *near) {
    Share s = {near};
    while (task < s.division->task) s.division--;
    while (task >= s.division[1].task) s.division++;
    const Division *d = s.division;
    const i64 sequence = d - p->sequences, chunks = MAX(d->chunks, 1), index = (task - d->task) / chunks;
    const i64 group = d->groups - 1 - index % d->groups; /* late tokens see the most keys, so they go first */
    i64 limit = d->queries;
    s.first = group * p->most, s.chunk = (task - d->task) % chunks;
    if (a->selected.data) {
        const i64 per_token = ceil_div(p->group, p->most);
        s.first = group / per_token * p->group + group % per_token * p->most;
        limit = (group / per_token + 1) * p->group;
    }
    s.count = MIN(p->most, limit - s.first);
    const i64 token = first_token(a, sequence), start = (d->first_chunk + s.chunk) * CHUNK;
    s.keys = keys_of_all(a, sequence, token + s.first / p->group, token + (s.first + s.count - 1) / p->group);
    s.keys.kv_head = index / d->groups;
    if (d->chunks) s.keys.first = MAX(s.keys.first, start), s.keys.end = MIN(s.keys.end, start + CHUNK);
    return s;
}

/* Where a query lies in the operands. */
typedef struct {
    i64 token, head;
} Query;

INLINE int reads_in_place(const Attention *a, i64 queries) {
    const int has_whole_panels = a->keys.shape[3] % PANEL == 0 && a->values.shape[3] % PANEL == 0;
    return is_quantized(a) && !a->batch_invariant && !a->selected.data && queries <= FEW_QUERIES && has_whole_panels;
}

/* Fills in the task, and where each of its queries lies. */
static void load_task(const Attention *a, const Plan *p, const Share *s, Task *t, Query where[]) {
    const i64 product = attends_in_twos(a) && !reads_in_place(a, s->count) ? TWO_BFLOAT16 : FLOAT32;
    Keys keys = s->keys;
    t->keys = s->keys, t->count = s->count;
    for (i64 q = 0, token = s->keys.token, head = s->first % p->group; q < s->count; q++, head++) {
        if (head == p->group) token++, head = 0;
        if (!q || !head) keys = keys_of(a, s->keys.sequence, token);
        where[q] = (Query){token, s->keys.kv_head * p->group + head};
        t->first[q] = keys.first, t->end[q] = keys.end;
        if (a->slopes.data) t->slope[q] = real(&a->slopes, where[q].head, 0);
        const char *query = at(&a->query, token, where[q].head, 0);
        load_left(product, t->queries + q * query_floats(a), query, a->query.dtype, a->query.shape[2]);
    }
}

/* Merges a later chunk's result into `all`. It is never inlined, so that both callers get the same rounding. */
static __attribute__((noinline)) void merge_partial(const Attention *a, Partial *all, const Partial *later) {
    if (!later->total) return;
    if (!all->total) return (void)memcpy(all, later, partial_floats(a) * sizeof(float));
    const float fade = vexp(splat(-fabsf(all->top - later->top)))[0];
    const float own = all->top < later->top ? fade : 1, other = all->top < later->top ? 1 : fade;
    for (i64 d = 0, size = a->values.shape[3]; d < size; d += LANES)
        VEC(all->out + d) = VEC(all->out + d) * own + VEC(later->out + d) * other;
    all->top = MAX(all->top, later->top), all->total = all->total * own + later->total * other;
}

/* Stores a query's output and its log-sum-exp. */
static void finish(const Attention *a, Query query, Partial *all) {
    const i64 size = a->values.shape[3];
    const float total = all->total, share = 1 / total;
    for (i64 d = 0; d < size; d += LANES) VEC(all->out + d) *= share;
    if (!total) memset(all->out, 0, size * sizeof(float));
    narrow(at(&a->out, query.token, query.head, 0), all->out, a->out.dtype, size);
    *(float *)at(&a->lse, query.token, query.head, 0) = total ? all->top + logf(total) : -INFINITY;
}

/* Writes each query's result for all the keys of the task. `later` is scratch for as many results. */
static void attend_keys(const Attention *a, Task *t, float *partials, float *later, float *work) {
    if (reads_in_place(a, t->count)) return attend_few_quantized(a, t, partials, work);
    i64 start = t->keys.first / CHUNK * CHUNK;
    attend_chunk(a, t, start, partials, work);
    while ((start += CHUNK) < t->keys.end) {
        attend_chunk(a, t, start, later, work);
        for (i64 q = 0; q < t->count; q++) merge_partial(a, partial_at(a, partials, q), partial_at(a, later, q));
    }
}

/* A split sequence's partial results lie by KV head, chunk and query. */
INLINE i64 partial_index(const Division *d, i64 kv_head, i64 chunk, i64 query) {
    return d->partial + (kv_head * d->chunks + chunk) * d->queries + query;
}

static void merge_split(const Attention *a, const Plan *p, float *shared, Partial *all, Member *me) {
    const Division *d = p->sequences;
    EACH_ROW(index, p->totals->split_query) {
        while (index >= d[1].split_query) d++;
        const i64 kv_head = (index - d->split_query) / d->queries, q = (index - d->split_query) % d->queries;
        all->total = 0;
        for (i64 chunk = 0; chunk < d->chunks; chunk++)
            merge_partial(a, all, partial_at(a, shared, partial_index(d, kv_head, chunk, q)));
        finish(a, (Query){first_token(a, d - p->sequences) + q / p->group, kv_head * p->group + q % p->group}, all);
    }
}

/* Gives the padding tokens an output of zero and a log-sum-exp of minus infinity. */
static void clear_padding(const Attention *a) {
    for (i64 token = first_token(a, a->kv_lens.shape[0]); token < a->out.shape[0]; token++) {
        for (i64 head = 0; head < a->out.shape[1]; head++) {
            memset(at(&a->out, token, head, 0), 0, a->out.shape[2] * a->out.item);
            *(float *)at(&a->lse, token, head, 0) = -INFINITY;
        }
    }
}

KERNEL(attend, Attention) {
    Division divisions[a->kv_lens.shape[0] + 1];
    Plan p = {divisions};
    make_plan(a, me->size, &p);
    /* The first thread's scratch memory also holds the results of the sequences that are split. */
    const i64 own = chunk_floats(a) + TASK_QUERIES * (2 * partial_floats(a) + query_floats(a));
    float *work = scratch(own + (me->index ? 0 : p.totals->partial * partial_floats(a)));
    float *partials = work + chunk_floats(a), **shared = (float **)a->shared.data;
    if (me->index == 0) *shared = work + own, clear_padding(a);
    if (p.totals->partial) meet(me);

    Task t;
    t.queries = (float *)partial_at(a, partials, 2 * TASK_QUERIES);
    Share next = {divisions};
    i64 expected = -1;
    EACH_TASK(task, p.totals->task) {
        /* A thread mostly takes consecutive tasks, so prefetching runs a chunk ahead, and on into the next task. */
        const Share s = task == expected ? next : share_of(a, &p, task, next.division);
        t.unfetched[0] = task == expected ? t.unfetched[1] : s.keys, t.unfetched[1] = (Keys){0};
        expected = task + 1;
        if (expected < p.totals->task) next = share_of(a, &p, expected, s.division), t.unfetched[1] = next.keys;

        Query where[TASK_QUERIES];
        load_task(a, &p, &s, &t, where);
        if (s.division->chunks) {
            const i64 first = partial_index(s.division, s.keys.kv_head, s.chunk, s.first);
            attend_keys(a, &t, (float *)partial_at(a, *shared, first), NULL, work);
        } else {
            attend_keys(a, &t, partials, (float *)partial_at(a, partials, t.count), work);
            for (i64 q = 0; q < t.count; q++) finish(a, where[q], partial_at(a, partials, q));
        }
    }
    if (p.totals->partial) merge_split(a, &p, *shared, (Partial *)partials, me);
}
