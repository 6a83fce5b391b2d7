/* Kernels for plain torch, on tensors with any strides: elementwise operations, sums of rows, and lookups of rows.
 * A value's bits never depend on its place in the tensor, so they do not depend on the batch. */
#include "rows.h"

enum { DIMS = 6 };     /* as in strided.py */
enum { PIECE = 2048 }; /* values that are converted at once; a thread gets no less work than that */
enum { BAD_INDEX = 4 }; /* a failure, as in strided.py */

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

/* Returns the address of a value. */
INLINE char *value_at(const Operand *x, const Grid *grid, i64 row, i64 column) {
    i64 offset = column * x->step, dim = 0;
    for (; dim < grid->rank - 1; row /= grid->shape[dim++]) offset += row % grid->shape[dim] * x->stride[dim];
    return x->first.data + (offset + row * x->stride[dim]) * x->first.item;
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
static void load_piece(float *out, const Operand *x, const Grid *grid, i64 row, i64 column, i64 count) {
    const i64 dtype = x->first.dtype, item = x->first.item, distinct = x->step ? count : 1;
    const char *source = x->first.data ? value_at(x, grid, row, column) : NULL;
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
    const vec repeated = splat(out[0]);
    for (i64 i = 0; !x->step && i < count; i += LANES) VEC(out + i) = repeated;
}

static void store_piece(const Operand *out, const Grid *grid, i64 row, i64 column, const float *values, i64 count) {
    char dense[PIECE * sizeof(float)], *target = value_at(out, grid, row, column);
    narrow(out->step == 1 ? target : dense, values, out->first.dtype, count);
    if (out->step != 1) copy_values(target, out->step, dense, 1, count, out->first.item);
}

/* A parallel loop over `count` items of `size` values. Few values stay with one thread, and so in one core's cache. */
#define EACH_ITEM(i, count, size) \
    const i64 together_ = ceil_div(PIECE, size); \
    EACH_ROW(task_, ceil_div(count, together_)) \
        for (i64 i = task_ * together_; i < MIN((task_ + 1) * together_, count); i++)

/* As `Function` in strided.py. Those from ADD on have two operands. */
enum {
    COPY, NEGATE, ABSOLUTE, SQRT, RSQRT, EXP, TANH, SIGMOID, COS, SIN, CUBE, ACTIVATE_SILU, ACTIVATE_GELU,
    ACTIVATE_GELU_TANH, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM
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
static void apply(i64 function, float *restrict values, const float *restrict others, i64 count) {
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
    case NEGATE: VECTORS(-x);
    case ABSOLUTE: VALUES(fabsf(x));
    case SQRT: VALUES(sqrtf(x));
    case RSQRT: VALUES(1 / sqrtf(x));
    case EXP: VECTORS(unbounded_exp(x));
    case TANH: VECTORS(precise_tanh(x));
    case SIGMOID: VECTORS(vsigmoid(x));
    case COS: VALUES(cosf(x)); /* rope's angles are large, and libm reduces them exactly */
    case SIN: VALUES(sinf(x));
    case CUBE: VECTORS(x * x * x);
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
    const i64 pieces = ceil_div(grid->size, PIECE);
    const int keeps_bytes = a->function == COPY && a->x.first.data && a->x.first.dtype == a->out.first.dtype;
    float *values = scratch(2 * PIECE), *others = values + PIECE;
    EACH_ITEM(piece, grid->rows * pieces, grid->size) {
        const i64 row = piece / pieces, column = piece % pieces * PIECE, count = MIN(grid->size - column, PIECE);
        if (keeps_bytes) {
            char *out = value_at(&a->out, grid, row, column);
            copy_values(out, a->out.step, value_at(&a->x, grid, row, column), a->x.step, count, a->x.first.item);
            continue;
        }
        load_piece(values, &a->x, grid, row, column, count);
        if (a->function >= ADD) load_piece(others, &a->y, grid, row, column, count);
        apply(a->function, values, others, count);
        store_piece(&a->out, grid, row, column, values, count);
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
    EACH_ITEM(row, grid->rows, grid->size) {
        vec total = {0};
        for (i64 column = 0; column < grid->size; column += PIECE) {
            const i64 count = MIN(grid->size - column, PIECE);
            load_piece(values, &a->x, grid, row, column, count);
            vec part = {0};
            for (i64 i = 0; i < count; i += LANES)
                part += choose(LANE_NUMBERS < (int32_t)(count - i), VEC(values + i), splat(0));
            total += part;
        }
        VEC(values) = splat(sum_lanes(total) / (float)a->divisor);
        store_piece(&a->out, grid, row, 0, values, 1);
    }
}

typedef struct {
    Grid grid;
    Operand out, indices; /* there is one index for each row */
    Tensor table;         /* its first value */
    i64 length, stride, step, least; /* an index from `least` to -1 counts from the end */
} LookUpRows;

INLINE i64 index_of(const LookUpRows *a, i64 row) {
    return integer_at(value_at(&a->indices, &a->grid, row, 0), a->indices.first.dtype);
}

/* An index outside the table is an error, as it is in torch. */
KERNEL(look_up_rows, LookUpRows) {
    const Grid *grid = &a->grid;
    int is_bad = 0;
    for (i64 row = 0; me->index == 0 && row < grid->rows; row++)
        is_bad |= index_of(a, row) < a->least || index_of(a, row) >= a->length;
    if (fails(me, is_bad ? BAD_INDEX : 0)) return;
    EACH_ITEM(row, grid->rows, grid->size) {
        const i64 index = index_of(a, row), item = a->table.item;
        const char *source = a->table.data + (index < 0 ? index + a->length : index) * a->stride * item;
        copy_values(value_at(&a->out, grid, row, 0), a->out.step, source, a->step, grid->size, item);
    }
}
