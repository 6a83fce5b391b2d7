/* From logits to tokens.
 * runner_strategies/portable/sampling.py defines what these compute. */
#include "ranking.h"

/* Loads the vector at `i`, padded with minus infinity beyond the end of the row. */
INLINE vec load_logits(const float *row, i64 i, i64 size) {
    if (i + LANES <= size) return VEC(row + i);
    float tail[LANES];
    for (int lane = 0; lane < LANES; lane++) tail[lane] = i + lane < size ? row[i + lane] : -INFINITY;
    return VEC(tail);
}

static float largest(const float *row, i64 size) {
    vec top = splat(-INFINITY);
    for (i64 i = 0; i < size; i += LANES) top = vmax(load_logits(row, i, size), top);
    return max_lanes(top);
}

typedef struct {
    Tensor out, logits;
} Peaks;

/* Writes each row's largest logit, or NaN if the row has one. */
KERNEL(find_peaks, Peaks) {
    const i64 size = a->logits.shape[1];
    EACH_TASK(row, a->logits.shape[0]) {
        const float *logits = (const float *)at(&a->logits, row, 0, 0);
        vec top = splat(-INFINITY);
        ivec nans = {0};
        for (i64 i = 0; i < size; i += LANES) {
            const vec values = load_logits(logits, i, size);
            top = vmax(values, top), nans |= values != values;
        }
        *(float *)at(&a->out, row, 0, 0) = any(nans) ? NAN : max_lanes(top);
    }
}

typedef struct {
    Tensor values, ranks, logits, ids;
    i64 normalize;
} Score;

/* One thread sums a whole row, so a logprob is the same bits whatever the other rows are. */
KERNEL(score_logits, Score) {
    const i64 size = a->logits.shape[1];
    EACH_TASK(row, a->logits.shape[0]) {
        const float *logits = (const float *)at(&a->logits, row, 0, 0), top = largest(logits, size);
        const float own = logits[within(integer(&a->ids, row, 0), size)];
        vec total = {0};
        i64 rank = 0;
        for (i64 i = 0; i < size; i += LANES) {
            const vec values = load_logits(logits, i, size);
            total += vexp(values - top), rank += __builtin_popcount(lanes_of(values >= own));
        }
        *(int32_t *)at(&a->ranks, row, 0, 0) = MIN(rank, size); /* the padding counts if `own` is minus infinity */
        const float shift = a->normalize ? top : 0, log_total = a->normalize ? logf(sum_lanes(total)) : 0;
        for (i64 i = 0; i < a->ids.shape[1]; i++)
            *(float *)at(&a->values, row, i, 0) = logits[within(integer(&a->ids, row, i), size)] - shift - log_total;
    }
}

/* A faster `threshold` for logits, whose cutoff is seldom far below the largest, `top`. A few passes find a narrow band
   around the cutoff, and only the values in that band are searched exactly. `band` is scratch for 2 * size floats. */
INLINE float cutoff(const float *values, const float *weights, i64 size, float top, float needed, float *band) {
    float low = -INFINITY, high = INFINITY, above = 0, *band_weights = band + size;
    for (float min_kept = top - 16, step = 8; step > 0.1f; step /= 2) {
        const float weight = weight_from(values, weights, size, min_kept);
        if (weight >= needed) low = min_kept, min_kept += step;
        else high = min_kept, above = weight, min_kept -= step;
    }
    i64 kept = 0;
    for (i64 i = 0; i < size; i += LANES) {
        for (int lanes = lanes_of((VEC(values + i) >= low) & (VEC(values + i) < high)); lanes; lanes &= lanes - 1) {
            const i64 token = i + __builtin_ctz(lanes);
            band[kept] = values[token], band_weights[kept++] = weights ? weights[token] : 1;
        }
    }
    for (i64 i = kept; i % LANES; i++) band[i] = -INFINITY, band_weights[i] = 0;
    return fmaxf(low, threshold(band, band_weights, kept, needed - above));
}

/* Writes exp(value - top) for each value that is at least `min_kept`, and 0 for the others. Returns the sum. */
static float weigh(float *weights, const float *values, i64 size, float top, float min_kept) {
    vec totals = {0};
    for (i64 i = 0; i < size; i += LANES)
        totals += VEC(weights + i) = choose(VEC(values + i) >= min_kept, vexp(VEC(values + i) - top), splat(0));
    return sum_lanes(totals);
}

typedef struct {
    Tensor logits, temperature, top_k, top_p, min_p;
} Truncate;

/* Applies temperature, min-p, top-k and top-p in place. `min_kept` is the smallest logit that is kept. */
KERNEL(truncate_logits, Truncate) {
    const i64 size = a->logits.shape[1], padded = round_up(size, LANES);
    float *values = scratch(4 * padded), *weights = values + padded, *band = weights + padded;
    EACH_TASK(row, a->logits.shape[0]) {
        const float temperature = real(&a->temperature, row, 0), top_p = real(&a->top_p, row, 0);
        const i64 top_k = integer(&a->top_k, row, 0);
        if (!temperature) continue;
        float *logits = (float *)at(&a->logits, row, 0, 0);
        for (i64 i = 0; i < size; i++) values[i] = logits[i] /= temperature;
        for (i64 i = size; i < padded; i++) values[i] = -INFINITY;
        const float top = largest(values, size);
        float min_kept = top + logf(real(&a->min_p, row, 0));
        if (top_k < size) min_kept = fmaxf(min_kept, cutoff(values, NULL, padded, top, top_k, band));
        if (top_p < 1) {
            const float needed = fmaxf(top_p * weigh(weights, values, padded, top, min_kept), 1);
            min_kept = fmaxf(min_kept, cutoff(values, weights, padded, top, needed, band));
        }
        for (i64 i = 0; i < size; i++) logits[i] = logits[i] >= min_kept ? logits[i] : -INFINITY;
    }
}

/* A 32-bit integer hash. */
INLINE uvec mix(uvec x) {
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    return x ^ x >> 15;
}

/* Samples by an exponential race, which is equivalent to the Gumbel-max trick. Each token draws an exponential wait
   from a hash of the seed, the position and its id. The token with the largest probability / wait wins. */
static i64 race(const float *logits, i64 size, uint64_t seed, uint32_t position) {
    const uvec inner = mix(mix(mix((uvec){0} + position) ^ (uint32_t)seed) ^ (uint32_t)(seed >> 32));
    const uvec outer = mix(mix(inner) + (uint32_t)seed + 0x9e3779b9);
    const float top = largest(logits, size);
    i64 winner = 0;
    double best = 0;
    for (i64 i = 0; i < size; i += LANES) {
        const vec values = load_logits(logits, i, size);
        if (!any(values > -INFINITY)) continue;
        const vec weights = vexp(values - top);
        const uvec bits = mix(mix((uvec)(LANE_NUMBERS + (int32_t)i) ^ inner) ^ outer);
        /* Skip the logarithm for tokens that cannot win. The wait -log(1 - u) is at least u, and this test rounds u
           down. */
        const ivec may_lead = weights > __builtin_convertvector((ivec)(bits >> 8), vec) * (float)(best * 0x0.ffp-24);
        if (!any(may_lead)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            const double speed = may_lead[lane] ? weights[lane] / -log1p(-(bits[lane] + 0.5) * 0x1p-32) : 0;
            if (speed > best) best = speed, winner = i + lane;
        }
    }
    return winner;
}

static i64 argmax(const float *logits, i64 size) {
    const float top = largest(logits, size);
    i64 token = 0;
    while (token < size && !any(load_logits(logits, token, size) == top)) token += LANES;
    while (token < size && logits[token] != top) token++;
    return token < size ? token : 0;
}

typedef struct {
    Tensor out, logits, temperature, seeds, positions;
} Pick;

KERNEL(pick_tokens, Pick) {
    const i64 size = a->logits.shape[1];
    EACH_TASK(row, a->logits.shape[0]) {
        const float *logits = (const float *)at(&a->logits, row, 0, 0);
        const int noisy = a->temperature.data && real(&a->temperature, row, 0);
        i64 *token = (i64 *)at(&a->out, row, 0, 0);
        if (noisy) *token = race(logits, size, integer(&a->seeds, row, 0), integer(&a->positions, row, 0));
        else *token = argmax(logits, size);
    }
}
