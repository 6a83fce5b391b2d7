/* LoRA: each token gets the term of its own adapter. runner_strategies/adapters.py defines what it computes.
   `down` is LoRA's matrix A, and `up` is B.

   Tokens are taken in blocks. Within one, those with the same adapter form tiles, which share the loads of its
   matrices. Threads divide the matrices and not the tokens, so in decoding each reads only its share from memory. */
#include "tensor.h"

enum { BLOCK = 64, TILE = LANES / 4, ROWS = 4, STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    Tensor out, reduced, x, down, up, ranks, starts, slots; /* `reduced` is scratch: float32 [T, heads, P * R] */
} LowRank;

typedef struct {
    i64 slot, rank, count, token[TILE]; /* beyond `count`, the first token repeats */
    i64 is_first;                       /* of its adapter's tiles in the block */
} Tile;

/* Fills `tiles` for the block that begins at `first`, an adapter's one after another. Returns their number. */
static i64 tiles_of(const LowRank *a, i64 first, Tile *tiles) {
    const i64 tokens = MIN(BLOCK, a->x.shape[0] - first);
    i64 slots[BLOCK], count = 0;
    for (i64 i = 0; i < tokens; i++) slots[i] = integer(&a->slots, first + i, 0);
    for (i64 i = 0; i < tokens; i++) {
        const i64 slot = slots[i], is_valid = 0 <= slot && slot < a->ranks.shape[0];
        const i64 rank = is_valid ? MIN(integer(&a->ranks, slot, 0), a->up.shape[2]) : 0;
        for (i64 j = i, found = 0; rank && j < tokens; j++) {
            if (slots[j] != slot) continue;
            if (found++ % TILE == 0) {
                tiles[count] = (Tile){slot, rank, .is_first = found == 1};
                for (i64 t = 0; t < TILE; t++) tiles[count].token[t] = first + j;
                count++;
            }
            Tile *tile = &tiles[count - 1];
            tile->token[tile->count++] = first + j, slots[j] = -1;
        }
    }
    return count;
}

/* Loads a vector of which only `count` values may exist. The others are zero. */
INLINE vec load_part(const i64 dtype, const char *source, i64 count) {
    if (count >= LANES) return load_as(dtype, source);
    char tail[sizeof(vec)] = {0};
    memcpy(tail, source, MAX(count, 0) * (dtype == FLOAT32 ? 4 : 2));
    return load_as(dtype, tail);
}

/* The products of `width` tokens with `rows` consecutive rows of A. The tokens' inputs lie `padded` floats apart. */
INLINE void reduce(const i64 dtype, const i64 width, const LowRank *a, const Tile *tile, i64 head, i64 first, i64 rows,
                   const float *x, i64 padded) {
    const i64 size = a->down.shape[3], item = dtype == FLOAT32 ? 4 : 2;
    const char *row[ROWS];
    vec sums[TILE][ROWS] = {0};
    UNROLL for (i64 r = 0; r < ROWS; r++) row[r] = at(&a->down, tile->slot, head, first + MIN(r, rows - 1));
    i64 i = 0;
    for (; i + LANES <= size; i += LANES)
        UNROLL for (i64 r = 0; r < ROWS; r++) {
            const vec weights = load_as(dtype, row[r] + i * item);
            UNROLL for (i64 t = 0; t < width; t++) ADD_PRODUCT(sums[t][r], VEC(x + t * padded + i), weights);
        }
    UNROLL for (i64 r = 0; r < ROWS; r++) {
        const vec tail = i < size ? load_part(dtype, row[r] + i * item, size - i) : splat(0);
        UNROLL for (i64 t = 0; t < width; t++) {
            if (i < size) ADD_PRODUCT(sums[t][r], VEC(x + t * padded + i), tail);
            if (r < rows && t < tile->count)
                *(float *)at(&a->reduced, tile->token[t], head, first + r) = sum_lanes(sums[t][r]);
        }
    }
}

/* Adds the term of `width` tokens to `count` outputs, which are at most a strip and lie within one part. */
INLINE void expand(const i64 dtype, const i64 width, const LowRank *a, const Tile *tile, i64 head, i64 part, i64 first,
                   const i64 count) {
    const i64 item = dtype == FLOAT32 ? 4 : 2;
    const char *row = at(&a->up, tile->slot, head, 0) + first * item;
    const float *reduced[TILE];
    vec sums[TILE][STRIP_VECTORS] = {0};
    UNROLL for (i64 t = 0; t < width; t++)
        reduced[t] = (const float *)at(&a->reduced, tile->token[t], head, part * a->up.shape[2]);
    for (i64 r = 0; r < tile->rank; r++, row += a->up.stride[2] * item)
        UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) {
            const vec weights = load_part(dtype, row + v * LANES * item, count - v * LANES);
            UNROLL for (i64 t = 0; t < width; t++) ADD_PRODUCT(sums[t][v], splat(reduced[t][r]), weights);
        }
    UNROLL for (i64 t = 0; t < width; t++) {
        if (t >= tile->count) break;
        char *out = at(&a->out, tile->token[t], head, first);
        float strip[STRIP];
        if (count < STRIP) memset(strip, 0, sizeof strip);
        widen(strip, out, a->out.dtype, count);
        UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) VEC(strip + v * LANES) += sums[t][v];
        narrow(out, strip, a->out.dtype, count);
    }
}

/* One thread's share of A's rows, for one tile. */
INLINE void reduce_share(const i64 dtype, const LowRank *a, const Tile *tile, i64 head, i64 share, const Member *me) {
    const i64 inputs = a->x.shape[2], padded = round_up(inputs, LANES), most = a->up.shape[2];
    const i64 in_part = ceil_div(tile->rank, ROWS), groups = in_part * a->starts.shape[0];
    const i64 begin = share_start(me, share, groups), end = share_start(me, share + 1, groups);
    float *x = scratch(TILE * padded);
    for (i64 t = 0; begin < end && t < (tile->count > 1 ? TILE : 1); t++)
        widen(x + t * padded, at(&a->x, tile->token[t], head, 0), a->x.dtype, inputs);
    for (i64 group = begin; group < end; group++) {
        const i64 within_part = group % in_part * ROWS, first = group / in_part * most + within_part;
        const i64 rows = MIN(tile->rank - within_part, ROWS);
        if (tile->is_first && group + 1 < end) /* these matrices are too small for the hardware to get ahead */
            fetch_far(at(&a->down, tile->slot, head, first + ROWS), ROWS * inputs * a->down.item);
        if (tile->count > 1) reduce(dtype, TILE, a, tile, head, first, rows, x, padded);
        else reduce(dtype, 1, a, tile, head, first, rows, x, padded);
    }
}

/* One thread's share of the outputs, for one tile. */
INLINE void expand_share(const i64 dtype, const LowRank *a, const Tile *tile, i64 head, i64 share, const Member *me) {
    const i64 outputs = a->out.shape[2], parts = a->starts.shape[0], strips = ceil_div(outputs, STRIP);
    const i64 begin = share_start(me, share, strips) * STRIP;
    const i64 end = MIN(share_start(me, share + 1, strips) * STRIP, outputs);
    for (i64 r = 0; tile->is_first && r < tile->rank; r++)
        fetch_far(at(&a->up, tile->slot, head, r) + begin * a->up.item, (end - begin) * a->up.item);
    for (i64 part = 0; part < parts; part++) {
        const i64 last = MIN(end, part + 1 < parts ? integer(&a->starts, part + 1, 0) : outputs);
        for (i64 first = MAX(begin, integer(&a->starts, part, 0)); first < last; first += STRIP) {
            if (last - first < STRIP) expand(dtype, TILE, a, tile, head, part, first, last - first);
            else if (tile->count > 1) expand(dtype, TILE, a, tile, head, part, first, STRIP);
            else expand(dtype, 1, a, tile, head, part, first, STRIP);
        }
    }
}

INLINE void add_as(const i64 dtype, const LowRank *a, Member *me) {
    const i64 heads = a->x.shape[1], in_block = heads * me->size;
    Tile tiles[BLOCK];
    for (i64 is_second = 0; is_second < 2; is_second++)
        EACH_ROW(task, ceil_div(a->x.shape[0], BLOCK) * in_block) {
            const i64 count = tiles_of(a, task / in_block * BLOCK, tiles);
            const i64 head = task % in_block / me->size, share = task % me->size;
            for (i64 i = 0; i < count; i++) {
                if (is_second) expand_share(dtype, a, &tiles[i], head, share, me);
                else reduce_share(dtype, a, &tiles[i], head, share, me);
            }
        }
}

KERNEL(add_low_rank, LowRank) {
    if (a->down.dtype == FLOAT32) add_as(FLOAT32, a, me);
    else if (a->down.dtype == BFLOAT16) add_as(BFLOAT16, a, me);
    else add_as(FLOAT16, a, me);
}
