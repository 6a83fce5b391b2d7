/* Sorts tokens for experts on other ranks. runner_strategies/portable/dispatch.py defines what these compute. */
#include "tensor.h"

INLINE i64 *ids_of(const Tensor *ids, i64 i, i64 j) { return (i64 *)at(ids, i, j, 0); }

typedef struct {
    Tensor out, ids, counts;
    i64 first;
} DropPadding;

KERNEL(drop_padding, DropPadding) {
    const i64 rows = a->ids.shape[0] / a->counts.shape[0];
    EACH_ROW(token, a->ids.shape[0]) {
        const int is_real = a->first + token % rows < integer(&a->counts, token / rows, 0);
        for (i64 i = 0; i < a->ids.shape[1]; i++) *ids_of(&a->out, token, i) = is_real ? integer(&a->ids, token, i) : -1;
    }
}

typedef struct {
    Tensor out, ids, table;
} MapExperts;

KERNEL(map_experts, MapExperts) {
    EACH_ROW(token, a->ids.shape[0]) {
        for (i64 i = 0; i < a->ids.shape[1]; i++) {
            const i64 id = integer(&a->ids, token, i), row = within(id, a->table.shape[0]);
            *ids_of(&a->out, token, i) = id < 0 ? -1 : integer(&a->table, row, token % a->table.shape[1]);
        }
    }
}

typedef struct {
    Tensor load, ids;
} CountChoices;

KERNEL(count_choices, CountChoices) {
    for (i64 token = 0; me->index == 0 && token < a->ids.shape[0]; token++)
        for (i64 i = 0; i < a->ids.shape[1]; i++) {
            const i64 id = integer(&a->ids, token, i);
            if (id >= 0) ((uint32_t *)a->load.data)[within(id, a->load.shape[0])]++;
        }
    meet(me);
}

typedef struct {
    Tensor packed_x, packed_weights, packed_ids, counts, places, x, weights, ids, destinations;
} PackTokens;

INLINE int goes_to(const PackTokens *a, i64 token, i64 choice, i64 rank) {
    const i64 id = integer(&a->ids, token, choice);
    return id >= 0 && integer(&a->destinations, within(id, a->destinations.shape[0]), 0) == rank;
}

KERNEL(pack_tokens, PackTokens) {
    const i64 ranks = a->counts.shape[0], tokens = a->x.shape[0], choices = a->ids.shape[1];
    EACH_ROW(rank, ranks) {
        i64 count = 0;
        for (i64 token = 0; token < tokens; token++) {
            int goes = 0;
            for (i64 i = 0; i < choices; i++) goes |= goes_to(a, token, i, rank);
            *ids_of(&a->places, token, rank) = goes ? count++ : -1;
        }
        *ids_of(&a->counts, rank, 0) = count;
    }
    EACH_ROW(task, tokens * ranks) {
        const i64 token = task / ranks, rank = task % ranks, row = integer(&a->places, token, rank);
        if (row < 0) continue;
        memcpy(at(&a->packed_x, rank, row, 0), at(&a->x, token, 0, 0), a->x.shape[1] * a->x.item);
        memcpy(at(&a->packed_weights, rank, row, 0), at(&a->weights, token, 0, 0), choices * a->weights.item);
        for (i64 i = 0; i < choices; i++)
            ids_of(&a->packed_ids, rank, row)[i] = goes_to(a, token, i, rank) ? integer(&a->ids, token, i) : -1;
    }
}

typedef struct {
    Tensor out, returned, places;
} SumReturned;

KERNEL(sum_returned, SumReturned) {
    const i64 size = a->out.shape[1], padded = round_up(size, LANES);
    float *total = scratch(2 * padded), *term = total + padded;
    EACH_ROW(token, a->out.shape[0]) {
        memset(total, 0, padded * sizeof(float));
        for (i64 rank = 0; rank < a->returned.shape[0]; rank++) {
            const i64 row = integer(&a->places, token, rank);
            if (row < 0) continue;
            widen(term, at(&a->returned, rank, within(row, a->returned.shape[1]), 0), a->returned.dtype, size);
            for (i64 i = 0; i < size; i += LANES) VEC(total + i) += VEC(term + i);
        }
        narrow(at(&a->out, token, 0, 0), total, a->out.dtype, size);
    }
}
