/* LoRA: each token gets the term of its own adapter. runner_strategies/adapters.py defines what it computes. */
#include "tensor.h"

enum { ROWS_AT_ONCE = 4, STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    Tensor out, reduced, x, down, up, ranks, starts, slots; /* `reduced` is scratch: float32 [T, heads, P * R] */
} LowRank;

/* Returns the rank of the token's adapter in this layer, which is 0 if it has none. */
INLINE i64 rank_of(const LowRank *a, i64 token, i64 *slot) {
    *slot = integer(&a->slots, token, 0);
    return *slot < 0 || *slot >= a->ranks.shape[0] ? 0 : MIN(integer(&a->ranks, *slot, 0), a->up.shape[2]);
}

/* Loads a vector of which only `count` values may exist. The others are zero. */
INLINE vec load_part(const i64 dtype, const char *source, i64 count) {
    if (count >= LANES) return load_as(dtype, source);
    char tail[sizeof(vec)] = {0};
    memcpy(tail, source, count * (dtype == FLOAT32 ? 4 : 2));
    return load_as(dtype, tail);
}

/* The products of `x` with `rows` consecutive rows of A. */
INLINE void reduce(const i64 dtype, float *out, const float *x, const Tensor *down, const char *first, i64 rows) {
    const i64 size = down->shape[3], item = dtype == FLOAT32 ? 4 : 2;
    const char *row[ROWS_AT_ONCE];
    vec sums[ROWS_AT_ONCE] = {0};
    UNROLL for (i64 r = 0; r < ROWS_AT_ONCE; r++) row[r] = first + MIN(r, rows - 1) * down->stride[2] * item;
    i64 i = 0;
    for (; i + LANES <= size; i += LANES)
        UNROLL for (i64 r = 0; r < ROWS_AT_ONCE; r++) sums[r] += VEC(x + i) * load_as(dtype, row[r] + i * item);
    for (i64 r = 0; r < rows; r++) {
        if (i < size) sums[r] += VEC(x + i) * load_part(dtype, row[r] + i * item, size - i);
        out[r] = sum_lanes(sums[r]);
    }
}

/* Adds a weighted sum of B's rows to a strip of `count` outputs. */
INLINE void expand(const i64 dtype, float *out, const float *reduced, const Tensor *up, const char *first, i64 rank,
                   i64 count) {
    const i64 item = dtype == FLOAT32 ? 4 : 2, step = up->stride[2] * item;
    if (count < STRIP) {
        for (i64 r = 0; r < rank; r++)
            for (i64 i = 0; i < count; i += LANES)
                VEC(out + i) += reduced[r] * load_part(dtype, first + r * step + i * item, count - i);
        return;
    }
    vec sums[STRIP_VECTORS] = {0};
    for (i64 r = 0; r < rank; r++)
        UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++)
            sums[v] += reduced[r] * load_as(dtype, first + r * step + v * LANES * item);
    UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) VEC(out + v * LANES) += sums[v];
}

/* With few tokens, threads divide the rows of A and then the outputs. With many, each gets whole tokens. */
INLINE void add_as(const i64 dtype, const LowRank *a, Member *me) {
    const i64 heads = a->x.shape[1], inputs = a->x.shape[2], outputs = a->out.shape[2], parts = a->starts.shape[0];
    const i64 most = a->up.shape[2], groups = ceil_div(most, ROWS_AT_ONCE), vectors = a->x.shape[0] * heads;
    float *row = scratch(MAX(round_up(inputs, LANES), STRIP));
    i64 widened = -1, slot;
    EACH_ROW(task, vectors * groups * parts) {
        const i64 vector = task / (groups * parts), token = vector / heads, head = vector % heads;
        const i64 first = task % groups * ROWS_AT_ONCE, index = task / groups % parts * most + first;
        const i64 rows = MIN(rank_of(a, token, &slot) - first, ROWS_AT_ONCE);
        if (rows <= 0) continue;
        if (widened != vector) widen(row, at(&a->x, token, head, 0), a->x.dtype, inputs), widened = vector;
        reduce(dtype, (float *)at(&a->reduced, token, head, index), row, &a->down, at(&a->down, slot, head, index), rows);
    }
    const i64 strips = ceil_div(outputs, STRIP);
    EACH_ROW(task, vectors * strips) {
        const i64 token = task / strips / heads, head = task / strips % heads, rank = rank_of(a, token, &slot);
        const i64 strip = task % strips * STRIP;
        for (i64 part = 0; rank && part < parts; part++) {
            const i64 begin = MAX(strip, integer(&a->starts, part, 0));
            const i64 count = MIN(strip + STRIP, part + 1 < parts ? integer(&a->starts, part + 1, 0) : outputs) - begin;
            if (count <= 0) continue;
            char *out = at(&a->out, token, head, begin);
            const float *reduced = (const float *)at(&a->reduced, token, head, part * most);
            widen(row, out, a->out.dtype, count);
            expand(dtype, row, reduced, &a->up, at(&a->up, slot, head, 0) + begin * a->up.item, rank, count);
            narrow(out, row, a->out.dtype, count);
        }
    }
}

KERNEL(add_low_rank, LowRank) {
    if (a->down.dtype == FLOAT32) add_as(FLOAT32, a, me);
    else if (a->down.dtype == BFLOAT16) add_as(BFLOAT16, a, me);
    else add_as(FLOAT16, a, me);
}
