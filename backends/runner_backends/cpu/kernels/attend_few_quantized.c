/* attend_few.c for an 8-bit cache. The products take the stored values as they are, and the scales go where they cost
   least. A scale for each channel goes into the query, or into the output at the end. A scale for each token goes into
   that token's score, or into its weight. */
#include "attend_few.h"

/* `from_float8` gives values that are too small by 2^120. FLOAT8_INPUT_GAIN makes up for a part, and this for the
   rest. */
static const float FLOAT8_OUTPUT_GAIN = 0x1p40f;

/* One of the parts that make up a key, with the matching part of each query. */
typedef struct {
    const Part *part;
    float *queries; /* [queries, size], scaled and permuted */
} KeyPart;

typedef struct {
    KeyPart keys[2];
    i64 parts;
    float offsets[FEW_QUERIES]; /* what the keys' zero points add to each query's products */
    float *out;                 /* [queries, value size], permuted */
} State;

/* Multiplies a row by a part's scales for each channel, if it has those. */
INLINE void scale_channels(const Part *part, i64 head, float *row) {
    for (i64 d = 0; part->scale.data && d < part->data.shape[3]; d += LANES)
        VEC(row + d) *= VEC(at(&part->scale, head, d, 0));
}

/* Stores `row` as this part of query q. Returns what the part's zero points add to a product. */
static float load_query(const KeyPart *key, i64 head, i64 q, float *row) {
    const Part *part = key->part;
    const i64 size = part->data.shape[3], dtype = part->data.dtype;
    vec offset = {0};
    scale_channels(part, head, row);
    for (i64 d = 0; part->zero_point.data && d < size; d += LANES)
        offset -= VEC(row + d) * VEC(at(&part->zero_point, head, d, 0));
    for (i64 d = 0; dtype == FLOAT8 && d < size; d += LANES) VEC(row + d) *= FLOAT8_INPUT_GAIN;
    to_lane_order(dtype, key->queries + q * size, row, size);
    return sum_lanes(offset);
}

/* Gathers the scale of each token of a run, times `gain`. */
INLINE void load_token_scales(const Part *part, Place place, i64 head, i64 count, float gain, float out[RUN]) {
    const Tensor *scales = &part->token_scales;
    for (i64 i = 0; i < count; i += LANES) VEC(out + i) = splat(gain);
    if (!scales->data) return;
    const float *source = (const float *)at(scales, place.block, head, place.offset);
    for (i64 i = 0, step = scales->stride[2]; i < count; i++) out[i] = source[i * step] * gain;
}

static void attend_run(const Attention *a, Task *t, const State *s, const Run *run, const char *ahead) {
    const Part *values = &t->quantized->values;
    float key_scales[2][RUN], value_scales[RUN];
    for (i64 i = 0; i < s->parts; i++) {
        const float gain = s->keys[i].part->data.dtype == FLOAT8 ? FLOAT8_OUTPUT_GAIN : 1;
        load_token_scales(s->keys[i].part, run->place, t->kv_head, run->count, gain, key_scales[i]);
    }
    const float gain = values->data.dtype == FLOAT8 ? FLOAT8_INPUT_GAIN : 1;
    load_token_scales(values, run->place, t->kv_head, run->count, gain, value_scales);

    for (i64 first = 0, count; first < t->count; first += count) {
        count = queries_at_once(t->count - first);
        vec products[AT_ONCE][RUN];
        float weights[AT_ONCE][RUN], fade[AT_ONCE];
        const char *next = ahead;
        for (i64 i = 0; i < s->parts; i++) {
            const Tensor *keys = &s->keys[i].part->data;
            const char *start = at(keys, run->place.block, t->kv_head, run->place.offset);
            const float *query = s->keys[i].queries + first * keys->shape[3];
            if (keys->dtype == INT8) any_dots(count, INT8, keys, start, run->count, query, next, products);
            else if (keys->dtype == FLOAT8) any_dots(count, FLOAT8, keys, start, run->count, query, next, products);
            else plain_dots(count, keys, start, run->count, query, next, products);
            next += run->count * keys->shape[3] * keys->item;
            for (i64 q = 0; q < count; q++) {
                for (i64 k = run->count; k % LANES; k++) products[q][k] = splat(0);
                for (i64 k = 0; k < run->count; k += LANES) {
                    if (!i) VEC(weights[q] + k) = splat(s->offsets[first + q]);
                    VEC(weights[q] + k) += sum_each(products[q] + k) * VEC(key_scales[i] + k);
                }
            }
        }
        for (i64 q = 0; q < count; q++) {
            fade[q] = weigh(a, t, first + q, run, NULL, weights[q]);
            for (i64 k = 0; k < run->count; k += LANES) VEC(weights[q] + k) *= VEC(value_scales + k);
        }
        add_values(a, run, count, weights, fade, next, s->out + first * a->values.shape[3]);
    }
}

void attend_few_quantized(const Attention *a, Task *t) {
    const QuantizedCache *cache = t->quantized;
    const i64 key_size = a->query.shape[2], value_size = a->values.shape[3], head = t->kv_head;
    float *queries = scratch((t->count + 1) * (key_size + value_size));
    State s = {.out = queries + t->count * key_size};
    float *row = s.out + t->count * value_size;
    if (cache->is_latent) s.keys[s.parts++] = (KeyPart){&cache->values, queries}, queries += t->count * value_size;
    if (cache->keys.data.data) s.keys[s.parts++] = (KeyPart){&cache->keys, queries};

    Run run = run_from(a, t, t->first[0]);
    /* An entry begins with its values' part. The products prefetch as many bytes as they read, but not the scales. */
    const i64 entry = a->values.stride[2] * a->values.item;
    const i64 read = value_size * a->values.item + cache->keys.data.shape[3] * cache->keys.data.item;
    const char *next_head = run.values + a->values.stride[1] * a->values.item;
    fetch(run.values, MIN(run.count, LANES) * entry);
    for (i64 q = 0; q < t->count; q++) {
        widen(row, at(&a->query, t->token[q], t->head[q], 0), a->query.dtype, key_size);
        for (i64 i = 0; i < s.parts; i++) s.offsets[q] += load_query(&s.keys[i], head, q, row + i * value_size);
    }
    memset(s.out, 0, t->count * value_size * sizeof(float));
    for (Run next; run.count; run = next) {
        next = run_from(a, t, run.start + run.count);
        const char *ahead = next.count ? next.values : next_head;
        fetch_far(ahead + run.count * read, run.count * MIN(entry - read, read));
        attend_run(a, t, &s, &run, ahead);
    }
    const Part *values = &cache->values;
    for (i64 q = 0; q < t->count; q++) {
        from_lane_order(a->values.dtype, row, s.out + q * value_size, value_size);
        for (i64 d = 0; d < value_size; d += LANES) {
            if (a->values.dtype == FLOAT8) VEC(row + d) *= FLOAT8_OUTPUT_GAIN;
            if (values->zero_point.data) VEC(row + d) -= VEC(at(&values->zero_point, head, d, 0)) * t->total[q];
        }
        scale_channels(values, head, row);
        finish_query(a, t, q, row);
    }
}
