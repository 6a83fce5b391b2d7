/* Attention for many queries, as in prefill. Each lane holds one query. Both matrix products can then use the tile
   microkernel, and the softmax needs no sums across lanes. */
#include "attention.h"

/* How many keys ahead to prefetch. */
enum { FETCH_LEAD = 12 };

/* Up to CHUNK keys and values, converted for the microkernel. With MLA's cache, both may be the same rows. */
typedef struct {
    i64 start, key_stride, value_stride;
    i64 key_type, key_terms; /* the dtype and depth of the query-key product; the value product is float32 */
    float *keys, *values;
} Chunk;

INLINE Place place_of_key(const Attention *a, const Task *t, i64 key) {
    const i64 position = a->selected.data ? integer(&a->selected, t->token[0], key) : key;
    return place_of(&a->keys, &a->table, t->sequence, position);
}

INLINE const char *entry_of(const Attention *a, const Tensor *cache, const Task *t, i64 key) {
    const Place place = place_of_key(a, t, key);
    return at(cache, place.block, t->kv_head, place.offset);
}

static void decode_chunk(const Attention *a, const Task *t, const Chunk *chunk) {
    const i64 end = t->end[t->count - 1];
    for (i64 i = 0, index = chunk->start; i < CHUNK && index < end; i++, index++) {
        if (index + FETCH_LEAD < end) fetch_entry(t->quantized, place_of_key(a, t, index + FETCH_LEAD), t->kv_head);
        const Place place = place_of_key(a, t, index);
        decode_key(t->quantized, place, t->kv_head, chunk->keys + i * chunk->key_stride);
        if (chunk->values != chunk->keys)
            decode_part(&t->quantized->values, place, t->kv_head, chunk->values + i * chunk->value_stride);
    }
}

static void load_chunk(const Attention *a, const Task *t, const Chunk *chunk) {
    const i64 key_size = a->keys.shape[3], value_size = a->values.shape[3], end = t->end[t->count - 1];
    const i64 value_offset = a->values.data - a->keys.data;
    const int alike = !memcmp(a->keys.stride, a->values.stride, sizeof a->keys.stride);
    for (i64 i = 0, index = chunk->start; i < CHUNK && index < end; i++, index++) {
        if (index + FETCH_LEAD < end) {
            const char *later = entry_of(a, &a->keys, t, index + FETCH_LEAD);
            fetch_far(later, key_size * a->keys.item);
            if (alike && value_offset) fetch_far(later + value_offset, value_size * a->keys.item);
        }
        const char *key = entry_of(a, &a->keys, t, index);
        load_left(chunk->key_type, chunk->keys + i * chunk->key_stride, key, a->keys.dtype, key_size);
        if (chunk->values == chunk->keys) continue;
        const char *value = alike ? key + value_offset : entry_of(a, &a->values, t, index);
        widen(chunk->values + i * chunk->value_stride, value, a->values.dtype, value_size);
    }
}

/* Attends PANEL queries, from q on, to one chunk. `query` and `out` are transposed, and `update` is scratch. */
static void attend_panel(const Attention *a, Task *t, i64 q, const Chunk *chunk, const Columns *query, Columns *out,
                         Columns *update) {
    const i64 last = MIN(q + PANEL, t->count) - 1, count = MIN(CHUNK, t->end[last] - chunk->start);
    if (count <= 0) return;
    const int all_visible = t->first[last] <= chunk->start && chunk->start + count <= t->end[q];
    const int has_alibi = a->slopes.data != NULL;
    const float scale = a->scale, soft_cap = a->soft_cap;
    const i64 value_size = a->values.shape[3];
    Columns weights[CHUNK] __attribute__((aligned(64))), fade;
    times_panel(chunk->key_type, chunk->keys, chunk->key_stride, 1, count, query, chunk->key_terms, weights);
    for (int h = 0; h < 2; h++, q += LANES) {
        const ivec first = *(ivec *)(t->first + q), end = *(ivec *)(t->end + q);
        vec top = VEC(t->top + q), total = {0};
        for (int32_t i = 0, key = chunk->start; i < count; i++, key++) {
            vec scores = scores_of(weights[i][h], scale, soft_cap);
            if (has_alibi) scores += alibi(VEC(t->slope + q), (ivec){0} + key, end);
            weights[i][h] = all_visible ? scores : choose((key >= first) & (key < end), scores, splat(-INFINITY));
            top = vmax(weights[i][h], top);
        }
        for (i64 i = 0; i < count; i++) total += weights[i][h] = vexp(weights[i][h] - top);
        fade[h] = vexp(VEC(t->top + q) - top);
        VEC(t->top + q) = top, VEC(t->total + q) = VEC(t->total + q) * fade[h] + total;
    }
    times_panel(FLOAT32, chunk->values, 1, chunk->value_stride, value_size, weights, count, update);
    for (i64 d = 0; d < value_size; d++)
        for (int h = 0; h < 2; h++) out[d][h] = out[d][h] * fade[h] + update[d][h];
}

void attend_many(const Attention *a, Task *t) {
    const i64 key_size = a->query.shape[2], value_size = a->values.shape[3], padded = round_up(t->count, PANEL);
    Chunk chunk = {.key_stride = round_up(key_size, PANEL), .value_stride = round_up(value_size, PANEL)};
    const i64 both = chunk.key_stride + chunk.value_stride;
    float *queries = scratch((padded + PANEL + CHUNK) * both), *out = queries + padded * key_size;
    float *row = queries + padded * both;
    chunk.keys = row + PANEL * both, chunk.values = chunk.keys + CHUNK * chunk.key_stride;
    const int in_twos = TWO_AT_ONCE && !t->quantized && a->keys.dtype == BFLOAT16 && a->query.dtype == BFLOAT16;
    chunk.key_type = in_twos ? TWO_BFLOAT16 : FLOAT32;
    const int is_latent = t->quantized ? t->quantized->is_latent : a->values.data == a->keys.data;
    if (is_latent && !in_twos) chunk.values = chunk.keys, chunk.value_stride = chunk.key_stride;

    memset(queries, 0, padded * both * sizeof(float));
    for (i64 q = t->count; q < padded; q++) t->first[q] = t->end[q] = t->top[q] = t->total[q] = t->slope[q] = 0;
    for (i64 q = 0; q < t->count; q++) {
        const char *query = at(&a->query, t->token[q], t->head[q], 0);
        chunk.key_terms = load_left(chunk.key_type, row, query, a->query.dtype, key_size);
        for (i64 d = 0; d < chunk.key_terms; d++) queries[(q - q % PANEL) * key_size + d * PANEL + q % PANEL] = row[d];
    }
    for (chunk.start = t->first[0]; chunk.start < t->end[t->count - 1]; chunk.start += CHUNK) {
        (t->quantized ? decode_chunk : load_chunk)(a, t, &chunk);
        for (i64 q = 0; q < t->count; q += PANEL)
            attend_panel(a, t, q, &chunk, (Columns *)(queries + q * key_size), (Columns *)(out + q * value_size),
                         (Columns *)row);
    }
    for (i64 q = 0; q < t->count; q++) {
        for (i64 d = 0; d < value_size; d++) row[d] = out[(q - q % PANEL) * value_size + d * PANEL + q % PANEL];
        finish_query(a, t, q, row);
    }
}
