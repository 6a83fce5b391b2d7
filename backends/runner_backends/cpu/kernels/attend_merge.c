/* Merges finished results of attention, and sinks, by their log-sum-exp. */
#include "tensor.h"

typedef struct {
    Tensor out, lse, first, first_lse, second, second_lse;
} Merge;

KERNEL(merge, Merge) {
    const i64 heads = a->out.shape[1], size = a->out.shape[2], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
    EACH_ROW(task, a->out.shape[0] * heads) {
        const i64 token = task / heads, head = task % heads;
        const float first = real(&a->first_lse, token, head), second = real(&a->second_lse, token, head);
        const float top = MAX(MAX(first, second), -1e30f), x = expf(first - top), y = expf(second - top);
        const float share = x + y ? 1 / (x + y) : 0;
        widen(row, at(&a->first, token, head, 0), a->first.dtype, size);
        widen(other, at(&a->second, token, head, 0), a->second.dtype, size);
        for (i64 i = 0; i < size; i += LANES) VEC(row + i) = VEC(row + i) * (x * share) + VEC(other + i) * (y * share);
        narrow(at(&a->out, token, head, 0), row, a->out.dtype, size);
        *(float *)at(&a->lse, token, head, 0) = top + logf(x + y);
    }
}

typedef struct {
    Tensor out, attended, lse, sinks;
} AddSinks;

/* A sink is one more score with a value of zero, so the keys keep only their share of the softmax's sum. */
KERNEL(add_sinks, AddSinks) {
    const i64 heads = a->out.shape[1], size = a->out.shape[2];
    float *row = scratch(round_up(size, LANES));
    EACH_ROW(task, a->out.shape[0] * heads) {
        const i64 token = task / heads, head = task % heads;
        const float share = 1 / (1 + expf(real(&a->sinks, head, 0) - real(&a->lse, token, head)));
        widen(row, at(&a->attended, token, head, 0), a->attended.dtype, size);
        for (i64 i = 0; i < size; i += LANES) VEC(row + i) *= share;
        narrow(at(&a->out, token, head, 0), row, a->out.dtype, size);
    }
}
