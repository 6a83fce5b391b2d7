/* Attention for a few queries over an 8-bit cache, as in decoding. The products take the stored values as they are, and
   the scales go where they cost least. A scale for each channel goes into the query, or into the output at the end. A
   scale for each token goes into that token's score, or into its weight. */
#include "attend_few.h"

enum { MOST_RUNS = 4 };

/* A part of the cache as the products read it. FP8 is loaded too small. The product's other operand is multiplied by
   `gain_before`, so that nothing underflows, and the result by `gain_after`. */
typedef struct {
    const Part *part;
    i64 dtype;
    float gain_before, gain_after;
    float *queries; /* for a part of the keys: [queries, size], scaled and permuted */
} Operand;

typedef struct {
    Operand keys[2], values;
    i64 key_parts;
    float offsets[FEW_QUERIES]; /* what the keys' zero points add to each query's products */
    float *out;                 /* [queries, value size], permuted */
    float *partials;            /* hold the softmax's state, and get the output at the end */
} State;

/* Consecutive runs that share one step of the softmax. With small blocks, that saves what the conversions cost. */
typedef struct {
    Run whole, runs[MOST_RUNS]; /* `whole` has only a start and a count */
    i64 count;
} Stretch;

static Operand operand_of(const Part *part, float *queries) {
    const i64 dtype = loaded_as(&part->data);
    if (dtype == FLOAT8) return (Operand){part, dtype, FLOAT8_INPUT_GAIN, 0x1p120f / FLOAT8_INPUT_GAIN, queries};
    return (Operand){part, dtype, 1, dtype == FLOAT8_AS_HALF ? FLOAT8_AS_HALF_GAIN : 1, queries};
}

static void find_stretch(const Attention *a, Keys keys, i64 start, Stretch *s) {
    s->whole = (Run){start}, s->count = 0;
    /* `dots` writes its products in twos, so only an even number of keys can have more after them. */
    while (s->count < MOST_RUNS && s->whole.count < RUN && s->whole.count % 2 == 0) {
        const Run run = run_from(a, keys, start + s->whole.count);
        if (!run.count || s->whole.count + run.count > RUN) return;
        s->runs[s->count++] = run, s->whole.count += run.count;
    }
}

/* Multiplies a row by `gain`, and by a part's scales for each channel if it has those. */
INLINE void scale_channels(const Part *part, i64 head, float gain, float *row) {
    for (i64 d = 0; d < part->data.shape[3]; d += LANES) {
        if (part->scale.data) VEC(row + d) *= VEC(at(&part->scale, head, d, 0));
        VEC(row + d) *= gain;
    }
}

/* Stores `row` as this part of query q. Returns what the part's zero points add to a product. */
static float load_query(const Operand *keys, i64 head, i64 q, float *row) {
    const Tensor *zero_point = &keys->part->zero_point;
    const i64 size = keys->part->data.shape[3];
    vec offset = {0};
    scale_channels(keys->part, head, keys->gain_before, row);
    for (i64 d = 0; zero_point->data && d < size; d += LANES) offset -= VEC(row + d) * VEC(at(zero_point, head, d, 0));
    to_lane_order(keys->dtype, keys->queries + q * size, row, size);
    return sum_lanes(offset) / keys->gain_before;
}

/* Gathers the scale of each token of a stretch, times `gain`. */
INLINE void load_token_scales(const Part *part, const Stretch *s, i64 head, float gain, float out[RUN]) {
    const Tensor *scales = &part->token_scales;
    for (i64 i = 0; i < RUN; i += LANES) VEC(out + i) = splat(gain);
    for (const Run *run = s->runs; scales->data && run < s->runs + s->count; out += run++->count) {
        const float *source = (const float *)at(scales, run->place.block, head, run->place.offset);
        for (i64 i = 0, step = scales->stride[2]; i < run->count; i++) out[i] = source[i * step] * gain;
    }
}

/* Computes the products of `count` queries, from `first` on, with one part of a run's keys. */
static void part_dots(const Operand *keys, i64 head, i64 first, i64 count, const Run *run, const char *ahead,
                      vec products[][RUN]) {
    const Tensor *data = &keys->part->data;
    const char *start = at(data, run->place.block, head, run->place.offset);
    const float *query = keys->queries + first * data->shape[3];
    const i64 dtype = keys->dtype;
    if (dtype == INT8) any_dots(count, INT8, data, start, run->count, query, ahead, products);
    else if (dtype == FLOAT8) any_dots(count, FLOAT8, data, start, run->count, query, ahead, products);
    else if (dtype == FLOAT8_AS_HALF) any_dots(count, FLOAT8_AS_HALF, data, start, run->count, query, ahead, products);
    else plain_dots(count, data, start, run->count, query, ahead, products);
}

/* Attends `count` queries, from `first` on, to a stretch. Each run prefetches as many bytes from its `ahead` as it
   reads. `scales` are those of each token: for the keys' parts, and then for the values. */
static void attend_stretch(const Attention *a, Task *t, const State *state, i64 first, i64 count, const Stretch *s,
                           const char *const ahead[], float scales[3][RUN]) {
    vec products[AT_ONCE][RUN];
    float weights[AT_ONCE][RUN], fade[AT_ONCE];
    const i64 keys = s->whole.count;
    i64 bytes = 0; /* of each entry, that earlier products have prefetched */
    for (i64 i = 0; i < state->key_parts; i++) {
        const Operand *part = &state->keys[i];
        for (i64 r = 0; r < s->count; r++) {
            const Run *run = &s->runs[r];
            vec *own = products[0] + (run->start - s->whole.start);
            part_dots(part, t->keys.kv_head, first, count, run, ahead[r] + run->count * bytes, (vec(*)[RUN])own);
        }
        bytes += part->part->data.shape[3] * part->part->data.item;
        for (i64 q = 0; q < count; q++) {
            for (i64 k = keys; k % LANES; k++) products[q][k] = splat(0);
            for (i64 k = 0; k < keys; k += LANES) {
                if (!i) VEC(weights[q] + k) = splat(state->offsets[first + q]);
                VEC(weights[q] + k) += sum_each(products[q] + k) * VEC(scales[i] + k);
            }
        }
    }
    for (i64 q = 0; q < count; q++) {
        fade[q] = weigh(a, t, first + q, &s->whole, partial_at(a, state->partials, first + q), weights[q]);
        for (i64 k = 0; k < keys; k += LANES) VEC(weights[q] + k) *= VEC(scales[2] + k);
    }
    for (i64 r = 0; r < s->count; r++) {
        const Run *run = &s->runs[r];
        add_values(a, state->values.dtype, run, count, weights[0] + (run->start - s->whole.start), fade,
                   ahead[r] + run->count * bytes, state->out + first * a->values.shape[3]);
        for (i64 q = 0; q < count; q++) fade[q] = 1;
    }
}

static void attend_stretches(const Attention *a, Task *t, const State *state) {
    /* An entry begins with its values' part. The products prefetch its values, and this function its scales. */
    const Tensor *keys = &a->cache.keys.data;
    const i64 entry = a->values.stride[2] * a->values.item;
    const i64 read = a->values.shape[3] * a->values.item + keys->shape[3] * keys->item;
    Stretch stretches[2], *now = stretches, *next = stretches + 1, following; /* the last begins the next task */
    find_stretch(a, t->keys, t->keys.first, now);
    if (!now->count) return;
    find_stretch(a, t->unfetched[1], t->unfetched[1].first, &following);
    fetch(now->runs[0].values, MIN(now->runs[0].count, LANES) * MIN(entry, 2 * read));
    while (now->count) {
        find_stretch(a, t->keys, now->whole.start + now->whole.count, next);
        const char *ahead[MOST_RUNS];
        for (i64 r = 0; r < now->count; r++) {
            const Stretch *later = r < next->count ? next : r < following.count ? &following : now;
            ahead[r] = later->runs[r].values;
            fetch_far(ahead[r] + now->runs[r].count * read, now->runs[r].count * MIN(entry - read, read));
        }
        float scales[3][RUN];
        for (i64 i = 0; i < state->key_parts; i++)
            load_token_scales(state->keys[i].part, now, t->keys.kv_head, state->keys[i].gain_after, scales[i]);
        load_token_scales(state->values.part, now, t->keys.kv_head, state->values.gain_before, scales[2]);
        for (i64 first = 0, count; first < t->count; first += count)
            attend_stretch(a, t, state, first, count = queries_at_once(t->count - first), now, ahead, scales);
        Stretch *done = now;
        now = next, next = done;
    }
}

void attend_few_quantized(const Attention *a, Task *t, float *partials, float *work) {
    const QuantizedCache *cache = &a->cache;
    const i64 key_size = a->query.shape[2], value_size = a->values.shape[3], head = t->keys.kv_head;
    float *queries = work;
    State s = {.values = operand_of(&cache->values, queries), .out = queries + t->count * key_size};
    s.partials = partials;
    if (cache->is_latent) s.keys[s.key_parts++] = s.values, queries += t->count * value_size;
    if (cache->keys.data.data) s.keys[s.key_parts++] = operand_of(&cache->keys, queries);
    for (i64 q = 0; q < t->count; q++) {
        float *row = t->queries + q * query_floats(a);
        *partial_at(a, partials, q) = (Partial){-1e30f, 0};
        for (i64 i = 0; i < s.key_parts; i++) s.offsets[q] += load_query(&s.keys[i], head, q, row + i * value_size);
    }
    memset(s.out, 0, t->count * value_size * sizeof(float));
    attend_stretches(a, t, &s);
    const Tensor *zero_point = &cache->values.zero_point;
    for (i64 q = 0; q < t->count; q++) {
        Partial *partial = partial_at(a, partials, q);
        float *row = partial->out;
        from_lane_order(s.values.dtype, row, s.out + q * value_size, value_size);
        for (i64 d = 0; d < value_size; d += LANES) {
            VEC(row + d) *= s.values.gain_after;
            if (zero_point->data) VEC(row + d) -= VEC(at(zero_point, head, d, 0)) * partial->total;
        }
        scale_channels(&cache->values, head, 1, row);
    }
}
