/* Routes tokens to experts, gates those with an unusual activation, and sums the experts' outputs.
 * runner_strategies/portable/experts.py defines what these compute. */
#include "rows.h"

typedef struct {
    Tensor weights, ids, logits, bias, local_ids, expert_scales;
    i64 sigmoid, groups, top_groups, renormalize;
    double scale;
} Route;

/* Returns the index of the row's largest value, and overwrites that value with NaN to mark it as taken. */
INLINE i64 take_largest(float *row, i64 size) {
    i64 best = 0;
    for (i64 i = 1; i < size; i++)
        if (row[i] > row[best] || row[best] != row[best]) best = i;
    row[best] = NAN;
    return best;
}

/* DeepSeek's grouped top-k: masks the experts outside the best groups. A group's score is that of its best expert, or
   with a bias the sum of its best two. */
static void keep_best_groups(const Route *a, float *choice, float *group_scores) {
    const i64 size = a->logits.shape[1] / a->groups;
    for (i64 group = 0; group < a->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (const float *x = choice + group * size; x < choice + (group + 1) * size; x++)
            second = fmaxf(second, fminf(first, *x)), first = fmaxf(first, *x);
        group_scores[group] = a->bias.data ? first + second : first;
    }
    for (i64 i = 0; i < a->top_groups; i++) take_largest(group_scores, a->groups);
    for (i64 expert = 0; expert < a->logits.shape[1]; expert++)
        if (!isnan(group_scores[expert / size])) choice[expert] = -INFINITY;
}

KERNEL(route, Route) {
    const i64 experts = a->logits.shape[1], count = a->ids.shape[1];
    float *scores = scratch(3 * experts), *choice = scores + experts;
    EACH_ROW(token, a->logits.shape[0]) {
        const float *logits = (const float *)at(&a->logits, token, 0, 0);
        float top = -INFINITY, total = 0, chosen = 0, *weights = (float *)at(&a->weights, token, 0, 0);
        for (i64 e = 0; e < experts; e++) top = fmaxf(top, logits[e]);
        for (i64 e = 0; e < experts; e++)
            total += scores[e] = a->sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - top);
        for (i64 e = 0; e < experts; e++) {
            if (!a->sigmoid) scores[e] /= total;
            choice[e] = scores[e] + (a->bias.data ? real(&a->bias, e, 0) : 0);
        }
        if (a->top_groups < a->groups) keep_best_groups(a, choice, choice + experts);
        for (i64 i = 0; i < count; i++) {
            const i64 expert = take_largest(choice, experts);
            *(i64 *)at(&a->ids, token, i, 0) = a->local_ids.data ? integer(&a->local_ids, expert, 0) : expert;
            chosen += weights[i] = scores[expert];
            if (a->expert_scales.data) weights[i] *= real(&a->expert_scales, expert, 0);
        }
        for (i64 i = 0; i < count; i++) weights[i] *= a->scale / (a->renormalize ? chosen + 1e-20f : 1);
    }
}

typedef struct {
    Tensor order, starts, ids;
} Sort;

/* A counting sort of the flattened `ids` by expert. An id of -1 is another rank's expert, and is left out. */
KERNEL(sort_by_expert, Sort) {
    const i64 experts = a->starts.shape[0] - 1, count = a->ids.shape[0], *ids = (const i64 *)a->ids.data;
    i64 *order = (i64 *)a->order.data, *starts = (i64 *)a->starts.data;
    if (me->index == 0) {
        memset(starts, 0, (experts + 1) * sizeof(i64));
        for (i64 i = 0; i < count; i++)
            if (ids[i] >= 0) starts[ids[i]]++;
        for (i64 expert = 1; expert <= experts; expert++) starts[expert] += starts[expert - 1];
        for (i64 i = count - 1; i >= 0; i--)
            if (ids[i] >= 0) order[--starts[ids[i]]] = i;
    }
    meet(me);
}

typedef struct {
    Tensor out, answers, weights, ids, shared;
} Combine;

KERNEL(combine_experts, Combine) {
    const i64 size = a->out.shape[1], padded = round_up(size, LANES);
    float *total = scratch(2 * padded), *row = total + padded;
    EACH_ROW(token, a->out.shape[0]) {
        if (a->shared.data) widen(total, at(&a->shared, token, 0, 0), a->shared.dtype, size);
        else memset(total, 0, padded * sizeof(float));
        for (i64 choice = 0; choice < a->weights.shape[1]; choice++) {
            if (integer(&a->ids, token, choice) < 0) continue;
            widen(row, at(&a->answers, token, choice, 0), a->answers.dtype, size);
            for (i64 i = 0; i < size; i += LANES) VEC(total + i) += VEC(row + i) * real(&a->weights, token, choice);
        }
        narrow(at(&a->out, token, 0, 0), total, a->out.dtype, size);
    }
}

typedef struct {
    Tensor out, x; /* float32: [rows, width] and [rows, 2 * width], or [rows, width] if not gated */
    Tensor ids;    /* [rows] */
    i64 activation, limits_activated;
    double alpha, limit, up_offset;
} Gate;

/* What lies between the two products of an ExpertMLP. */
KERNEL(gate_experts, Gate) {
    const i64 size = a->out.shape[1], padded = round_up(size, LANES), gated = a->x.shape[1] > size;
    const float limit = a->limit ? a->limit : INFINITY, alpha = a->alpha, up_offset = a->up_offset;
    const float before = a->limits_activated ? INFINITY : limit, after = a->limits_activated ? limit : INFINITY;
    float *row = scratch(2 * padded), *up = row + padded;
    EACH_ROW(token, a->x.shape[0]) {
        if (integer(&a->ids, token, 0) < 0) continue;
        widen(row, at(&a->x, token, 0, 0), FLOAT32, size);
        if (gated) widen(up, at(&a->x, token, size, 0), FLOAT32, size);
        for (i64 i = 0; i < size; i += LANES) {
            vec gate = clamp(VEC(row + i), -INFINITY, before);
            if (a->activation == SILU) gate *= vsigmoid(alpha * gate);
            else gate = activated(a->activation, gate);
            gate = clamp(gate, -INFINITY, after);
            if (gated) gate *= clamp(VEC(up + i), -limit, limit) + up_offset;
            VEC(row + i) = gate;
        }
        narrow(at(&a->out, token, 0, 0), row, FLOAT32, size);
    }
}
