/* Matrix products with packed weights, which packing.py lays out as [matrices, panels, inputs, PANEL]. A weight
   in codes has words in place of inputs; see codes.h.

   A task is a block of rows times a pair of panels that lie half a matrix apart. There are two reasons for the pair.
   Memory is faster with two long streams than with one. And in a gated layer, the two panels are the gate and the up
   projection of the same outputs. */
#include "codes.h"
#include "rows.h"

/* FETCH_AHEAD is in bytes. Weights packed as TWO_BFLOAT16 or in codes do best with half of it. */
enum { BLOCK_ROWS = 96, FETCH_AHEAD = 4096 };

EXPORTED const i64 packing[] = {PANEL, TWO_AT_ONCE, HAS_INTEGERS}; /* the fields of packing.Layout */

typedef struct {
    Tensor out;     /* [rows, matrices, outputs]; for experts [rows * fan_out, 1, outputs] */
    Tensor x;       /* [rows, matrices, inputs] */
    Tensor weight;  /* an even number of panels */
    Tensor scales;  /* quantised weights only: [matrices, panels, spans, PANEL] */
    i64 span;       /* inputs that share a scale; for codes, those of a segment */
    Tensor bias;    /* float32: [outputs], or [matrices, outputs] */
    i64 activation; /* applied to the first half of the outputs, which multiplies the second; negative for none */
    Tensor order;   /* experts only: output rows, sorted by the matrix they use */
    Tensor starts;  /* experts only: where each matrix begins in `order` */
    i64 fan_out;    /* output rows for each input row */
} Linear;

/* Up to BLOCK_ROWS input rows that use the same matrix. They are float32, bfloat16 if `two_at_once`, or as
   codes.h prepares them. */
typedef struct {
    i64 matrix, rows, stride;
    float *x;
    Columns *expanded; /* scratch for one panel converted to float32, or for one row before it is prepared */
    const Quantization *quantization; /* null in a plain product */
    Scaling scaling;                  /* for codes: the fields that are the same for all panels */
    char *out[BLOCK_ROWS];
} Block;

INLINE i64 pairs_of(const Linear *a) { return a->weight.shape[1] / 2; }

INLINE int two_at_once(const Linear *a) { return packed_in_twos(&a->weight) && a->x.dtype == BFLOAT16; }

/* Expanded FP8 weights are this much larger than `load_term` gives them, so that none is subnormal. */
static const float FLOAT8_EXPANDED_GAIN = 0x1p40f;

/* Like `multiply_tile`, but applies an 8-bit weight's scales to each span of inputs. */
static void multiply_scaled(const Linear *a, i64 matrix, i64 panel, Product p, i64 rows, i64 panels, Columns sums[]) {
    if (!a->scales.data) return multiply_tile(&p, rows, panels, sums);
    const i64 inputs = p.depth;
    const float unit = a->weight.dtype == FLOAT8 && p.dtype == FLOAT32 ? 1 / FLOAT8_EXPANDED_GAIN : 1;
    Columns part[TILE_ROWS];
    for (i64 i = 0; i < rows * panels; i++) sums[i][0] = sums[i][1] = splat(0);
    for (i64 span = 0; span * a->span < inputs; span++) {
        const vec *scales[2];
        for (i64 i = 0; i < panels; i++) {
            scales[i] = (const vec *)at(&a->scales, matrix, panel + i * pairs_of(a), span);
            __builtin_prefetch(scales[i]);
        }
        p.depth = MIN(a->span, inputs - span * a->span);
        multiply_tile(&p, rows, panels, part);
        for (i64 i = 0; i < rows * panels; i++)
            for (int h = 0; h < 2; h++) sums[i][h] += part[i][h] * (scales[i & (panels - 1)][h] * unit);
        p.left += p.depth, p.right += p.depth * p.right_step, p.ahead += p.depth * p.ahead_step;
    }
}

INLINE int has_codes(const Linear *a) { return a->weight.dtype == INT32; }
INLINE int in_integers(const Quantization *q) { return HAS_INTEGERS && q && q->in_integers; }
INLINE i64 tile_rows(const Block *block) { return in_integers(block->quantization) ? INTEGER_TILE_ROWS : TILE_ROWS; }

/* Like `multiply_tile`, for a weight in codes. */
static void multiply_codes(const Linear *a, const Block *block, i64 panel, const Product *p, i64 rows, i64 panels,
                           Columns sums[]) {
    const Quantization *q = block->quantization;
    Scaling s = block->scaling;
    s.scales = at(&a->scales, block->matrix, panel, 0);
    if (q->zero_points.data) s.zero_points = at(&q->zero_points, block->matrix, panel, 0);
    if (in_integers(q)) multiply_integers(p, &s, rows, panels, sums);
    else multiply_floats(p, &s, rows, panels, sums);
    for (i64 i = 0; q->output_scales.data && i < rows * panels; i++) {
        const i64 own_panel = panel + (i & (panels - 1)) * pairs_of(a);
        const vec *scales = (const vec *)at(&q->output_scales, block->matrix, own_panel, 0);
        sums[i][0] *= scales[0], sums[i][1] *= scales[1];
    }
}

/* Whether to convert each panel to float32 before multiplying. TWO_BFLOAT16 weights need that if the input is not
   bfloat16. For 8-bit weights it is faster when there are many rows, and gives the same sums. */
INLINE int expands(const Linear *a, const Block *block) {
    if (packed_in_twos(&a->weight)) return !two_at_once(a);
    return a->scales.data && !has_codes(a) && block->rows > 2 * TILE_ROWS;
}

static void expand_panel(const Linear *a, i64 matrix, i64 panel, Columns out[]) {
    const char *term = at(&a->weight, matrix, panel, 0);
    if (packed_in_twos(&a->weight)) {
        for (i64 k = 0; k < a->weight.shape[2]; k += 2)
            for (int h = 0; h < 2; h++, term += sizeof(vec)) {
                Columns both;
                load_term(BFLOAT16, term, both);
                out[k][h] = both[0], out[k + 1][h] = both[1];
            }
        return;
    }
    for (i64 k = 0; k < a->weight.shape[2]; k++, term += PANEL) {
        if (a->weight.dtype == INT8) load_term(INT8, term, out[k]);
        else load_term(FLOAT8, term, out[k]), out[k][0] *= FLOAT8_EXPANDED_GAIN, out[k][1] *= FLOAT8_EXPANDED_GAIN;
    }
}

/* Multiplies a block by one panel, or by both panels of a pair. Each tile prefetches a part of the weights that come
   next, so that memory stays busy during the arithmetic. */
static void multiply_panels(const Linear *a, const Block *block, i64 panel, i64 panels, i64 next, Columns sums[]) {
    const i64 dtype = two_at_once(a) ? TWO_BFLOAT16 : a->weight.dtype, term = term_bytes(dtype);
    const i64 depth = a->weight.shape[2] >> two_at_once(a), tiles = ceil_div(block->rows * panels, tile_rows(block));
    const char *weights = at(&a->weight, block->matrix, panel, 0);
    Product p = {block->x, block->stride, 1, weights, dtype, depth, term, pairs_of(a) * depth * term};
    if (tiles == 1 && panels == 2) p.ahead = weights + (FETCH_AHEAD >> (two_at_once(a) || has_codes(a)));
    else if (tiles == 1 && two_at_once(a)) p.ahead = weights + 2 * FETCH_AHEAD; /* one stream needs more lead */
    else p.ahead = at(&a->weight, block->matrix, next, 0);
    p.ahead_step = ceil_div(term, tiles);
    if (expands(a, block)) {
        expand_panel(a, block->matrix, panel, block->expanded);
        p.right = (char *)block->expanded, p.dtype = FLOAT32, p.right_step = sizeof(Columns);
    }
    for (i64 t = 0, row = 0, rows; t < tiles; t++, row += rows) {
        rows = ceil_div(block->rows - row, tiles - t);
        if (has_codes(a)) multiply_codes(a, block, panel, &p, rows, panels, sums + row * panels);
        else multiply_scaled(a, block->matrix, panel, p, rows, panels, sums + row * panels);
        p.left += rows * block->stride, p.ahead += p.ahead_step * p.depth;
    }
}

INLINE void add_bias(const Linear *a, i64 matrix, i64 panel, Columns sums) {
    const i64 by_matrix = a->bias.shape[1] > 0;
    const float *bias = (const float *)at(&a->bias, matrix * by_matrix, 0, 0), *end = bias + a->bias.shape[by_matrix];
    bias += panel * PANEL;
    for (i64 i = 0; i < MIN(end - bias, PANEL); i++) ((float *)sums)[i] += bias[i];
}

/* Stores `count` outputs of each row. Consecutive rows are `step` apart in `sums`. `dtype` must be a literal at the
   call. */
INLINE void store_rows(const i64 dtype, const Block *block, i64 offset, i64 count, Columns sums[], i64 step) {
    for (i64 row = 0, rows = block->rows; row < rows; row++) {
        if (count == PANEL) narrow_as(dtype, block->out[row] + offset, (float *)sums[row * step], PANEL);
        else narrow_as(dtype, block->out[row] + offset, (float *)sums[row * step], count);
    }
}

static void store(const Linear *a, const Block *block, i64 panel, Columns sums[], i64 step) {
    const i64 offset = panel * PANEL * a->out.item, count = MIN(a->out.shape[2] - panel * PANEL, PANEL);
    if (count <= 0) return;
    if (a->out.dtype == FLOAT32) store_rows(FLOAT32, block, offset, count, sums, step);
    else if (a->out.dtype == BFLOAT16) store_rows(BFLOAT16, block, offset, count, sums, step);
    else store_rows(FLOAT16, block, offset, count, sums, step);
}

/* The epilogue of a pair of panels: adds the bias, applies the gated activation, and stores the result. */
static void finish(const Linear *a, const Block *block, i64 panel, Columns first[], Columns second[], i64 step) {
    const i64 end = block->rows * step, activation = a->activation;
    for (i64 i = 0; a->bias.data && i < end; i += step)
        add_bias(a, block->matrix, panel, first[i]), add_bias(a, block->matrix, panel + pairs_of(a), second[i]);
    for (i64 i = 0; activation >= 0 && i < end; i += step)
        UNROLL for (int h = 0; h < 2; h++) first[i][h] = activated(activation, first[i][h]) * second[i][h];
    store(a, block, panel, first, step);
    if (activation < 0) store(a, block, panel + pairs_of(a), second, step);
}

static void multiply_pair(const Linear *a, const Block *block, i64 panel) {
    Columns sums[2 * BLOCK_ROWS] __attribute__((aligned(64)));
    for (int i = 0; i <= (a->activation < 0); i++) { /* prefetch the output, which another core's cache may hold */
        const i64 offset = (panel + i * pairs_of(a)) * PANEL * a->out.item;
        for (i64 row = 0; row < block->rows; row++) __builtin_prefetch(block->out[row] + offset, 1);
    }
    /* Take both panels in one pass in two cases. With few rows, one panel has too few independent sums to hide the
       latency of the multiply-add. With many rows it saves loads, if the weights need no conversion. With 16
       registers, tile.c has none to spare for a second panel in a full tile. */
    const int few = 2 * block->rows <= tile_rows(block) - (LANES == 8 && !has_codes(a));
    const int many = block->rows > TILE_ROWS;
    if ((few || (many && two_at_once(a))) && !expands(a, block)) {
        multiply_panels(a, block, panel, 2, panel + 1, sums);
        finish(a, block, panel, sums, sums + 1, 2);
    } else {
        multiply_panels(a, block, panel, 1, panel + pairs_of(a), sums);
        multiply_panels(a, block, panel + pairs_of(a), 1, panel + 1, sums + BLOCK_ROWS);
        finish(a, block, panel, sums, sums + BLOCK_ROWS, 1);
    }
}

INLINE i64 rows_of(const Linear *a, i64 matrix) {
    return a->order.data ? integer(&a->starts, matrix + 1, 0) - integer(&a->starts, matrix, 0) : a->x.shape[0];
}

/* Returns the address in `t` of the `i`th row that uses `matrix`. */
INLINE char *row_in(const Linear *a, const Tensor *t, i64 fan_out, i64 matrix, i64 i) {
    if (!a->order.data) return at(t, i, matrix, 0);
    return at(t, integer(&a->order, integer(&a->starts, matrix, 0) + i, 0) / fan_out, 0, 0);
}

INLINE char *input(const Linear *a, i64 matrix, i64 i) { return row_in(a, &a->x, a->fan_out, matrix, i); }
INLINE char *output(const Linear *a, i64 matrix, i64 i) { return row_in(a, &a->out, 1, matrix, i); }

/* Returns the number of rows, counting identical rows at the end as one. A graph's padding rows are identical, so one
   is multiplied and `copy_repeats` copies its result. */
static i64 rows_before_repeats(const Linear *a, i64 matrix) {
    const i64 size = a->x.shape[2] * a->x.item;
    i64 rows = rows_of(a, matrix);
    while (rows > 1 && !memcmp(input(a, matrix, rows - 1), input(a, matrix, rows - 2), size)) rows--;
    return rows;
}

static void copy_repeats(const Linear *a, const i64 rows[], const Member *me) {
    for (i64 matrix = 0; matrix < a->weight.shape[0]; matrix++)
        for (i64 i = rows[matrix] + me->index; i < rows_of(a, matrix); i += me->size)
            memcpy(output(a, matrix, i), output(a, matrix, rows[matrix] - 1), a->out.shape[2] * a->out.item);
}

static void load_row(const Linear *a, const Block *block, const char *source, float *x) {
    const Quantization *q = block->quantization;
    const i64 size = a->x.shape[2];
    if (has_codes(a)) {
        float *row = (float *)block->expanded;
        widen(row, source, a->x.dtype, size);
        if (in_integers(q)) prepare_integers(q, block->matrix, row, size, a->span, (char *)x);
        else prepare_floats(q, block->matrix, row, size, a->span, x, x + block->scaling.segments_at);
        return;
    }
    /* TWO_BFLOAT16 weights pad an odd number of inputs with one more. */
    x[a->weight.shape[2] - 1] = 0;
    load_left(two_at_once(a) ? TWO_BFLOAT16 : FLOAT32, x, source, a->x.dtype, size);
    if (q && q->rounding.type) round_row(&q->rounding, block->matrix, x, size);
    if (a->weight.dtype == FLOAT8)
        for (i64 k = 0; k < size; k += LANES) VEC(x + k) *= FLOAT8_INPUT_GAIN;
}

/* Loads the input rows of block `index`. Blocks are numbered consecutively across all matrices. */
static void load_block(const Linear *a, const i64 rows[], Block *block, i64 index) {
    i64 matrix = 0;
    for (; index * BLOCK_ROWS >= rows[matrix]; matrix++) index -= ceil_div(rows[matrix], BLOCK_ROWS);
    block->matrix = matrix;
    block->rows = MIN(BLOCK_ROWS, rows[matrix] - index * BLOCK_ROWS);
    for (i64 i = 0; i < block->rows; i++) {
        /* Another core may have written the rows, so the next one is fetched early. */
        if (i + 1 < block->rows) fetch(input(a, matrix, index * BLOCK_ROWS + i + 1), a->x.shape[2] * a->x.item);
        load_row(a, block, input(a, matrix, index * BLOCK_ROWS + i), block->x + i * block->stride);
        block->out[i] = output(a, matrix, index * BLOCK_ROWS + i);
    }
}

static Scaling scaling_of(const Linear *a, const Quantization *q) {
    return (Scaling){
        .quantization = q,
        .scale_dtype = a->scales.dtype,
        .scale_bytes = a->scales.item,
        .segment_step = a->scales.shape[2] > 1 ? PANEL : 0,
        .panel_step = pairs_of(a) * a->scales.shape[2] * PANEL,
        .words = ceil_div(a->span, codes_in_word(q->kind)),
        .segments_at = a->weight.shape[2] * codes_in_word(q->kind) + LANES,
    };
}

/* Returns an empty block, in this thread's scratch memory. */
static Block new_block(const Linear *a, const Quantization *q) {
    Block block = {.quantization = q};
    i64 floats = a->x.shape[2];
    if (has_codes(a)) { /* a row in integers is shorter than this */
        block.scaling = scaling_of(a, q);
        floats = block.scaling.segments_at + ceil_div(floats, a->span);
    }
    /* The extra padding keeps the rows from mapping to the same cache sets. */
    block.stride = round_up(floats, 2 * PANEL) + PANEL / 2;
    block.x = scratch((BLOCK_ROWS + PANEL) * block.stride);
    block.expanded = (Columns *)(block.x + BLOCK_ROWS * block.stride);
    return block;
}

static void multiply(const Linear *a, const Quantization *q, Member *me) {
    i64 rows[a->weight.shape[0]], blocks = 0, repeats = 0, loaded = -1;
    for (i64 matrix = 0; matrix < a->weight.shape[0]; matrix++) {
        rows[matrix] = rows_before_repeats(a, matrix);
        blocks += ceil_div(rows[matrix], BLOCK_ROWS), repeats += rows_of(a, matrix) - rows[matrix];
    }
    Block block = new_block(a, q);
    EACH_TASK(task, blocks * pairs_of(a)) {
        if (task / pairs_of(a) != loaded) load_block(a, rows, &block, loaded = task / pairs_of(a));
        multiply_pair(a, &block, task % pairs_of(a));
    }
    if (repeats) copy_repeats(a, rows, me), meet(me);
}

KERNEL(packed_linear, Linear) { multiply(a, NULL, me); }

typedef struct {
    Linear linear;
    Quantization quantization;
} QuantizedLinear;

KERNEL(quantized_linear, QuantizedLinear) { multiply(&a->linear, &a->quantization, me); }
