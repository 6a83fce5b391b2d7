/* Arithmetic on one float32 row that is padded with zeros to a multiple of LANES. */
#pragma once
#include "tensor.h"

/* RMSNorm, or LayerNorm without its bias if `centred`. `gain` is the norm's weight. */
INLINE void normalize_row(float *row, i64 size, const Tensor *gain, float eps, i64 centred) {
    if (centred) {
        vec total = {0};
        for (i64 i = 0; i < size; i += LANES) total += VEC(row + i);
        const float mean = sum_lanes(total) / size;
        for (i64 i = 0; i < size; i++) row[i] -= mean;
    }
    vec squares = {0};
    for (i64 i = 0; i < size; i += LANES) squares += VEC(row + i) * VEC(row + i);
    const float scale = 1 / sqrtf(sum_lanes(squares) / size + eps), *restrict gains = (const float *)gain->data;
    for (i64 i = 0; i < size; i++) row[i] *= scale * gains[i];
}

INLINE void load_angles(float *angles, const Tensor *table, i64 position) {
    widen(angles, at(table, within(position, table->shape[0]), 0, 0), table->dtype, table->shape[1]);
}

/* Applies rope in place. `angles` holds size / 2 cosines, and then as many sines. */
INLINE void rotate_row(float *restrict row, const float *restrict angles, i64 size, i64 interleaved) {
    const i64 half = size / 2;
    const float *cosine = angles, *sine = angles + half;
    if (interleaved) {
        for (i64 i = 0; i < half; i++) {
            const float x = row[2 * i], y = row[2 * i + 1];
            row[2 * i] = x * cosine[i] - y * sine[i], row[2 * i + 1] = y * cosine[i] + x * sine[i];
        }
    } else {
        for (i64 i = 0; i < half; i++) {
            const float x = row[i], y = row[half + i];
            row[i] = x * cosine[i] - y * sine[i], row[half + i] = y * cosine[i] + x * sine[i];
        }
    }
}

enum { SILU, GELU, GELU_TANH, RELU2 }; /* as runner_strategies.Activation */

INLINE vec activated(i64 activation, vec x) {
    if (activation == SILU) return x * vsigmoid(x);
    if (activation == GELU_TANH) return x * vsigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    if (activation == RELU2) return x * clamp(x, 0, INFINITY);
    for (int i = 0; i < LANES; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.707106781f));
    return x;
}
