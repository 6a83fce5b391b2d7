/* Divides a recurrence into tasks, and converts its operands. recur_stepwise.c and recur_chunked.c compute it. */
#include "recurrence.h"

/* More heads would share more work on their keys, but their states would not stay in the L2 cache. */
enum { TASK_HEADS = 4 };

/* log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = e / (2 + e) and e = e^-|x|. So z is at most a third. */
INLINE vec vsoftplus(vec x) {
    const vec e = vexp(vmin(x, -x)), z = e / (2 + e), s = z * z;
    const vec series = 1.0f / 7 + s * (1.0f / 9 + s * (1.0f / 11 + s * (1.0f / 13)));
    return vmax(splat(0), x) + 2 * z * (1 + s * (1.0f / 3 + s * (1.0f / 5 + s * series)));
}

INLINE float number_at(const Tensor *t, i64 token, i64 head) {
    const char *address = at(t, token, head, 0);
    if (t->dtype == FLOAT32) return *(const float *)address;
    return load_as(t->dtype, (const char *)&(halves){*(const uint16_t *)address})[0];
}

float *make_chunk(const Recurrence *a, Chunk *chunk, i64 extra) {
    chunk->key_stride = round_up(a->key.shape[2], LANES), chunk->value_stride = round_up(a->value.shape[2], PANEL);
    const i64 keys = PANEL * chunk->key_stride, values = PANEL * chunk->value_stride;
    chunk->queries = scratch(3 * keys + chunk->key_stride + 2 * values + extra);
    chunk->keys = chunk->queries + keys, chunk->decays = chunk->keys + keys;
    chunk->values = chunk->decays + keys + chunk->key_stride; /* one more row of decays holds their bias */
    chunk->results = chunk->values + values;
    return chunk->results + values;
}

static void load_key_row(const Recurrence *a, float *row, const Tensor *t, i64 token, i64 key_head, float length) {
    const i64 size = t->shape[2];
    widen(row, at(t, token, key_head, 0), t->dtype, size);
    if (token + PANEL < t->shape[0]) fetch_far(at(t, token + PANEL, key_head, 0), size * t->item);
    if (!is_delta_rule(a)) return;
    vec squares = {0};
    for (i64 c = 0; c < size; c += LANES) squares += VEC(row + c) * VEC(row + c);
    const float scale = length / sqrtf(sum_lanes(squares) + 1e-6f);
    for (i64 c = 0; c < size; c += LANES) VEC(row + c) *= scale;
}

void load_keys(const Recurrence *a, Chunk *chunk, i64 key_head) {
    const float query_length = 1 / sqrtf(a->key.shape[2]);
    for (i64 i = 0; i < chunk->count; i++) {
        load_key_row(a, chunk->queries + i * chunk->key_stride, &a->query, chunk->first + i, key_head, query_length);
        load_key_row(a, chunk->keys + i * chunk->key_stride, &a->key, chunk->first + i, key_head, 1);
    }
}

static void load_channel_decays(const Recurrence *a, Chunk *chunk, i64 head) {
    const i64 size = a->key.shape[2];
    const float rate = real(&a->rate, head, 0);
    float *bias = chunk->decays + PANEL * chunk->key_stride;
    widen(bias, at(&a->bias, head, 0, 0), FLOAT32, size);
    for (i64 i = 0, token = chunk->first; i < chunk->count; i++, token++) {
        float *row = chunk->decays + i * chunk->key_stride;
        widen(row, at(&a->a, token, head, 0), a->a.dtype, size);
        if (token + PANEL < a->a.shape[0]) fetch_far(at(&a->a, token + PANEL, head, 0), size * a->a.item);
        for (i64 c = 0; c < size; c += LANES) VEC(row + c) = vexp(rate * vsoftplus(VEC(row + c) + VEC(bias + c)));
    }
}

void load_head(const Recurrence *a, Chunk *chunk, i64 head) {
    const i64 size = a->value.shape[2];
    float raw_step[PANEL] = {0}, raw_strength[PANEL] = {0};
    for (i64 i = 0, token = chunk->first; i < chunk->count; i++, token++) {
        float *row = chunk->values + i * chunk->value_stride;
        VEC(row + chunk->value_stride - LANES) = splat(0);
        widen(row, at(&a->value, token, head, 0), a->value.dtype, size);
        if (token + PANEL < a->value.shape[0]) fetch_far(at(&a->value, token + PANEL, head, 0), size * a->value.item);
        raw_step[i] = number_at(&a->a, token, head);
        if (is_delta_rule(a)) raw_strength[i] = number_at(&a->b, token, head);
    }
    for (i64 i = 0; i < chunk->count; i += LANES) {
        const vec step = clamp(vsoftplus(VEC(raw_step + i) + real(&a->bias, head, 0)), a->least_step, a->largest_step);
        VEC(chunk->decay + i) = vexp(real(&a->rate, head, 0) * step);
        VEC(chunk->strength + i) = step;
        if (is_delta_rule(a)) VEC(chunk->strength + i) = (float)a->beta_scale * vsigmoid(VEC(raw_strength + i));
    }
    if (decays_by_channel(a)) load_channel_decays(a, chunk, head);
}

void store_results(const Recurrence *a, const Chunk *chunk, i64 head) {
    const i64 size = a->value.shape[2];
    for (i64 i = 0; i < chunk->count; i++) {
        float *result = chunk->results + i * chunk->value_stride;
        const float *value = chunk->values + i * chunk->value_stride;
        if (a->skip.data)
            for (i64 v = 0; v < size; v += LANES) VEC(result + v) += real(&a->skip, head, 0) * VEC(value + v);
        narrow(at(&a->out, chunk->first + i, head, 0), result, a->out.dtype, size);
    }
}

/* A chunk ends at each target, and the chunked form transposes the state there. That pays only for long runs. */
static int is_stepwise(const Recurrence *a, const Scan *scan) {
    if (a->batch_invariant) return 1;
    i64 targets = 0;
    for (i64 token = scan->first; token < scan->end; token++) targets += integer(&a->slots.targets, token, 0) >= 0;
    return ceil_div(scan->end - scan->first, MAX(targets, 1)) <= a->longest_stepwise;
}

/* Products of strong decays become subnormal, which is very slow on Intel's processors. So they are flushed to zero. */
#ifdef __x86_64__
enum { FLUSH_TO_ZERO = 0x8000 };
INLINE unsigned float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
enum { FLUSH_TO_ZERO = 0 };
INLINE unsigned float_mode(void) { return 0; }
INLINE void set_float_mode(unsigned mode) {}
#endif

KERNEL(recur, Recurrence) {
    const i64 requests = requests_of(&a->slots), key_heads = a->key.shape[1], group = a->value.shape[1] / key_heads;
    const i64 most = decays_by_channel(a) ? 1 : TASK_HEADS, parts = ceil_div(group, most);
    const unsigned mode = float_mode();
    set_float_mode(mode | FLUSH_TO_ZERO);
    if (me->index == 0) clear_padding(&a->out, &a->slots);
    /* Requests vary fastest, so that each thread's share has as much of a long prompt. */
    EACH_TASK(task, key_heads * parts * requests) {
        const i64 request = task % requests, key_head = task / requests / parts, head = task / requests % parts * most;
        const i64 first = first_token(&a->slots, request), end = first_token(&a->slots, request + 1);
        const Scan scan = {request, first, end, key_head, key_head * group + head, MIN(most, group - head)};
        if (first < end) (is_stepwise(a, &scan) ? scan_stepwise : scan_chunked)(a, &scan);
    }
    set_float_mode(mode);
}
