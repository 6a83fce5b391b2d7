/* The gated delta rule and Mamba2, as one recurrence. For each token and head:

       state = state * decay + outer(strength * (value - recalled), key)
       result = state @ query

   In the delta rule, `recalled` is the decayed state times the key. In Mamba2 it is zero, the strength is the step, and
   x, b and c are the value, the key and the query. */
#pragma once
#include "slots.h"
#include "tile.h"

/* `a` is [tokens, heads, 1 or key size], and `bias` has the shape of one token's. The delta rule has no `skip`, and
   Mamba2 has no `b`. */
typedef struct {
    Tensor out, query, key, value, a, b, rate, bias, skip, states;
    Slots slots;
    double beta_scale, least_step, largest_step;
    i64 longest_stepwise;
    i64 batch_invariant; /* if so, every token is computed as in decoding: stepwise, from a state in its stored type */
} Recurrence;

INLINE int is_delta_rule(const Recurrence *a) { return a->b.data != NULL; }
INLINE int decays_by_channel(const Recurrence *a) { return a->a.shape[2] > 1; }

/* One request's tokens, for some neighbouring heads that share their keys and queries. */
typedef struct {
    i64 request, first, end;
    i64 key_head, head, heads;
} Scan;

/* Up to PANEL tokens in float32. Keys, queries and `decays` have rows of `key_stride`, and values and results have rows
   of `value_stride`. The rows are padded with zeros. */
typedef struct {
    i64 first, count, key_stride, value_stride;
    float *queries, *keys, *values, *results;
    float *decays; /* only with a decay in each channel */
    float decay[PANEL], strength[PANEL];
} Chunk;

/* Lays out a chunk in the thread's scratch memory. Returns `extra` more floats, for the caller's own use. */
float *make_chunk(const Recurrence *a, Chunk *chunk, i64 extra);

/* The first fills in the keys and queries, and the second all that belongs to one head. */
void load_keys(const Recurrence *a, Chunk *chunk, i64 key_head);
void load_head(const Recurrence *a, Chunk *chunk, i64 head);

void store_results(const Recurrence *a, const Chunk *chunk, i64 head);

/* Returns the address of one row of a head's state in a block. */
INLINE char *state_row(const Recurrence *a, char *block, i64 head, i64 row) {
    return block + (head * a->states.stride[1] + row * a->states.stride[2]) * a->states.item;
}

void scan_stepwise(const Recurrence *a, const Scan *scan);
void scan_chunked(const Recurrence *a, const Scan *scan);
