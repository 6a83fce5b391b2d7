/* Routes tokens to experts, gates those with an unusual activation, and sums the experts' outputs.
 * runner_strategies/portable/experts.py defines what these compute. */
#include <float.h>

#include "rows.h"

typedef struct {
    Tensor weights, ids, logits, bias, local_ids, expert_scales;
    i64 sigmoid, groups, top_groups, renormalize;
    double scale;
} Route;

/* A choice is at least LEAST_CHOICE, even if it was NaN or is masked. Minus infinity marks one as taken. */
static const float LEAST_CHOICE = -FLT_MAX;

/* Returns the index of the row's first largest value, and marks it as taken. The row's padding must be taken. */
INLINE i64 take_largest(float *row, i64 size) {
    vec top = VEC(row);
    for (i64 i = LANES; i < size; i += LANES) top = vmax(VEC(row + i), top);
    const float largest = max_lanes(top);
    i64 i = 0;
    while (!any(VEC(row + i) == largest)) i += LANES;
    const int lane = __builtin_ctz(lanes_of(VEC(row + i) == largest));
    VEC(row + i) = choose(LANE_NUMBERS == lane, splat(-INFINITY), VEC(row + i)); /* a narrow store would stall a load */
    return i + lane;
}

INLINE void pad_as_taken(float *row, i64 size) {
    const i64 last = (size - 1) / LANES * LANES;
    VEC(row + last) = choose(LANE_NUMBERS < (int32_t)(size - last), VEC(row + last), splat(-INFINITY));
}

/* DeepSeek's grouped top-k: masks the experts outside the best groups. A group's score is that of its best expert, or
   with a bias the sum of its best two. */
static void keep_best_groups(const Route *a, float *choice, float *group_scores) {
    const i64 size = a->logits.shape[1] / a->groups;
    for (i64 group = 0; group < a->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (const float *x = choice + group * size; x < choice + (group + 1) * size; x++)
            second = MAX(second, MIN(first, *x)), first = MAX(first, *x);
        group_scores[group] = fmaxf(a->bias.data ? first + second : first, LEAST_CHOICE);
    }
    pad_as_taken(group_scores, a->groups);
    for (i64 i = 0; i < a->top_groups; i++) take_largest(group_scores, a->groups);
    for (i64 group = 0; group < a->groups; group++)
        for (i64 i = 0; group_scores[group] != -INFINITY && i < size; i++) choice[group * size + i] = LEAST_CHOICE;
}

/* Turns a row of logits into the sigmoid or the softmax, in place. */
static void score_experts(const Route *a, float *row, i64 size) {
    vec top = splat(-INFINITY), total = {0};
    pad_as_taken(row, size);
    for (i64 i = 0; i < size; i += LANES) top = vmax(VEC(row + i), top);
    const float largest = max_lanes(top);
    for (i64 i = 0; i < size; i += LANES)
        total += VEC(row + i) = a->sigmoid ? vsigmoid(VEC(row + i)) : vexp(VEC(row + i) - largest);
    const float sum = sum_lanes(total);
    for (i64 i = 0; !a->sigmoid && i < size; i += LANES) VEC(row + i) /= sum;
}

KERNEL(route, Route) {
    const i64 experts = a->logits.shape[1], count = a->ids.shape[1], padded = round_up(experts, LANES);
    float *scores = scratch(4 * padded), *bias = scores + padded, *choice = bias + padded;
    if (a->bias.data) widen(bias, a->bias.data, FLOAT32, experts);
    else memset(bias, 0, padded * sizeof(float));
    EACH_ROW(token, a->logits.shape[0]) {
        float chosen = 0, *weights = (float *)at(&a->weights, token, 0, 0);
        widen(scores, at(&a->logits, token, 0, 0), FLOAT32, experts);
        score_experts(a, scores, experts);
        for (i64 i = 0; i < experts; i += LANES)
            VEC(choice + i) = vmax(VEC(scores + i) + VEC(bias + i), splat(LEAST_CHOICE));
        pad_as_taken(choice, experts);
        if (a->top_groups < a->groups) keep_best_groups(a, choice, choice + padded);
        for (i64 i = 0; i < count; i++) {
            const i64 expert = take_largest(choice, experts);
            *(i64 *)at(&a->ids, token, i, 0) = a->local_ids.data ? integer(&a->local_ids, expert, 0) : expert;
            chosen += weights[i] = scores[expert];
            if (a->expert_scales.data) weights[i] *= real(&a->expert_scales, expert, 0);
        }
        const float scale = a->scale / (a->renormalize ? chosen + 1e-20f : 1);
        for (i64 i = 0; i < count; i++) weights[i] *= scale;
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

/* A task sums this many of a token's channels, which stay in registers. */
enum { SLAB_VECTORS = 8, SLAB = SLAB_VECTORS * LANES };

/* The const arguments must be literals at the call, but for a row's last slab. */
INLINE void combine_slab(const i64 dtype, const Combine *a, i64 token, i64 channel, const i64 count) {
    vec total[SLAB_VECTORS] = {0}, row[SLAB_VECTORS] = {0};
    if (a->shared.data) widen((float *)total, at(&a->shared, token, channel, 0), a->shared.dtype, count);
    for (i64 choice = 0; choice < a->weights.shape[1]; choice++) {
        if (integer(&a->ids, token, choice) < 0) continue;
        const vec weight = splat(real(&a->weights, token, choice));
        widen((float *)row, at(&a->answers, token, choice, channel), dtype, count);
        UNROLL for (int v = 0; v < SLAB_VECTORS; v++) ADD_PRODUCT(total[v], row[v], weight);
    }
    narrow(at(&a->out, token, channel, 0), (const float *)total, a->out.dtype, count);
}

/* A token's experts are summed in the order in which its router chose them. */
KERNEL(combine_experts, Combine) {
    const i64 size = a->out.shape[1], slabs = ceil_div(size, SLAB), dtype = a->answers.dtype;
    EACH_ROW(task, a->out.shape[0] * slabs) {
        const i64 token = task / slabs, channel = task % slabs * SLAB;
        if (dtype == BFLOAT16 && channel + SLAB <= size) combine_slab(BFLOAT16, a, token, channel, SLAB);
        else combine_slab(dtype, a, token, channel, MIN(SLAB, size - channel));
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
