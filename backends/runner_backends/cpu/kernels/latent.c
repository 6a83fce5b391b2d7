/* Kernels for MLA's prolog and for the indexer of sparse attention.
 * LatentProlog and runner_strategies/portable/indexer.py define what these compute. */
#include "cache.h"
#include "ranking.h"
#include "rows.h"
#include "tile.h"

typedef struct {
    Tensor query_out, cache, query, latent, gain;
    double eps;
    Tensor positions, table;
    i64 interleaved;
    Tensor slots; /* without them, `cache` has one slot for each token */
    Tensor bias;
    i64 centred;
} FinishProlog;

/* Applies rope to the queries. Normalises the latent, applies rope to the key, and writes both to the cache. */
KERNEL(finish_prolog, FinishProlog) {
    const i64 rope = a->table.shape[1], rank = a->gain.shape[0], dtype = a->latent.dtype;
    float *angles = scratch(2 * round_up(rank + rope, LANES)), *row = angles + round_up(rope, LANES);
    EACH_ROW(token, a->latent.shape[0]) {
        load_angles(angles, &a->table, integer(&a->positions, token, 0));
        for (i64 head = 0; head < a->query.shape[1]; head++) {
            widen(row, at(&a->query, token, head, 0), dtype, rope);
            rotate_row(row, angles, rope, a->interleaved);
            narrow(at(&a->query_out, token, head, 0), row, dtype, rope);
        }
        const i64 slot = a->slots.data ? integer(&a->slots, token, 0) : token;
        if (slot < 0) continue;
        char *entry = in_slot(&a->cache, slot, 0);
        widen(row, at(&a->latent, token, 0, 0), dtype, rank);
        normalize_row(row, rank, &a->gain, a->eps, a->centred);
        for (i64 i = 0; a->bias.data && i < rank; i++) row[i] += real(&a->bias, i, 0);
        narrow(entry, row, dtype, rank);
        widen(row, at(&a->latent, token, rank, 0), dtype, rope);
        rotate_row(row, angles, rope, a->interleaved);
        narrow(entry + rank * a->cache.item, row, dtype, rope);
    }
}

enum { INDEX_CHUNK = 48, TASKS_PER_THREAD = 4 };

typedef struct {
    Tensor out, scores, query, weights, keys, table, query_starts, kv_lens, visible_lens;
    Tensor scratch; /* scores of one round of tokens: [tokens, keys], padded to whole vectors */
} Select;

/* Returns how many keys a token sees, and finds its `sequence` by binary search. */
static i64 visible_keys(const Select *a, i64 token, i64 *sequence) {
    i64 low = 0, high = a->kv_lens.shape[0];
    if (token >= integer(&a->query_starts, high, 0)) return 0;
    while (high - low > 1) *(integer(&a->query_starts, (low + high) / 2, 0) <= token ? &low : &high) = (low + high) / 2;
    *sequence = low;
    if (a->visible_lens.data) return MIN(integer(&a->visible_lens, token, 0), integer(&a->kv_lens, low, 0));
    return integer(&a->kv_lens, low, 0) - (integer(&a->query_starts, low + 1, 0) - token - 1);
}

/* Scores keys `start` to `end` for one token: the weighted sum over heads of relu(query . key). */
static void score_keys(const Select *a, const QuantizedCache *quantized, i64 token, i64 sequence, i64 start, i64 end,
                       float *scores) {
    const i64 heads = a->query.shape[1], size = a->query.shape[2];
    const i64 lanes = round_up(heads, PANEL), stride = round_up(size, LANES);
    float *queries = scratch(lanes * (size + 1) + INDEX_CHUNK * stride + LANES), *gains = queries + lanes * size;
    float *keys = gains + lanes;
    memset(queries, 0, lanes * (size + 1) * sizeof(float));
    widen(gains, at(&a->weights, token, 0, 0), a->weights.dtype, heads);
    for (i64 head = 0; head < heads; head++) {
        widen(keys, at(&a->query, token, head, 0), a->query.dtype, size);
        for (i64 d = 0; d < size; d++) queries[(head - head % PANEL) * size + d * PANEL + head % PANEL] = keys[d];
    }
    for (; start < end; start += INDEX_CHUNK) {
        const i64 count = MIN(INDEX_CHUNK, end - start);
        vec totals[INDEX_CHUNK] = {{0}};
        Columns products[INDEX_CHUNK];
        for (i64 i = 0; i < count; i++) {
            const i64 later = MIN(start + i + INDEX_CHUNK, end - 1);
            if (quantized) {
                fetch_entry(quantized, place_of(&a->keys, &a->table, sequence, later), 0);
                decode_key(quantized, place_of(&a->keys, &a->table, sequence, start + i), 0, keys + i * stride);
            } else {
                fetch(cached(&a->keys, &a->table, sequence, 0, later), size * a->keys.item);
                widen(keys + i * stride, cached(&a->keys, &a->table, sequence, 0, start + i), a->keys.dtype, size);
            }
        }
        for (i64 head = 0; head < heads; head += PANEL) {
            times_panel(FLOAT32, keys, stride, 1, count, queries + head * size, size, products);
            for (i64 i = 0; i < count; i++)
                for (int h = 0; h < 2; h++) totals[i] += vmax(products[i][h], splat(0)) * VEC(gains + head + h * LANES);
        }
        for (i64 i = 0; i < count; i++) scores[start + i] = sum_lanes(totals[i]);
    }
}

/* Writes the `count` best positions in ascending order, padded with -1. The earlier position wins a tie. */
static void keep_best(int32_t *out, i64 count, float *scores, i64 visible) {
    i64 kept = 0;
    if (visible <= count) {
        for (; kept < visible; kept++) out[kept] = kept;
    } else {
        for (i64 i = visible; i % LANES; i++) scores[i] = -INFINITY;
        const float min_kept = threshold(scores, NULL, visible, count);
        i64 ties = count;
        for (i64 i = 0; i < visible; i++) ties -= scores[i] > min_kept;
        for (i64 i = 0; i < visible && kept < count; i++)
            if (scores[i] > min_kept || (scores[i] == min_kept && ties-- > 0)) out[kept++] = i;
    }
    while (kept < count) out[kept++] = -1;
}

static void select_all(const Select *a, const QuantizedCache *quantized, Member *me) {
    const i64 tokens = a->out.shape[0], count = a->out.shape[1], round = a->scratch.shape[0];
    /* With few tokens, split each one's keys into several tasks so that all threads have work. */
    const i64 shares = ceil_div(TASKS_PER_THREAD * me->size, MAX(MIN(tokens, round), 1));
    for (i64 first = 0, sequence = 0; first < tokens; first += round) {
        const i64 members = MIN(round, tokens - first);
        EACH_TASK(task, members * shares) {
            const i64 member = task / shares, share = task % shares;
            const i64 visible = visible_keys(a, first + member, &sequence);
            if (visible > (a->scores.data ? 0 : count))
                score_keys(a, quantized, first + member, sequence, visible * share / shares,
                           visible * (share + 1) / shares, (float *)at(&a->scratch, member, 0, 0));
        }
        EACH_TASK(member, members) {
            const i64 token = first + member;
            int32_t *best = (int32_t *)at(&a->out, token, 0, 0);
            float *scores = (float *)at(&a->scratch, member, 0, 0);
            keep_best(best, count, scores, visible_keys(a, token, &sequence));
            for (i64 i = 0; a->scores.data && i < count; i++)
                *(float *)at(&a->scores, token, i, 0) = best[i] < 0 ? -INFINITY : scores[best[i]];
        }
    }
}

KERNEL(select_tokens, Select) { select_all(a, NULL, me); }

typedef struct {
    Select select;
    QuantizedCache cache;
} QuantizedSelect;

KERNEL(select_quantized, QuantizedSelect) { select_all(&a->select, &a->cache, me); }
