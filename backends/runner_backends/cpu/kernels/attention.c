/* Paged attention with a running softmax. reference/attention.py defines what it computes.

   A task is a set of queries (token, head) that read one KV head of one sequence. Many queries go in
   the vector lanes, which makes both products tiles and the softmax lane-wise; a few take dot products. */
#include "tile.h"

enum { CHUNK = 48, TASK_QUERIES = 64, FEW_QUERIES = 7, STRIP = 8 * LANES };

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
    int32_t first[TASK_QUERIES], end[TASK_QUERIES]; /* the keys that each query sees */
    float top[TASK_QUERIES], total[TASK_QUERIES];   /* the running softmax */
    i64 key_stride, value_stride, out_stride;
    float *keys, *values, *queries, *out, *row; /* scratch; keys and values hold one chunk */
} Task;

INLINE i64 position_of(const Attention *a, const Task *t, i64 key) {
    return a->selected.data ? integer(&a->selected, t->token[0], key) : key;
}

static void load_chunk(const Attention *a, const Task *t, i64 start, i64 count) {
    const i64 key_size = a->keys.shape[3], value_size = a->values.shape[3], end = t->end[t->count - 1];
    const i64 value_offset = a->values.data - a->keys.data, lead = 12;
    const int alike = !memcmp(a->keys.stride, a->values.stride, sizeof a->keys.stride);
    for (i64 i = 0; i < count; i++) {
        if (start + i + lead < end) {
            const char *later = cached(&a->keys, &a->table, t->sequence, t->kv_head, position_of(a, t, start + i + lead));
            fetch(later, key_size * a->keys.item);
            if (alike && value_offset) fetch(later + value_offset, value_size * a->keys.item);
        }
        const i64 position = position_of(a, t, start + i);
        const char *key = cached(&a->keys, &a->table, t->sequence, t->kv_head, position);
        widen(t->keys + i * t->key_stride, key, a->keys.dtype, key_size);
        if (t->values == t->keys) continue;
        const char *value = alike ? key + value_offset : cached(&a->values, &a->table, t->sequence, t->kv_head, position);
        widen(t->values + i * t->value_stride, value, a->values.dtype, value_size);
    }
}

INLINE vec finish_scores(const Attention *a, vec products, ivec visible) {
    vec scores = products * (float)a->scale;
    if (a->soft_cap) scores = vtanh(scores / (float)a->soft_cap) * (float)a->soft_cap;
    return choose(visible, scores, splat(-INFINITY));
}

static void attend_one(const Attention *a, Task *t, i64 q, i64 start, i64 count) {
    const float *query = t->queries + q * t->key_stride;
    vec weights[CHUNK / LANES], top = splat(t->top[q]), total = {0};
    for (i64 i = 0; i < count; i += LANES) {
        vec sums[LANES] = {{0}};
        for (i64 d = 0; d < a->keys.shape[3]; d += LANES)
            UNROLL for (int j = 0; j < LANES; j++) sums[j] += VEC(query + d) * VEC(t->keys + (i + j) * t->key_stride + d);
        const ivec key = (ivec){0, 1, 2, 3, 4, 5, 6, 7} + (int32_t)(start + i);
        weights[i / LANES] = finish_scores(a, sum_each(sums), (key >= t->first[q]) & (key < t->end[q]));
        top = vmax(weights[i / LANES], top);
    }
    const float new_top = max_lanes(top);
    const vec fade = vexp(splat(t->top[q] - new_top));
    for (i64 i = 0; i * LANES < count; i++) total += weights[i] = vexp(weights[i] - new_top);
    t->top[q] = new_top, t->total[q] = t->total[q] * fade[0] + sum_lanes(total);
    for (i64 d = 0; d < a->values.shape[3]; d += STRIP) {
        vec *out = (vec *)(t->out + q * t->out_stride + d), sums[STRIP / LANES];
        UNROLL for (int j = 0; j < STRIP / LANES; j++) sums[j] = out[j] * fade;
        for (i64 i = 0; i < count; i++) {
            const vec weight = splat(((float *)weights)[i]), *value = (vec *)(t->values + i * t->value_stride + d);
            UNROLL for (int j = 0; j < STRIP / LANES; j++) sums[j] += weight * value[j];
        }
        UNROLL for (int j = 0; j < STRIP / LANES; j++) out[j] = sums[j];
    }
}

/* Queries q to q + PANEL. Their vectors and outputs are stored transposed: [size][PANEL]. */
static void attend_panel(const Attention *a, Task *t, i64 q, i64 start, i64 count) {
    const i64 value_size = a->values.shape[3];
    vec weights[CHUNK][2], fade[2], (*out)[2] = (vec(*)[2])(t->out + q * t->out_stride), (*update)[2] = (vec(*)[2])t->row;
    times_panel((Product){t->keys, t->key_stride, 1, (char *)(t->queries + q * t->key_stride), .depth = a->keys.shape[3]},
                count, weights);
    for (int h = 0; h < 2; h++, q += LANES) {
        const ivec first = *(ivec *)(t->first + q), end = *(ivec *)(t->end + q);
        vec top = VEC(t->top + q), total = {0};
        for (int32_t i = 0, key = start; i < count; i++, key++) {
            weights[i][h] = finish_scores(a, weights[i][h], (key >= first) & (key < end));
            top = vmax(weights[i][h], top);
        }
        for (i64 i = 0; i < count; i++) total += weights[i][h] = vexp(weights[i][h] - top);
        fade[h] = vexp(VEC(t->top + q) - top);
        VEC(t->top + q) = top, VEC(t->total + q) = VEC(t->total + q) * fade[h] + total;
    }
    times_panel((Product){t->values, 1, t->value_stride, (char *)weights, .depth = count}, value_size, update);
    for (i64 d = 0; d < value_size; d++)
        for (int h = 0; h < 2; h++) out[d][h] = out[d][h] * fade[h] + update[d][h];
}

static void run_task(const Attention *a, Task *t) {
    const i64 key_size = a->keys.shape[3], value_size = a->values.shape[3];
    const i64 width = t->count <= FEW_QUERIES ? 1 : PANEL, padded = round_up(t->count, width);
    memset(t->queries, 0, padded * t->key_stride * sizeof(float));
    memset(t->out, 0, padded * t->out_stride * sizeof(float));
    for (i64 q = 0; q < padded; q++) t->top[q] = -1e30f, t->total[q] = 0;
    for (i64 q = t->count; q < padded; q++) t->first[q] = t->end[q] = 0;
    for (i64 q = 0; q < t->count; q++) {
        float *query = t->queries + (q - q % width) * t->key_stride + q % width;
        widen(width == 1 ? query : t->row, at(&a->query, t->token[q], t->head[q], 0), a->query.dtype, key_size);
        for (i64 d = 0; width > 1 && d < key_size; d++) query[d * PANEL] = t->row[d];
    }
    for (i64 start = t->first[0], end = t->end[t->count - 1]; start < end; start += CHUNK) {
        load_chunk(a, t, start, MIN(CHUNK, end - start));
        for (i64 q = 0; q < t->count; q += width) {
            const i64 count = MIN(CHUNK, t->end[MIN(q + width, t->count) - 1] - start);
            if (count > 0) (width == 1 ? attend_one : attend_panel)(a, t, q, start, count);
        }
    }
    for (i64 q = 0; q < t->count; q++) {
        const float *out = t->out + (q - q % width) * t->out_stride + q % width;
        const float share = t->total[q] ? 1 / t->total[q] : 0;
        for (i64 d = 0; d < value_size; d++) t->row[d] = out[d * width] * share;
        narrow(at(&a->out, t->token[q], t->head[q], 0), t->row, a->out.dtype, value_size);
        if (a->lse.data) *(float *)at(&a->lse, t->token[q], t->head[q], 0) = t->top[q] + logf(t->total[q]);
    }
}

INLINE i64 tokens_of(const Attention *a, i64 sequence) {
    return integer(&a->query_starts, sequence + 1, 0) - integer(&a->query_starts, sequence, 0);
}

/* Tasks for one KV head. Tokens that select their own keys cannot share a task. */
INLINE i64 tasks_of(const Attention *a, i64 sequence, i64 group) {
    const i64 tokens = tokens_of(a, sequence);
    return a->selected.data ? tokens * ceil_div(group, TASK_QUERIES) : ceil_div(tokens * group, TASK_QUERIES);
}

static void describe_task(const Attention *a, Task *t, i64 index, i64 group) {
    const i64 tokens = tokens_of(a, t->sequence), length = integer(&a->kv_lens, t->sequence, 0);
    i64 first = index * TASK_QUERIES, limit = tokens * group;
    if (a->selected.data) {
        const i64 per_token = ceil_div(group, TASK_QUERIES);
        first = index / per_token * group + index % per_token * TASK_QUERIES, limit = (index / per_token + 1) * group;
    }
    t->count = MIN(TASK_QUERIES, limit - first);
    i64 chosen = 0;
    for (i64 q = 0; q < t->count; q++) {
        const i64 offset = (first + q) / group;
        t->token[q] = integer(&a->query_starts, t->sequence, 0) + offset;
        const i64 end = a->seen.data ? MIN(integer(&a->seen, t->token[q], 0), length)
                        : a->causal  ? length - tokens + offset + 1
                                     : length;
        t->head[q] = t->kv_head * group + (first + q) % group;
        while (a->selected.data && chosen < a->selected.shape[1] && position_of(a, t, chosen) >= 0) chosen++;
        t->end[q] = a->selected.data ? chosen : MAX(end, 0);
        t->first[q] = a->window ? MAX(end - a->window, 0) : 0;
    }
}

KERNEL(attend, Attention) {
    const i64 sequences = a->kv_lens.shape[0], kv_heads = a->keys.shape[1], group = a->query.shape[1] / kv_heads;
    Task t = {.key_stride = round_up(a->keys.shape[3], STRIP), .out_stride = round_up(a->values.shape[3], STRIP)};
    const i64 both = t.key_stride + t.out_stride, latent = a->values.data == a->keys.data;
    t.queries = scratch((TASK_QUERIES + CHUNK + PANEL) * both);
    t.out = t.queries + TASK_QUERIES * t.key_stride;
    t.row = t.out + TASK_QUERIES * t.out_stride;
    t.keys = t.row + PANEL * both;
    t.values = latent ? t.keys : t.keys + CHUNK * t.key_stride;
    t.value_stride = latent ? t.key_stride : t.out_stride;

#pragma omp for nowait
    for (i64 token = integer(&a->query_starts, sequences, 0); token < a->out.shape[0]; token++) {
        for (i64 head = 0; head < a->out.shape[1]; head++) {
            memset(at(&a->out, token, head, 0), 0, a->out.shape[2] * a->out.item);
            if (a->lse.data) *(float *)at(&a->lse, token, head, 0) = -INFINITY;
        }
    }
    i64 tasks = 0, before = 0;
    for (i64 sequence = 0; sequence < sequences; sequence++) tasks += tasks_of(a, sequence, group) * kv_heads;
#pragma omp for schedule(monotonic : dynamic)
    for (i64 task = 0; task < tasks; task++) {
        i64 per_head;
        while (task >= before + (per_head = tasks_of(a, t.sequence, group)) * kv_heads)
            before += per_head * kv_heads, t.sequence++;
        t.kv_head = (task - before) / per_head;
        /* Late tokens see the most keys: starting with them evens out the threads. */
        describe_task(a, &t, per_head - 1 - (task - before) % per_head, group);
        run_task(a, &t);
    }
}

typedef struct {
    Tensor out, lse, first, first_lse, second, second_lse;
} Merge;

KERNEL(merge, Merge) {
    const i64 heads = a->out.shape[1], size = a->out.shape[2], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
#pragma omp for
    for (i64 task = 0; task < a->out.shape[0] * heads; task++) {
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
