/* Kernels for plain torch, on tensors with any strides: elementwise operations, sums of rows, and lookups of rows.
 * A value's bits never depend on its place in the tensor, so they do not depend on the batch. */
#include "rows.h"

enum { DIMS = 6 };      /* as in strided.py */
enum { PIECE = 2048 };  /* how many values are converted at once, and about how many a task has */
enum { BAD_INDEX = 4 }; /* as FAILURES in library.py */

/* A tensor, of which `first` describes only the first value. If that has no data, all values are `constant`. */
typedef struct {
    Tensor first;
    double constant;
    i64 step, stride[DIMS]; /* in values: within a row, and for each dimension of rows */
} Operand;

/* The shape that all operands have: `rank` dimensions of rows, the fastest first, and then rows of `size` values. */
typedef struct {
    i64 size, rows, rank, shape[DIMS];
} Grid;

/* Where a thread is within a task, which is a run of short rows or a piece of a long one. */
typedef struct {
    i64 row[DIMS], column, rows_left;
} Cursor;

INLINE i64 rows_in_a_task(const Grid *grid) { return ceil_div(PIECE, grid->size); }

INLINE Cursor start_of(const Grid *grid, i64 task, i64 pieces) {
    i64 row = task / pieces * rows_in_a_task(grid);
    Cursor cursor = {.column = task % pieces * PIECE, .rows_left = MIN(rows_in_a_task(grid), grid->rows - row)};
    for (i64 dim = 0; dim < grid->rank; row /= grid->shape[dim++]) cursor.row[dim] = row % grid->shape[dim];
    return cursor;
}

/* It counts up, because a division for each row would cost more than a short row does. */
INLINE void next_row(Cursor *cursor, const Grid *grid) {
    for (i64 dim = 0; dim < grid->rank && ++cursor->row[dim] == grid->shape[dim]; dim++) cursor->row[dim] = 0;
    cursor->rows_left--;
}

/* A parallel loop over the rows, each in so many pieces. A small tensor stays with one thread, and in its cache. */
#define EACH_PIECE(cursor, grid, pieces) \
    EACH_ROW(task_, ceil_div((grid)->rows, rows_in_a_task(grid)) * (pieces)) \
        for (Cursor cursor = start_of(grid, task_, pieces); cursor.rows_left; next_row(&cursor, grid))

INLINE char *address_of(const Operand *x, const Grid *grid, const Cursor *cursor) {
    i64 offset = cursor->column * x->step;
    for (i64 dim = 0; dim < grid->rank; dim++) {
        offset += cursor->row[dim] * x->stride[dim];
        OPAQUE(offset); /* there are too few dimensions for vectors */
    }
    return x->first.data + offset * x->first.item;
}

INLINE void copy_items(char *out, i64 out_step, const char *source, i64 step, i64 count, const i64 item) {
    for (i64 i = 0; i < count; i++) memmove(out + i * out_step * item, source + i * step * item, item);
}

/* Copies values without converting them. The branches give the compiler a constant size. */
static void copy_values(char *out, i64 out_step, const char *source, i64 step, i64 count, i64 item) {
    if (out_step == 1 && step == 1) memmove(out, source, count * item);
    else if (item == 2) copy_items(out, out_step, source, step, count, 2);
    else if (item == 4) copy_items(out, out_step, source, step, count, 4);
    else copy_items(out, out_step, source, step, count, item);
}

INLINE i64 integer_at(const char *address, i64 dtype) {
    return dtype == INT32 ? *(const int32_t *)address : *(const i64 *)address;
}

/* Reads at most PIECE values of a row as float32. It writes whole vectors. */
INLINE void load_piece(float *out, const Operand *x, const Grid *grid, const Cursor *cursor, i64 count) {
    const i64 dtype = x->first.dtype, item = x->first.item, distinct = x->step ? count : 1;
    const char *source = x->first.data ? address_of(x, grid, cursor) : NULL;
    if (!source) {
        out[0] = x->constant;
    } else if (dtype == INT32 || dtype == INT64) {
        VEC(out + (distinct - 1) / LANES * LANES) = splat(0);
        for (i64 i = 0; i < distinct; i++) out[i] = integer_at(source + i * x->step * item, dtype);
    } else {
        char dense[PIECE * sizeof(float)];
        if (x->step > 1) copy_values(dense, 1, source, x->step, count, item);
        widen(out, x->step > 1 ? dense : source, dtype, distinct);
    }
    if (x->step) return;
    const vec repeated = splat(out[0]);
    for (i64 i = 0; i < count; i += LANES) VEC(out + i) = repeated;
}

INLINE void store_piece(const Operand *out, const Grid *grid, const Cursor *cursor, const float *values, i64 count) {
    char dense[PIECE * sizeof(float)], *target = address_of(out, grid, cursor);
    narrow(out->step == 1 ? target : dense, values, out->first.dtype, count);
    if (out->step != 1) copy_values(target, out->step, dense, 1, count, out->first.item);
}

/* As `Function` in strided.py. Those from ADD on have two operands. */
enum {
    COPY, NEG, ABS, FLOOR, CUBE, SQRT, RSQRT, EXP, LOG, LOG1P, COS, SIN, TANH, SIGMOID, SOFTPLUS,
    ACTIVATE_SILU, ACTIVATE_GELU, ACTIVATE_GELU_TANH, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM
};

/* vtanh subtracts 1, which leaves few digits of a small result. So small values take the series. */
INLINE vec precise_tanh(vec x) {
    const vec s = x * x;
    const vec series = 1 + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
    return choose(s < 0.09f, x * series, vtanh(x));
}

/* vexp never overflows or gives a subnormal number. The square of e^(x/2) does both where it should. */
INLINE vec unbounded_exp(vec x) {
    const vec root = vexp(x * 0.5f);
    return root * root;
}

/* Replaces `values` by the function's results. */
INLINE void apply(i64 function, float *restrict values, const float *restrict others, i64 count) {
#define VECTORS(result) \
    for (i64 i = 0; i < count; i += LANES) { \
        const vec x = VEC(values + i), y __attribute__((unused)) = VEC(others + i); \
        VEC(values + i) = (result); \
    } \
    break
#define VALUES(result) \
    for (i64 i = 0; i < count; i++) { \
        const float x = values[i]; \
        values[i] = (result); \
    } \
    break
    switch (function) {
    case NEG: VECTORS(-x);
    case ABS: VALUES(fabsf(x));
    case FLOOR: VALUES(floorf(x));
    case CUBE: VECTORS(x * x * x);
    case SQRT: VALUES(sqrtf(x));
    case RSQRT: VALUES(1 / sqrtf(x));
    case EXP: VECTORS(unbounded_exp(x));
    case LOG: VALUES(logf(x));
    case LOG1P: VALUES(log1pf(x));
    case COS: VALUES(cosf(x)); /* rope's angles are large, and libm reduces them exactly */
    case SIN: VALUES(sinf(x));
    case TANH: VECTORS(precise_tanh(x));
    case SIGMOID: VECTORS(vsigmoid(x));
    case SOFTPLUS: VALUES(x > 20 ? x : log1pf(expf(x)));
    case ACTIVATE_SILU: VECTORS(activated(SILU, x));
    case ACTIVATE_GELU: VECTORS(activated(GELU, x));
    case ACTIVATE_GELU_TANH: VECTORS(activated(GELU_TANH, x));
    case ADD: VECTORS(x + y);
    case SUBTRACT: VECTORS(x - y);
    case MULTIPLY: VECTORS(x * y);
    case DIVIDE: VECTORS(x / y);
    case MAXIMUM: VECTORS(choose((x >= y) | (x != x), x, y)); /* a NaN on either side wins */
    case MINIMUM: VECTORS(choose((x <= y) | (x != x), x, y));
    }
}

typedef struct {
    Grid grid;
    Operand out, x, y;
    i64 function;
} Elementwise;

/* Computes in float32, and rounds once. A copy within one type keeps the bytes, so it takes any type. */
KERNEL(elementwise, Elementwise) {
    const Grid *grid = &a->grid;
    const int keeps_bytes = a->function == COPY && a->x.first.data && a->x.first.dtype == a->out.first.dtype;
    float *values = scratch(2 * PIECE), *others = values + PIECE;
    EACH_PIECE(cursor, grid, ceil_div(grid->size, PIECE)) {
        const i64 count = MIN(grid->size - cursor.column, PIECE);
        if (keeps_bytes) {
            char *out = address_of(&a->out, grid, &cursor);
            copy_values(out, a->out.step, address_of(&a->x, grid, &cursor), a->x.step, count, a->x.first.item);
            continue;
        }
        load_piece(values, &a->x, grid, &cursor, count);
        if (a->function >= ADD) load_piece(others, &a->y, grid, &cursor, count);
        apply(a->function, values, others, count);
        store_piece(&a->out, grid, &cursor, values, count);
    }
}

typedef struct {
    Grid grid;
    Operand out, x; /* `out` has one value for each row */
    double divisor;
} SumRows;

KERNEL(sum_rows, SumRows) {
    const Grid *grid = &a->grid;
    float *values = scratch(PIECE);
    EACH_PIECE(cursor, grid, 1) {
        vec total = {0};
        for (Cursor piece = cursor; piece.column < grid->size; piece.column += PIECE) {
            const i64 count = MIN(grid->size - piece.column, PIECE);
            load_piece(values, &a->x, grid, &piece, count);
            vec part = {0};
            for (i64 i = 0; i < count; i += LANES)
                part += choose(LANE_NUMBERS < (int32_t)(count - i), VEC(values + i), splat(0));
            total += part;
        }
        VEC(values) = splat(sum_lanes(total) / (float)a->divisor);
        store_piece(&a->out, grid, &cursor, values, 1);
    }
}

typedef struct {
    Grid grid;
    Operand out, indices; /* there is one index for each row */
    Tensor table;         /* its first value */
    i64 length, stride, step, least; /* an index from `least` to -1 counts from the end */
} LookUpRows;

INLINE i64 index_at(const LookUpRows *a, const Cursor *cursor) {
    return integer_at(address_of(&a->indices, &a->grid, cursor), a->indices.first.dtype);
}

/* An index outside the table is an error, as it is in torch. */
KERNEL(look_up_rows, LookUpRows) {
    const Grid *grid = &a->grid;
    int is_bad = 0;
    for (Cursor each = {.rows_left = me->index ? 0 : grid->rows}; each.rows_left; next_row(&each, grid))
        is_bad |= index_at(a, &each) < a->least || index_at(a, &each) >= a->length;
    if (fails(me, is_bad ? BAD_INDEX : 0)) return;
    EACH_PIECE(cursor, grid, 1) {
        const i64 index = index_at(a, &cursor), item = a->table.item;
        const char *source = a->table.data + (index < 0 ? index + a->length : index) * a->stride * item;
        copy_values(address_of(&a->out, grid, &cursor), a->out.step, source, a->step, grid->size, item);
    }
}
