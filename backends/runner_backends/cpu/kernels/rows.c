/* Kernels that treat each token alone. reference/layers.py defines what they compute. */
#include "rows.h"

typedef struct {
    Tensor out, summed, x, residual, gain, bias;
    double eps;
    i64 centred;
} Normalize;

KERNEL(normalize, Normalize) {
    const i64 heads = a->x.shape[1], size = a->x.shape[2], dtype = a->x.dtype, padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
#pragma omp for
    for (i64 task = 0; task < a->x.shape[0] * heads; task++) {
        const i64 token = task / heads, head = task % heads;
        widen(row, at(&a->x, token, head, 0), dtype, size);
        if (a->residual.data) {
            widen(other, at(&a->residual, token, head, 0), a->residual.dtype, size);
            for (i64 i = 0; i < size; i += LANES) VEC(row + i) += VEC(other + i);
            narrow(at(&a->summed, token, head, 0), row, a->summed.dtype, size);
        }
        normalize_row(row, size, &a->gain, a->eps, a->centred);
        if (a->bias.data)
            for (i64 i = 0; i < size; i++) row[i] += ((const float *)a->bias.data)[i];
        narrow(at(&a->out, token, head, 0), row, dtype, size);
    }
}

enum { SILU, GELU, GELU_TANH }; /* as runner_strategies.Activation */

typedef struct {
    Tensor out, x;
    i64 activation;
} Activate;

INLINE vec activated(i64 activation, vec x) {
    if (activation == SILU) return x * vsigmoid(x);
    if (activation == GELU_TANH) return x * vsigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    for (int i = 0; i < LANES; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.707106781f));
    return x;
}

KERNEL(activate, Activate) {
    const i64 size = a->out.shape[1], padded = round_up(size, LANES), gated = a->x.shape[1] > size;
    float *row = scratch(2 * padded), *up = row + padded;
#pragma omp for
    for (i64 token = 0; token < a->x.shape[0]; token++) {
        widen(row, at(&a->x, token, 0, 0), a->x.dtype, size);
        if (gated) widen(up, at(&a->x, token, size, 0), a->x.dtype, size);
        for (i64 i = 0; i < size; i += LANES)
            VEC(row + i) = activated(a->activation, VEC(row + i)) * (gated ? VEC(up + i) : splat(1));
        narrow(at(&a->out, token, 0, 0), row, a->out.dtype, size);
    }
}

typedef struct {
    Tensor x, positions, table;
    i64 interleaved;
} Rotate;

KERNEL(rotate, Rotate) {
    const i64 size = a->table.shape[1], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *angles = row + padded;
#pragma omp for
    for (i64 token = 0; token < a->x.shape[0]; token++) {
        widen(angles, at(&a->table, within(integer(&a->positions, token, 0), a->table.shape[0]), 0, 0), a->table.dtype, size);
        for (i64 head = 0; head < a->x.shape[1]; head++) {
            widen(row, at(&a->x, token, head, 0), a->x.dtype, size);
            rotate_row(row, angles, size, a->interleaved);
            narrow(at(&a->x, token, head, 0), row, a->x.dtype, size);
        }
    }
}

typedef struct {
    Tensor cache, x, slots;
} WriteCache;

KERNEL(write_cache, WriteCache) {
    const i64 block_size = a->cache.shape[2];
#pragma omp for
    for (i64 token = 0; token < a->x.shape[0]; token++) {
        const i64 slot = integer(&a->slots, token, 0);
        for (i64 head = 0; slot >= 0 && head < a->x.shape[1]; head++)
            memcpy(at(&a->cache, slot / block_size, head, slot % block_size), at(&a->x, token, head, 0),
                   a->x.shape[2] * a->x.item);
    }
}
