/* The recurrence one token after another, for decoding and verifying. A state's rows do not depend on each other. So a
   band of LANES rows takes all of a chunk's tokens while it is in the L1 cache, and memory is read only once. */
#include "recurrence.h"

enum { ROWS_AT_ONCE = 4 };

/* Rounds to a value that a state of that type holds exactly. For speed, bfloat16's ties go away from zero. */
INLINE vec rounded_to(const i64 dtype, vec x) {
    if (dtype == BFLOAT16) return (vec)(((uvec)x + 0x8000) & 0xffff0000);
    return dtype == FLOAT16 ? from_float16(to_float16(x)) : x;
}

/* Advances a band by token i, from `from` into `to`, which may be the same. Both have rows of `key_stride`, and `to` is
   rounded to `kept_as`. It also prefetches a band at `ahead`, whose numbers have `ahead_item` bytes. */
INLINE void step_band(const int is_delta, const int by_channel, const i64 kept_as, const Chunk *chunk, i64 i, i64 row,
                      const float *from, float *to, const char *ahead, i64 ahead_item) {
    const i64 size = chunk->key_stride, place = i * chunk->value_stride + row;
    const float *key = chunk->keys + i * size, *query = chunk->queries + i * size, *decays = chunk->decays + i * size;
    const vec head_decay = splat(chunk->decay[i]);
    vec sums[LANES], value = VEC(chunk->values + place);
    if (is_delta) {
        for (i64 first = 0; first < LANES; first += ROWS_AT_ONCE) {
            vec sum[ROWS_AT_ONCE] = {0};
            for (i64 c = 0; c < size; c += LANES) {
                const vec decayed = VEC(key + c) * (by_channel ? VEC(decays + c) : head_decay);
                UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sum[r] += VEC(from + (first + r) * size + c) * decayed;
            }
            UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sums[first + r] = sum[r];
        }
        value -= sum_each(sums);
    }
    float written[LANES];
    VEC(written) = value * chunk->strength[i];
    for (i64 first = 0; first < LANES; first += ROWS_AT_ONCE) {
        vec sum[ROWS_AT_ONCE] = {0}, amount[ROWS_AT_ONCE];
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) amount[r] = splat(written[first + r]);
        for (i64 c = 0; c < size; c += LANES) {
            const vec k = VEC(key + c), q = VEC(query + c), decay = by_channel ? VEC(decays + c) : head_decay;
            vec state[ROWS_AT_ONCE];
            UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++)
                state[r] = VEC(from + (first + r) * size + c) * decay + amount[r] * k;
            UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
                VEC(to + (first + r) * size + c) = rounded_to(kept_as, state[r]), sum[r] += state[r] * q;
                __builtin_prefetch(ahead), ahead += LANES * ahead_item;
            }
        }
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sums[first + r] = sum[r];
    }
    VEC(chunk->results + place) = sum_each(sums);
}

INLINE void step_any(const Recurrence *a, const i64 kept_as, const Chunk *chunk, i64 i, i64 row, const float *from,
                     float *to, const char *ahead) {
    if (!is_delta_rule(a)) step_band(0, 0, kept_as, chunk, i, row, from, to, ahead, a->states.item);
    else if (decays_by_channel(a)) step_band(1, 1, kept_as, chunk, i, row, from, to, ahead, a->states.item);
    else step_band(1, 0, kept_as, chunk, i, row, from, to, ahead, a->states.item);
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
    for (i64 i = 0; i < chunk->count; i++) {
        char *target = named_block(states, &a->slots.targets, chunk->first + i);
        float *to = target && needs_no_copy ? (float *)state_row(a, target, head, row) : band;
        if (!a->batch_invariant || states->dtype == FLOAT32) step_any(a, FLOAT32, chunk, i, row, from, to, ahead);
        else if (states->dtype == BFLOAT16) step_any(a, BFLOAT16, chunk, i, row, from, to, ahead);
        else step_any(a, FLOAT16, chunk, i, row, from, to, ahead);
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
