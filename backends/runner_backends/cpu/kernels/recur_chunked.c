/* The recurrence in chunks of PANEL tokens, for prefill. A token reads the state from before its chunk, and what the
   chunk's earlier tokens wrote. Those are matrix products, and so is the state's update at the chunk's end.

   The decay between two tokens is a running product of factors that are at most 1. Nothing is divided by a decay, so a
   strong one cannot overflow. The state is kept transposed, in panels of PANEL values. */
#include "recurrence.h"

/* What a chunk's tokens see of each other. In a `Columns`, lane j belongs to token j. */
typedef struct {
    Columns query_scores[PANEL], key_scores[PANEL]; /* token i's query or key, times key j as decayed by then */
    float from_start[PANEL], to_end[PANEL];         /* the decay up to each token, and after it */
    Columns *keys;                                  /* [key size]: the keys, transposed */
    float *whole;                                   /* [key size]: the decay over the whole chunk */
} Links;

INLINE ivec tokens_in(int half) { return LANE_NUMBERS + half * LANES; }

static void transpose_keys(const Recurrence *a, const Chunk *chunk, Columns *keys) {
    if (chunk->count < PANEL) memset(keys, 0, a->key.shape[2] * sizeof(Columns));
    for (i64 j = 0; j < chunk->count; j++)
        for (i64 c = 0; c < a->key.shape[2]; c++) ((float *)keys[c])[j] = chunk->keys[j * chunk->key_stride + c];
}

/* With one decay for a head, the scores are plain products that the heads share, times each head's own decay. */
static void link_by_head(const Recurrence *a, const Chunk *chunk, const Links *plain, Links *links) {
    Columns faded = {0};
    float whole = 1;
    for (int32_t i = 0; i < chunk->count; i++) {
        links->from_start[i] = whole *= chunk->decay[i];
        for (int h = 0; h < 2; h++) {
            faded[h] = choose(tokens_in(h) == i, splat(1), faded[h] * chunk->decay[i]);
            links->query_scores[i][h] = plain->query_scores[i][h] * faded[h];
            if (is_delta_rule(a)) links->key_scores[i][h] = plain->key_scores[i][h] * faded[h];
        }
    }
    memcpy(links->to_end, faded, sizeof faded);
    for (i64 c = 0; c < chunk->key_stride; c += LANES) VEC(links->whole + c) = splat(whole);
}

/* Decays half of the transposed keys by token i, and scores them. Four sums of each kind hide the latency. */
INLINE void fade_and_score(const Chunk *chunk, Links *links, int32_t i, int half) {
    const i64 size = chunk->key_stride;
    const float *key = chunk->keys + i * size, *query = chunk->queries + i * size, *decays = chunk->decays + i * size;
    const ivec earlier = tokens_in(half) < i;
    Columns *keys = links->keys;
    vec by_query[4] = {0}, by_key[4] = {0};
    for (i64 c = 0; c < size; c += 4) {
        UNROLL for (int r = 0; r < 4; r++) {
            const vec old = keys[c + r][half], faded = choose(earlier, old * decays[c + r], old);
            keys[c + r][half] = faded, by_query[r] += faded * query[c + r], by_key[r] += faded * key[c + r];
        }
    }
    const vec scores = (by_query[0] + by_query[1]) + (by_query[2] + by_query[3]);
    links->query_scores[i][half] = choose(tokens_in(half) <= i, scores, splat(0));
    links->key_scores[i][half] = (by_key[0] + by_key[1]) + (by_key[2] + by_key[3]);
}

/* With a decay in each channel, it goes into the operands: the transposed keys are decayed to the chunk's end, and the
   chunk's own keys and queries from its start. */
static void link_by_channel(Chunk *chunk, Links *links) {
    const i64 size = chunk->key_stride;
    for (i64 c = 0; c < size; c += LANES) VEC(links->whole + c) = splat(1);
    for (int32_t i = 0; i < chunk->count; i++) {
        fade_and_score(chunk, links, i, 0);
        if (i >= LANES) fade_and_score(chunk, links, i, 1);
        else links->query_scores[i][1] = splat(0);
        for (i64 c = 0; c < size; c += LANES) {
            const vec whole = VEC(links->whole + c) *= VEC(chunk->decays + i * size + c);
            VEC(chunk->keys + i * size + c) *= whole, VEC(chunk->queries + i * size + c) *= whole;
        }
        links->from_start[i] = links->to_end[i] = 1;
    }
}

/* What each token writes. In the delta rule that depends on the earlier tokens' writes: a triangular system. */
static void find_writes(const Recurrence *a, const Chunk *chunk, const Links *links, i64 column, const Columns *state,
                        Columns *writes) {
    if (is_delta_rule(a))
        times_panel(FLOAT32, chunk->keys, chunk->key_stride, 1, chunk->count, state, a->key.shape[2], writes);
    for (i64 i = 0; i < chunk->count; i++) {
        const float *value = chunk->values + i * chunk->value_stride + column;
        vec low = VEC(value), high = VEC(value + LANES);
        if (is_delta_rule(a)) {
            const float *scores = (const float *)links->key_scores[i];
            low -= links->from_start[i] * writes[i][0], high -= links->from_start[i] * writes[i][1];
            for (i64 j = 0; j < i; j++) low -= scores[j] * writes[j][0], high -= scores[j] * writes[j][1];
        }
        writes[i][0] = low * chunk->strength[i], writes[i][1] = high * chunk->strength[i];
    }
}

/* Takes the PANEL values from `column` on through a chunk. `update` is scratch. */
static void scan_panel(const Recurrence *a, const Chunk *chunk, const Links *links, i64 column, Columns *state,
                       Columns *update) {
    const i64 count = chunk->count, size = a->key.shape[2];
    Columns writes[PANEL] __attribute__((aligned(64))), before[PANEL], inside[PANEL];
    find_writes(a, chunk, links, column, state, writes);
    times_panel(FLOAT32, chunk->queries, chunk->key_stride, 1, count, state, size, before);
    times_panel(FLOAT32, (const float *)links->query_scores, PANEL, 1, count, writes, count, inside);
    for (i64 i = 0; i < count; i++) {
        float *result = chunk->results + i * chunk->value_stride + column;
        for (int h = 0; h < 2; h++) {
            VEC(result + h * LANES) = links->from_start[i] * before[i][h] + inside[i][h];
            writes[i][h] *= links->to_end[i];
        }
    }
    times_panel(FLOAT32, (const float *)links->keys, PANEL, 1, size, writes, count, update);
    for (i64 c = 0; c < size; c++)
        for (int h = 0; h < 2; h++) state[c][h] = state[c][h] * links->whole[c] + update[c][h];
}

/* Copies a head's state between a block and its transposed panels. `row` is scratch. */
INLINE void move_state(const int stores, const Recurrence *a, char *block, i64 head, Columns *state, float *row) {
    const i64 size = a->states.shape[3];
    for (i64 v = 0; v < a->states.shape[2]; v++) {
        float *lane = (float *)(state + v / PANEL * size) + v % PANEL;
        if (stores) {
            for (i64 c = 0; c < size; c++) row[c] = lane[c * PANEL];
            narrow(state_row(a, block, head, v), row, a->states.dtype, size);
        } else {
            widen(row, state_row(a, block, head, v), a->states.dtype, size);
            for (i64 c = 0; c < size; c++) lane[c * PANEL] = row[c];
        }
    }
}

/* Ends the chunk at its first token with a target, and returns that block. Returns null if it has none. */
static char *cut_chunk(const Recurrence *a, const Scan *scan, Chunk *chunk) {
    char *target = NULL;
    for (chunk->count = 0; !target && chunk->count < MIN(PANEL, scan->end - chunk->first); chunk->count++)
        target = named_block(&a->states, &a->slots.targets, chunk->first + chunk->count);
    return target;
}

void scan_chunked(const Recurrence *a, const Scan *scan) {
    const i64 size = a->key.shape[2], stride = round_up(size, LANES), panels = ceil_div(a->value.shape[2], PANEL);
    const i64 state_rows = scan->heads * panels * size;
    Chunk chunk;
    Links plain __attribute__((aligned(64))), links __attribute__((aligned(64)));
    Columns *states = (Columns *)make_chunk(a, &chunk, (state_rows + 2 * stride) * PANEL + stride);
    links.keys = states + state_rows;
    Columns *update = links.keys + stride;
    links.whole = (float *)(update + stride);
    memset(states, 0, (state_rows + 2 * stride) * sizeof(Columns));
    char *source = named_block(&a->states, &a->slots.sources, scan->request);
    for (i64 h = 0; source && h < scan->heads; h++)
        move_state(0, a, source, scan->head + h, states + h * panels * size, (float *)update);

    for (chunk.first = scan->first; chunk.first < scan->end; chunk.first += chunk.count) {
        char *target = cut_chunk(a, scan, &chunk);
        load_keys(a, &chunk, scan->key_head);
        transpose_keys(a, &chunk, links.keys);
        if (!decays_by_channel(a)) {
            times_panel(FLOAT32, chunk.queries, stride, 1, chunk.count, links.keys, size, plain.query_scores);
            if (is_delta_rule(a))
                times_panel(FLOAT32, chunk.keys, stride, 1, chunk.count, links.keys, size, plain.key_scores);
        }
        for (i64 h = 0; h < scan->heads; h++) {
            Columns *state = states + h * panels * size;
            load_head(a, &chunk, scan->head + h);
            if (decays_by_channel(a)) link_by_channel(&chunk, &links); /* such a scan has only one head */
            else link_by_head(a, &chunk, &plain, &links);
            for (i64 p = 0; p < panels; p++) scan_panel(a, &chunk, &links, p * PANEL, state + p * size, update);
            store_results(a, &chunk, scan->head + h);
            if (target) move_state(1, a, target, scan->head + h, state, (float *)update);
        }
    }
}
