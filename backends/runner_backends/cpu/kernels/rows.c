/* Per-token kernels: norms, activations, casts, rope and cache writes.
 * runner_strategies/portable/layers.py defines what they compute. */
#include "rows.h"

typedef struct {
    Tensor out, summed, x, residual, gain, bias;
    double eps;
    i64 centred;
} Normalize;

KERNEL(normalize, Normalize) {
    const i64 heads = a->x.shape[1], size = a->x.shape[2], dtype = a->x.dtype, padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
    EACH_ROW(task, a->x.shape[0] * heads) {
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

typedef struct {
    Tensor out, x;
    i64 activation;
} Activate;

KERNEL(activate, Activate) {
    const i64 size = a->out.shape[1], padded = round_up(size, LANES), gated = a->x.shape[1] > size;
    float *row = scratch(2 * padded), *up = row + padded;
    EACH_ROW(token, a->x.shape[0]) {
        widen(row, at(&a->x, token, 0, 0), a->x.dtype, size);
        if (gated) widen(up, at(&a->x, token, size, 0), a->x.dtype, size);
        for (i64 i = 0; i < size; i += LANES)
            VEC(row + i) = activated(a->activation, VEC(row + i)) * (gated ? VEC(up + i) : splat(1));
        narrow(at(&a->out, token, 0, 0), row, a->out.dtype, size);
    }
}

typedef struct {
    Tensor out, x, gate; /* the gate has a value for each of a row's, or one for the whole row */
    i64 sigmoid;
} ApplyGate;

KERNEL(apply_gate, ApplyGate) {
    const i64 size = a->x.shape[1], padded = round_up(size, LANES), gates = a->gate.shape[1];
    float *row = scratch(2 * padded), *gate = row + padded;
    EACH_ROW(token, a->x.shape[0]) {
        widen(row, at(&a->x, token, 0, 0), a->x.dtype, size);
        widen(gate, at(&a->gate, token, 0, 0), a->gate.dtype, gates);
        for (i64 i = 0; a->sigmoid && i < gates; i += LANES) VEC(gate + i) = vsigmoid(VEC(gate + i));
        for (i64 i = 0; gates == 1 && i < size; i += LANES) VEC(row + i) *= gate[0];
        for (i64 i = 0; gates > 1 && i < size; i += LANES) VEC(row + i) *= VEC(gate + i);
        narrow(at(&a->out, token, 0, 0), row, a->out.dtype, size);
    }
}

typedef struct {
    Tensor out, x, other;
} Add;

KERNEL(add_rows, Add) {
    const i64 size = a->x.shape[1], padded = round_up(size, LANES);
    float *row = scratch(2 * padded), *other = row + padded;
    EACH_ROW(token, a->x.shape[0]) {
        widen(row, at(&a->x, token, 0, 0), a->x.dtype, size);
        widen(other, at(&a->other, token, 0, 0), a->other.dtype, size);
        for (i64 i = 0; i < size; i += LANES) VEC(row + i) += VEC(other + i);
        narrow(at(&a->out, token, 0, 0), row, a->out.dtype, size);
    }
}

typedef struct {
    Tensor out, x;
} Cast;

KERNEL(cast, Cast) {
    const i64 size = a->x.shape[1];
    float *row = scratch(round_up(size, LANES));
    EACH_ROW(token, a->x.shape[0]) {
        widen(row, at(&a->x, token, 0, 0), a->x.dtype, size);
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
    EACH_ROW(token, a->x.shape[0]) {
        load_angles(angles, &a->table, integer(&a->positions, token, 0));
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
    EACH_ROW(token, a->x.shape[0]) {
        const i64 slot = integer(&a->slots, token, 0);
        for (i64 head = 0; slot >= 0 && head < a->x.shape[1]; head++)
            memcpy(in_slot(&a->cache, slot, head), at(&a->x, token, head, 0), a->x.shape[2] * a->x.item);
    }
}
