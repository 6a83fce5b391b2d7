/* Where a recurrent layer's kernel finds each request's tokens and states. */
#pragma once
#include "tensor.h"

/* As runner_strategies.StateSlots. */
typedef struct {
    Tensor query_starts, sources, targets;
} Slots;

INLINE i64 requests_of(const Slots *slots) { return slots->sources.shape[0]; }

INLINE i64 first_token(const Slots *slots, i64 request) {
    return within(integer(&slots->query_starts, request, 0), slots->targets.shape[0] + 1);
}

/* Returns the address of the block that `blocks[index]` names, or null for -1. */
INLINE char *named_block(const Tensor *states, const Tensor *blocks, i64 index) {
    const i64 block = integer(blocks, index, 0);
    return block < 0 ? NULL : at(states, within(block, states->shape[0]), 0, 0);
}

/* Gives the padding tokens zeros. `out` is contiguous. */
INLINE void clear_padding(const Tensor *out, const Slots *slots) {
    const i64 first = first_token(slots, requests_of(slots));
    memset(at(out, first, 0, 0), 0, (out->shape[0] - first) * out->stride[0] * out->item);
}
