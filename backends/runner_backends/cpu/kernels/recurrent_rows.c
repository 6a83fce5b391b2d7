/* The per-token kernels of recurrent layers: the gated norm, and the sorting of a projection's columns. */
#include "rows.h"

typedef struct {
    Tensor out, x, gate, gain;
    double eps;
    i64 sigmoid, gate_first;
} GatedNormalize;

KERNEL(gated_normalize, GatedNormalize) {
    const i64 groups = a->x.shape[1], size = a->x.shape[2], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *gate = row + padded;
    EACH_ROW(task, a->x.shape[0] * groups) {
        const i64 token = task / groups, group = task % groups;
        const Tensor gain = {.data = at(&a->gain, within(group, a->gain.shape[0]), 0, 0)};
        widen(row, at(&a->x, token, group, 0), a->x.dtype, size);
        widen(gate, at(&a->gate, token, group, 0), a->gate.dtype, size);
        if (!a->gate_first) normalize_row(row, size, &gain, a->eps, 0);
        for (i64 i = 0; i < size; i += LANES)
            VEC(row + i) *= a->sigmoid ? vsigmoid(VEC(gate + i)) : activated(SILU, VEC(gate + i));
        if (a->gate_first) normalize_row(row, size, &gain, a->eps, 0);
        narrow(at(&a->out, token, group, 0), row, a->out.dtype, size);
    }
}

typedef struct {
    Tensor out, x, columns;
} TakeColumns;

/* A projection's parts are runs of neighbouring columns. So each run is found once, and copied for many tokens. */
KERNEL(take_columns, TakeColumns) {
    enum { TOKENS_AT_ONCE = 16 };
    const i64 tokens = a->x.shape[0], width = a->x.shape[1], count = a->columns.shape[0];
    const int32_t *columns = (const int32_t *)a->columns.data;
    EACH_ROW(task, ceil_div(tokens, TOKENS_AT_ONCE)) {
        for (i64 i = 0, run; i < count; i += run) {
            const i64 first = within(columns[i], width), longest = MIN(count - i, width - first);
            for (run = 1; run + LANES <= longest; run += LANES)
                if (any(*(const ivec *)(columns + i + run) != LANE_NUMBERS + (int32_t)(first + run))) break;
            while (run < longest && columns[i + run] == first + run) run++;
            for (i64 token = task * TOKENS_AT_ONCE; token < MIN((task + 1) * TOKENS_AT_ONCE, tokens); token++)
                memcpy(at(&a->out, token, i, 0), at(&a->x, token, first, 0), run * a->x.item);
        }
    }
}
