/* From logits to tokens. reference/sampling.py defines what these compute. */
#include "ranking.h"

INLINE float largest(const float *row, i64 size) {
    vec top = splat(-INFINITY);
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) top = vmax(VEC(row + i), top);
    float best = max_lanes(top);
    for (; i < size; i++) best = MAX(row[i], best);
    return best;
}

/* Copies a row into whole vectors, divided by `temperature`, with its unnormalised probabilities. */
INLINE float weigh(float *values, float *weights, const float *logits, i64 size, float temperature) {
    for (i64 i = 0; i < size; i++) values[i] = logits[i] / temperature;
    for (i64 i = size; i % LANES; i++) values[i] = -INFINITY;
    const float top = largest(values, size);
    for (i64 i = 0; i < size; i += LANES) VEC(weights + i) = vexp(VEC(values + i) - top);
    return top;
}

typedef struct {
    Tensor logits, temperature, top_k, top_p, min_p;
} Truncate;

KERNEL(truncate_logits, Truncate) {
    const i64 size = a->logits.shape[1], padded = round_up(size, LANES);
    float *values = scratch(2 * padded), *weights = values + padded;
#pragma omp for schedule(dynamic)
    for (i64 row = 0; row < a->logits.shape[0]; row++) {
        const float temperature = real(&a->temperature, row, 0), top_p = real(&a->top_p, row, 0);
        const i64 top_k = integer(&a->top_k, row, 0);
        if (!temperature) continue;
        float *logits = (float *)at(&a->logits, row, 0, 0);
        float bar = weigh(values, weights, logits, size, temperature) + logf(real(&a->min_p, row, 0));
        if (top_k < size) bar = fmaxf(bar, threshold(values, NULL, size, top_k));
        if (top_p < 1) {
            vec total = {0};
            for (i64 i = 0; i < size; i += LANES) total += choose(VEC(values + i) >= bar, VEC(weights + i), splat(0));
            bar = fmaxf(bar, threshold(values, weights, size, fmaxf(top_p * sum_lanes(total), 1)));
        }
        for (i64 i = 0; i < size; i++) logits[i] = values[i] >= bar ? values[i] : -INFINITY;
    }
}

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    return x ^ x >> 15;
}

typedef struct {
    Tensor out, logits, temperature, seeds, positions;
} Pick;

static i64 race(const float *logits, i64 size, uint64_t seed, uint32_t position) {
    const i64 padded = round_up(size, LANES);
    float *values = scratch(2 * padded), *weights = values + padded;
    weigh(values, weights, logits, size, 1);
    const uint32_t inner = mix(mix(mix(position) ^ (uint32_t)seed) ^ (uint32_t)(seed >> 32));
    const uint32_t outer = mix(mix(inner) + (uint32_t)seed + 0x9e3779b9);
    i64 winner = 0;
    double best = 0;
    for (i64 token = 0; token < size; token++) {
        if (!(weights[token] > 0)) continue;
        const double uniform = (mix(mix(token ^ inner) ^ outer) + 0.5) * 0x1p-32;
        if (weights[token] <= best * uniform) continue; /* the wait is never shorter than `uniform` */
        const double speed = weights[token] / -log1p(-uniform);
        if (speed > best) best = speed, winner = token;
    }
    return winner;
}

static i64 argmax(const float *logits, i64 size) {
    const float top = largest(logits, size);
    for (i64 token = 0; token < size; token++)
        if (logits[token] == top) return token;
    return 0;
}

KERNEL(pick_tokens, Pick) {
    const i64 size = a->logits.shape[1];
#pragma omp for schedule(dynamic)
    for (i64 row = 0; row < a->logits.shape[0]; row++) {
        const float *logits = (const float *)at(&a->logits, row, 0, 0);
        const int noisy = a->temperature.data && real(&a->temperature, row, 0);
        *(i64 *)at(&a->out, row, 0, 0) =
            noisy ? race(logits, size, integer(&a->seeds, row, 0), integer(&a->positions, row, 0)) : argmax(logits, size);
    }
}
