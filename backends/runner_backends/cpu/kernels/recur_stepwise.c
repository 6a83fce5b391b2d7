/* The recurrence one token after another, for decoding and verifying. A state's rows do not depend on each other. So a
   band of LANES rows takes all of a chunk's tokens while it is in the L1 cache, and memory is read only once. */
#include "recurrence.h"

enum { ROWS_AT_ONCE = 4, MOST_TOKENS = 2 };

/* Rounds to a value that a state of that type holds exactly. For speed, bfloat16's ties go away from zero. */
INLINE vec rounded_to(const i64 dtype, vec x) {
    if (dtype == BFLOAT16) return (vec)(((uvec)x + 0x8000) & 0xffff0000);
    return dtype == FLOAT16 ? from_float16(to_float16(x)) : x;
}

/* Returns what each row of the decayed band recalls for token i's key. */
INLINE vec recalled(const int by_channel, const Chunk *chunk, i64 i, const float *band) {
    const i64 size = chunk->key_stride;
    const float *key = chunk->keys + i * size, *decays = chunk->decays + i * size;
    const vec head_decay = splat(chunk->decay[i]);
    vec sums[LANES];
    for (i64 first = 0; first < LANES; first += ROWS_AT_ONCE) {
        vec sum[ROWS_AT_ONCE] = {0};
        for (i64 c = 0; c < size; c += LANES) {
            const vec decayed = VEC(key + c) * (by_channel ? VEC(decays + c) : head_decay);
            UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sum[r] += VEC(band + (first + r) * size + c) * decayed;
        }
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sums[first + r] = sum[r];
    }
    return sum_each(sums);
}

/* Advances a band by `tokens` tokens from i on, from `from` into `to`, which may be the same. Both have rows of
   `key_stride`. The state is rounded to `kept_as` after each token. A single token also prefetches a band at `ahead`,
   whose numbers have `ahead_item` bytes. The delta rule takes one token at a time, as each first reads the state. */
INLINE void step_band(const int is_delta, const int by_channel, const int tokens, const i64 kept_as, const Chunk *chunk,
                      i64 i, i64 row, const float *from, float *to, const char *ahead, i64 ahead_item) {
    const i64 size = chunk->key_stride, step = chunk->value_stride, place = i * step + row;
    const float *key = chunk->keys + i * size, *query = chunk->queries + i * size, *decays = chunk->decays + i * size;
    const int rows = ROWS_AT_ONCE / (LANES == 16 ? 1 : tokens); /* 16 registers hold no more */
    vec sums[MOST_TOKENS][LANES], head_decay[MOST_TOKENS];
    float written[MOST_TOKENS][LANES];
    UNROLL for (int t = 0; t < tokens; t++) {
        vec value = VEC(chunk->values + place + t * step);
        if (is_delta) value -= recalled(by_channel, chunk, i, from);
        VEC(written[t]) = value * chunk->strength[i + t], head_decay[t] = splat(chunk->decay[i + t]);
    }
    for (i64 first = 0; first < LANES; first += rows) {
        vec sum[MOST_TOKENS][ROWS_AT_ONCE] = {0};
        for (i64 c = 0; c < size; c += LANES) {
            vec state[ROWS_AT_ONCE];
            UNROLL for (int r = 0; r < rows; r++) state[r] = VEC(from + (first + r) * size + c);
            UNROLL for (int t = 0; t < tokens; t++) {
                const vec k = VEC(key + t * size + c), q = VEC(query + t * size + c);
                const vec decay = by_channel ? VEC(decays + c) : head_decay[t];
                UNROLL for (int r = 0; r < rows; r++) {
                    vec next = splat(written[t][first + r]) * k;
                    ADD_PRODUCT(next, state[r], decay);
                    ADD_PRODUCT(sum[t][r], next, q);
                    state[r] = rounded_to(kept_as, next);
                }
            }
            UNROLL for (int r = 0; r < rows; r++) {
                VEC(to + (first + r) * size + c) = state[r];
                if (tokens == 1) __builtin_prefetch(ahead), ahead += LANES * ahead_item;
            }
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int r = 0; r < rows; r++) sums[t][first + r] = sum[t][r];
    }
    UNROLL for (int t = 0; t < tokens; t++) VEC(chunk->results + place + t * step) = sum_each(sums[t]);
}

INLINE void step_any(const Recurrence *a, i64 tokens, const i64 kept_as, const Chunk *chunk, i64 i, i64 row,
                     const float *from, float *to, const char *ahead) {
    if (tokens > 1) step_band(0, 0, MOST_TOKENS, kept_as, chunk, i, row, from, to, ahead, a->states.item);
    else if (!is_delta_rule(a)) step_band(0, 0, 1, kept_as, chunk, i, row, from, to, ahead, a->states.item);
    else if (decays_by_channel(a)) step_band(1, 1, 1, kept_as, chunk, i, row, from, to, ahead, a->states.item);
    else step_band(1, 0, 1, kept_as, chunk, i, row, from, to, ahead, a->states.item);
}

/* Mamba2 takes token i together with the next, if the state between them is not stored. That halves the loads and
   stores of the state, and changes no bit. */
INLINE i64 tokens_at_once(const Recurrence *a, const Chunk *chunk, i64 i) {
    const int is_stored = integer(&a->slots.targets, chunk->first + i, 0) >= 0;
    return is_delta_rule(a) || is_stored || i + 1 == chunk->count ? 1 : MOST_TOKENS;
}

/* Takes the band at `row` through a chunk. `band` is its float32 copy, which carries it from one chunk to the next. */
static void scan_band(const Recurrence *a, const Scan *scan, const Chunk *chunk, i64 head, i64 row, float *band) {
    const Tensor *states = &a->states;
    const i64 size = states->shape[3], stride = chunk->key_stride, rows = MIN(LANES, states->shape[2] - row);
    const int needs_no_copy = states->dtype == FLOAT32 && rows == LANES && size == stride && states->stride[2] == size;
    const float *from = band;
    const char *ahead = (const char *)band;
    if (chunk->first == scan->first) {
        char *source = named_block(states, &a->slots.sources, scan->request);
        if (!source || rows < LANES) memset(band, 0, LANES * stride * sizeof(float));
        if (source) ahead = state_row(a, source, head, row + LANES);
        if (source && needs_no_copy) from = (const float *)state_row(a, source, head, row);
        else if (source)
            for (i64 r = 0; r < rows; r++)
                widen(band + r * stride, state_row(a, source, head, row + r), states->dtype, size);
    }
    const i64 kept_as = a->batch_invariant ? states->dtype : FLOAT32;
    for (i64 i = 0, tokens; i < chunk->count; i += tokens) {
        tokens = tokens_at_once(a, chunk, i);
        char *target = named_block(states, &a->slots.targets, chunk->first + i + tokens - 1);
        float *to = target && needs_no_copy ? (float *)state_row(a, target, head, row) : band;
        if (kept_as == FLOAT32) step_any(a, tokens, FLOAT32, chunk, i, row, from, to, ahead);
        else if (kept_as == BFLOAT16) step_any(a, tokens, BFLOAT16, chunk, i, row, from, to, ahead);
        else step_any(a, tokens, FLOAT16, chunk, i, row, from, to, ahead);
        if (target && !needs_no_copy)
            for (i64 r = 0; r < rows; r++)
                narrow(state_row(a, target, head, row + r), band + r * stride, states->dtype, size);
        from = to;
    }
    if (from != band && chunk->first + chunk->count < scan->end) memcpy(band, from, LANES * stride * sizeof(float));
}

void scan_stepwise(const Recurrence *a, const Scan *scan) {
    const i64 rows = round_up(a->value.shape[2], LANES), stride = round_up(a->key.shape[2], LANES);
    const int is_carried = scan->end - scan->first > PANEL; /* otherwise all bands can use one copy */
    Chunk chunk;
    float *copies = make_chunk(a, &chunk, (is_carried ? scan->heads * rows : LANES) * stride);
    for (chunk.first = scan->first; chunk.first < scan->end; chunk.first += PANEL) {
        chunk.count = MIN(PANEL, scan->end - chunk.first);
        load_keys(a, &chunk, scan->key_head);
        for (i64 h = 0; h < scan->heads; h++) {
            load_head(a, &chunk, scan->head + h);
            for (i64 row = 0; row < rows; row += LANES)
                scan_band(a, scan, &chunk, scan->head + h, row, copies + (is_carried ? h * rows + row : 0) * stride);
            store_results(a, &chunk, scan->head + h);
        }
    }
}
