/* Products with packed weights: [matrices, panels, inputs, PANEL], as packing.py lays them out. */
#include "tile.h"

enum { BLOCK_ROWS = 96 };

typedef struct {
    Tensor out;    /* [rows, matrices, outputs]; for experts [rows * fan_out, 1, outputs] */
    Tensor x;      /* [rows, matrices, inputs] */
    Tensor weight; /* an even number of panels */
    Tensor scales; /* 8-bit weights only: [matrices, panels, spans, PANEL] */
    i64 span;      /* inputs that share a scale */
    Tensor bias;   /* float32 */
    Tensor order;  /* experts only: output rows, sorted by the matrix they use */
    Tensor starts; /* experts only: where each matrix begins in `order` */
    i64 fan_out;   /* output rows for each input row */
} Linear;

/* Up to BLOCK_ROWS rows that use one matrix, widened to float32. */
typedef struct {
    i64 matrix, rows, stride;
    float *x, *panel; /* `panel` has room for one in float32 */
    char *out[BLOCK_ROWS];
} Block;

INLINE void multiply(const i64 dtype, i64 rows, int panels, const Product *p, vec sums[][2]) {
    if (panels == 1) any_tile(rows, dtype, p, sums);
    else if (rows == 1) tile(1, 2, dtype, p, sums);
    else tile(2, 2, dtype, p, sums);
}

static __attribute__((noinline)) void multiply_any(i64 dtype, i64 rows, int panels, const Product *p, vec sums[][2]) {
    switch (dtype) {
    case FLOAT32: multiply(FLOAT32, rows, panels, p, sums); break;
    case BFLOAT16: multiply(BFLOAT16, rows, panels, p, sums); break;
    case FLOAT16: multiply(FLOAT16, rows, panels, p, sums); break;
    case INT8: multiply(INT8, rows, panels, p, sums); break;
    default: multiply(FLOAT8, rows, panels, p, sums);
    }
}

static void multiply_scaled(const Linear *a, i64 matrix, i64 panel, i64 rows, int panels, Product p, vec sums[][2]) {
    const i64 inputs = p.depth;
    vec part[TILE_ROWS][2];
    memset(sums, 0, sizeof part);
    for (i64 span = 0; span * a->span < inputs; span++) {
        p.depth = MIN(a->span, inputs - span * a->span);
        multiply_any(a->weight.dtype, rows, panels, &p, part);
        for (i64 i = 0; i < rows * panels; i++) {
            const vec *scale = (const vec *)at(&a->scales, matrix, panel + (i & (panels - 1)), span);
            sums[i][0] += part[i][0] * scale[0], sums[i][1] += part[i][1] * scale[1];
        }
        p.left += p.depth, p.right += p.depth * term_bytes(a->weight.dtype), p.ahead += p.depth * p.ahead_step;
    }
}

/* Many rows repay turning an 8-bit panel into float32 once. */
static void expand_panel(const Linear *a, i64 matrix, i64 panel, vec out[][2]) {
    const char *term = at(&a->weight, matrix, panel, 0);
    for (i64 k = 0, span = 0; k < a->weight.shape[2]; span++) {
        const vec *scale = (const vec *)at(&a->scales, matrix, panel, span);
        for (const i64 end = MIN(k + a->span, a->weight.shape[2]); k < end; k++, term += PANEL) {
            if (a->weight.dtype == INT8) load_term(INT8, term, out[k]);
            else load_term(FLOAT8, term, out[k]);
            out[k][0] *= scale[0], out[k][1] *= scale[1];
        }
    }
}

INLINE void store(const Linear *a, char *row, i64 panel, vec sums[2]) {
    const i64 column = panel * PANEL, count = a->out.shape[2] - column;
    for (i64 i = 0; a->bias.data && i < MIN(count, PANEL); i++) ((float *)sums)[i] += real(&a->bias, column + i, 0);
    if (count >= PANEL) narrow(row + column * a->out.item, (float *)sums, a->out.dtype, PANEL);
    else if (count > 0) narrow(row + column * a->out.item, (float *)sums, a->out.dtype, count);
}

static void multiply_block(const Linear *a, const Block *block, i64 first_panel, i64 end_panel) {
    const i64 inputs = a->weight.shape[2], term = term_bytes(a->weight.dtype), panel_bytes = inputs * term;
    const i64 tiles = ceil_div(block->rows, TILE_ROWS), step = ceil_div(term, tiles);
    const int panels = block->rows <= 2 ? 2 : 1; /* few rows alone would wait on each other's sums */
    for (i64 panel = first_panel; panel < end_panel; panel += panels) {
        const char *weights = at(&a->weight, block->matrix, panel, 0);
        const int expanded = a->scales.data && tiles > 2;
        if (expanded) expand_panel(a, block->matrix, panel, (vec(*)[2])block->panel);
        for (i64 t = 0, row = 0, rows; t < tiles; t++, row += rows) {
            rows = ceil_div(block->rows - row, tiles - t);
            /* Each tile fetches its share of the next panel, so memory never idles behind arithmetic. */
            const char *ahead = tiles == 1 ? weights + 1024 : weights + panel_bytes + t * step * inputs;
            Product p = {block->x + row * block->stride, block->stride, 1, weights, panel_bytes, inputs, ahead, step};
            vec sums[TILE_ROWS][2];
            if (expanded) p.right = (const char *)block->panel, multiply_any(FLOAT32, rows, 1, &p, sums);
            else if (a->scales.data) multiply_scaled(a, block->matrix, panel, rows, panels, p, sums);
            else multiply_any(a->weight.dtype, rows, panels, &p, sums);
            for (i64 r = 0; r < rows; r++)
                for (int i = 0; i < panels; i++) store(a, block->out[row + r], panel + i, sums[r * panels + i]);
        }
    }
}

INLINE i64 rows_of(const Linear *a, i64 matrix) {
    return a->order.data ? integer(&a->starts, matrix + 1, 0) - integer(&a->starts, matrix, 0) : a->x.shape[0];
}

static void load_block(const Linear *a, Block *block, i64 matrix, i64 first_row) {
    block->matrix = matrix;
    block->rows = MIN(BLOCK_ROWS, rows_of(a, matrix) - first_row);
    for (i64 i = 0; i < block->rows; i++) {
        i64 row = first_row + i, column = matrix;
        if (a->order.data) row = integer(&a->order, integer(&a->starts, matrix, 0) + row, 0), column = 0;
        widen(block->x + i * block->stride, at(&a->x, row / a->fan_out, column, 0), a->x.dtype, a->x.shape[2]);
        block->out[i] = at(&a->out, row, column, 0);
    }
}

KERNEL(packed_linear, Linear) {
    const i64 pairs = a->weight.shape[1] / 2, shares = MIN(omp_get_num_threads(), pairs);
    i64 blocks = 0;
    for (i64 matrix = 0; matrix < a->weight.shape[0]; matrix++) blocks += ceil_div(rows_of(a, matrix), BLOCK_ROWS);
    /* The extra cache line keeps rows out of each other's cache sets. */
    Block block = {.stride = round_up(a->x.shape[2], PANEL) + PANEL};
    block.x = scratch((BLOCK_ROWS + PANEL) * block.stride);
    block.panel = block.x + BLOCK_ROWS * block.stride;
    i64 matrix = 0, blocks_before = 0, loaded = -1;
#pragma omp for schedule(monotonic : dynamic)
    for (i64 task = 0; task < blocks * shares; task++) {
        const i64 index = task / shares, share = task % shares;
        if (index != loaded) {
            for (i64 own; index >= blocks_before + (own = ceil_div(rows_of(a, matrix), BLOCK_ROWS)); matrix++)
                blocks_before += own;
            load_block(a, &block, matrix, (index - blocks_before) * BLOCK_ROWS);
            loaded = index;
        }
        multiply_block(a, &block, pairs * share / shares * 2, pairs * (share + 1) / shares * 2);
    }
}

typedef struct {
    Tensor out, ids, weight;
} Embedding;

/* Reads a row back out of the panels, so a table tied to the output layer is stored once. */
KERNEL(packed_embedding, Embedding) {
    const i64 item = a->weight.item;
#pragma omp for
    for (i64 token = 0; token < a->out.shape[0]; token++) {
        i64 id = within(integer(&a->ids, token, 0), a->weight.shape[1] * PANEL), column = id % PANEL;
        if (a->weight.dtype == BFLOAT16) column = column % LANES * 2 + column / LANES;
        const char *source = at(&a->weight, 0, id / PANEL, 0) + column * item;
        char *out = at(&a->out, token, 0, 0);
        for (i64 i = 0; i < a->out.shape[1]; i++) {
            if (item == 2) ((uint16_t *)out)[i] = ((const uint16_t *)source)[i * PANEL];
            else ((uint32_t *)out)[i] = ((const uint32_t *)source)[i * PANEL];
        }
    }
}
