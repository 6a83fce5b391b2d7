/* Attention over one chunk of the context. Both products take the cache a strip at a time: it is rearranged into a
   small buffer, which all the task's queries then multiply. A strip of keys has one key in each lane, and a strip of
   values has one channel. */
#include "attend_ahead.h"
#include "shuffles.h"

/* A tile is ROWS queries times one strip, and its sums take three quarters of the registers. */
enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, ROWS = 2 * TILE_ROWS / STRIP_VECTORS };

typedef vec Term[STRIP_VECTORS]; /* one row of a strip */

/* Some consecutive queries of the task. Between them they see the chunk's keys from `first` to `end`. */
typedef struct {
    i64 query, rows, first, end;
} Tile;

typedef struct {
    i64 start, first, end; /* its position, and the keys that the task sees, counted from there */
    i64 dtype;
    /* Each key and value. Unwritten memory may hold NaN, so those that no query sees repeat one that is seen. */
    const char *keys[CHUNK], *values[CHUNK];
    Tile tiles[TASK_QUERIES / ROWS];
    i64 tile_count;
    float (*scores)[CHUNK]; /* for each query; they become its weights */
    Term *strip;
    Lines ahead;
} Chunk;

/* The length of a row of an 8-bit cache after `decode_run`: a key and then a value, unless the key holds the value. */
INLINE i64 decoded_floats(const Attention *a) {
    return query_floats(a) + (a->cache.is_latent ? 0 : round_up(a->values.shape[3], LANES));
}

INLINE i64 strip_floats(const Attention *a) { return MAX(round_up(a->query.shape[2], PANEL), CHUNK) * STRIP; }

INLINE i64 lines_floats(const Attention *a) { return round_up(most_lines(a) * sizeof(Line) / 4, 16); }

i64 chunk_floats(const Attention *a) {
    return lines_floats(a) + strip_floats(a) + TASK_QUERIES * CHUNK + is_quantized(a) * CHUNK * decoded_floats(a);
}

/* Converts a run of an 8-bit cache into the chunk's rows from `first` on. */
static void decode_entries(const Attention *a, Chunk *c, Decoding run, i64 first, char *decoded) {
    const i64 item = c->dtype == FLOAT32 ? 4 : 2;
    run.dtype = c->dtype, run.stride = decoded_floats(a) * item;
    char *key = decoded + first * run.stride, *value = key + (a->cache.is_latent ? 0 : query_floats(a) * item);
    for (i64 i = 0; i < run.count; i++)
        c->keys[first + i] = key + i * run.stride, c->values[first + i] = value + i * run.stride;
    run.out = value, run.ahead = take_lines(&c->ahead, run.count);
    decode_run(&a->cache.values, &run);
    run.out = key + (a->cache.is_latent ? a->values.shape[3] * item : 0), run.ahead = take_lines(&c->ahead, run.count);
    if (a->cache.keys.data.data) decode_run(&a->cache.keys, &run);
}

INLINE void list_rows(const Tensor *cache, const Decoding *run, const char *rows[]) {
    const char *row = at(cache, run->place.block, run->head, run->place.offset);
    for (i64 i = 0, count = run->count, step = cache->stride[2] * cache->item; i < count; i++) rows[i] = row + i * step;
}

/* Fills in the chunk's keys and values. An 8-bit cache is converted into `decoded`, and any other is read in place. */
static void find_entries(const Attention *a, const Task *t, Chunk *c, char *decoded) {
    Keys keys = t->keys;
    Decoding run = {.head = keys.kv_head};
    keys.first = c->start + c->first, keys.end = c->start + c->end;
    for (; keys.first < keys.end; keys.first += run.count) {
        const i64 first = keys.first - c->start;
        run.count = find_run(a, &keys, &run.place);
        if (is_quantized(a)) decode_entries(a, c, run, first, decoded);
        else list_rows(&a->keys, &run, c->keys + first), list_rows(&a->values, &run, c->values + first);
    }
    for (i64 i = c->first; i % PANEL; i--) c->keys[i - 1] = c->keys[i], c->values[i - 1] = c->values[i];
    for (i64 i = c->end; i % PANEL; i++) c->keys[i] = c->keys[c->end - 1], c->values[i] = c->values[c->end - 1];
}

/* Loads the vector at `channel` of a row as float32, with zeros beyond `size`. */
INLINE vec load_channels(const i64 dtype, const char *row, i64 channel, i64 size) {
    const i64 item = dtype == FLOAT32 ? 4 : 2;
    if (channel + LANES <= size) return load_as(dtype, row + channel * item);
    const vec tail = load_bytes(row + channel * item, (size - channel) * item);
    return load_as(dtype, (const char *)&tail);
}

/* Transposes LANES keys into one vector of each term. bfloat16 moves in pairs, and is widened afterwards if need be. */
INLINE void pack_keys_as(const i64 dtype, Chunk *c, i64 first, i64 size, i64 column) {
    const char *const *keys = c->keys + first;
    Term *terms = c->strip;
    const int in_pairs = dtype == BFLOAT16 || dtype == TWO_BFLOAT16;
    for (i64 d = 0; d < size; d += in_pairs ? PANEL : LANES) {
        vec v[LANES];
        if (!in_pairs) UNROLL for (int i = 0; i < LANES; i++) v[i] = load_channels(dtype, keys[i], d, size);
        else if (d + PANEL <= size) UNROLL for (int i = 0; i < LANES; i++) v[i] = VEC(keys[i] + 2 * d);
        else UNROLL for (int i = 0; i < LANES; i++) v[i] = load_bytes(keys[i] + 2 * d, 2 * (size - d));
        fetch_lines(&c->ahead, LANES / 2 >> NARROW);
        transpose(v);
        UNROLL for (int i = 0; i < LANES; i++) {
            if (dtype == BFLOAT16) (*terms++)[column] = (vec)((uvec)v[i] << 16), v[i] = (vec)((uvec)v[i] & 0xffff0000);
            (*terms++)[column] = v[i];
        }
    }
}

/* Copies `size` channels, from `d` on, of LANES values into the strip. With TWO_BFLOAT16, a term holds two values. */
INLINE void pack_values_as(const i64 dtype, Chunk *c, i64 first, i64 d, const i64 size) {
    const int in_twos = dtype == TWO_BFLOAT16;
    const Line *ahead = take_lines(&c->ahead, LANES >> NARROW);
    Term *term = c->strip + (first >> in_twos);
    for (i64 i = 0; i < LANES; i += 1 + in_twos, term++) {
        const i64 offset = d * (dtype == FLOAT32 ? 4 : 2);
        const char *row = c->values[first + i] + offset, *second = c->values[first + i + in_twos] + offset;
        UNROLL for (int j = 0; j <= in_twos; j++) fetch_far(ahead[(i + j) >> NARROW], 1);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v += 1 + in_twos) {
            const i64 done = 2 * v * LANES, left = 2 * size - done; /* in bytes of bfloat16 */
            if (in_twos) zip_halves(load_bytes(row + done, left), load_bytes(second + done, left), *term + v);
            else (*term)[v] = load_channels(dtype, row, v * LANES, size);
        }
    }
}

/* Calls a function whose first argument must be a literal type. */
#define WITH_TYPE(dtype, function, ...) \
    (TWO_AT_ONCE && dtype == TWO_BFLOAT16 ? function(TWO_BFLOAT16, __VA_ARGS__) \
     : dtype == BFLOAT16                  ? function(BFLOAT16, __VA_ARGS__) \
     : dtype == FLOAT16                   ? function(FLOAT16, __VA_ARGS__) \
                                          : function(FLOAT32, __VA_ARGS__))

/* A product prefetches a line for each term, or for every few terms if they are smaller. */
INLINE i64 line_of_term(int in_twos, i64 term) { return term >> (NARROW + !in_twos); }

/* The operands of a tile. Strides count floats. */
typedef struct {
    const float *left;
    i64 left_stride;
    const Term *right;
    i64 depth;
    float *out;
    i64 out_stride;
    const Line *ahead;
} Operands;

/* Unlike `multiply_tile`, this writes each row where it is wanted. The const arguments must be literals at the call. */
INLINE void multiply_as(const int in_twos, const int rows, const int vectors, const Operands *o) {
    vec sums[ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    const float *left = o->left;
    const Line *ahead = o->ahead;
    const i64 stride = o->left_stride;
    const Term *term = o->right;
    for (i64 k = 0, depth = o->depth; k < depth; k++, term++, left++) {
        vec x[ROWS];
        fetch_far(ahead[line_of_term(in_twos, k)], 1);
        UNROLL for (int r = 0; r < rows; r++) x[r] = splat(left[r * stride]);
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec column = (*term)[v];
            UNROLL for (int r = 0; r < rows; r++) {
                if (in_twos) ADD_TWO_PRODUCTS(sums[r][v], x[r], column);
                else ADD_PRODUCT(sums[r][v], x[r], column);
            }
        }
    }
    float *out = o->out;
    const i64 out_stride = o->out_stride;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) VEC(out + r * out_stride + v * LANES) = sums[r][v];
}

INLINE void multiply_rows(const int in_twos, i64 rows, const int vectors, const Operands *o) {
    if (rows == 1) multiply_as(in_twos, 1, vectors, o);
    else if (rows == 2) multiply_as(in_twos, 2, vectors, o);
    else if (rows == 3 || ROWS == 3) multiply_as(in_twos, 3, vectors, o);
    else if (rows == 4) multiply_as(in_twos, 4, vectors, o);
    else if (rows == 5) multiply_as(in_twos, 5, vectors, o);
    else multiply_as(in_twos, 6, vectors, o);
}

/* Computes at least `columns` columns of the tile: half of the strip or all of it. */
static void multiply(int in_twos, i64 rows, i64 columns, const Operands *o) {
    if (TWO_AT_ONCE && in_twos) columns > PANEL ? multiply_rows(1, rows, 4, o) : multiply_rows(1, rows, 2, o);
    else columns > PANEL ? multiply_rows(0, rows, 4, o) : multiply_rows(0, rows, 2, o);
}

static void score(const Attention *a, const Task *t, Chunk *c) {
    const int in_twos = attends_in_twos(a);
    const i64 size = a->query.shape[2], dtype = in_twos ? TWO_BFLOAT16 : c->dtype, stride = query_floats(a);
    const i64 depth = in_twos ? ceil_div(size, 2) : size;
    for (i64 first = c->first / PANEL * PANEL; first < c->end; first += STRIP) {
        for (i64 key = first; key < MIN(first + STRIP, round_up(c->end, PANEL)); key += LANES) {
            WITH_TYPE(dtype, pack_keys_as, c, key, size, (key - first) / LANES);
        }
        for (const Tile *tile = c->tiles; tile < c->tiles + c->tile_count; tile++) {
            if (tile->end <= first || tile->first >= first + STRIP) continue;
            const Operands o = {t->queries + tile->query * stride, stride, c->strip, depth,
                                c->scores[tile->query] + first, CHUNK,
                                take_lines(&c->ahead, line_of_term(in_twos, depth))};
            multiply(in_twos, tile->rows, tile->end - first, &o);
        }
    }
}

/* Whether a score is only its product times a positive number. If so, the softmax applies that itself. */
INLINE int scales_late(const Attention *a) { return a->scale > 0 && !a->soft_cap && !a->slopes.data; }

/* Masks query q's scores from `first` to `end`, and returns the largest. */
INLINE float mask_row(const Task *t, const Chunk *c, i64 q, i64 first, i64 end) {
    const int32_t low = t->first[q] - c->start, high = t->end[q] - c->start;
    float *row = c->scores[q];
    vec top = splat(-1e30f);
    for (int32_t i = first; i < end; i += LANES) {
        vec scores = VEC(row + i);
        if (i < low || i + LANES > high) {
            const ivec visible = (uvec)(LANE_NUMBERS + i - low) < (uint32_t)(high - low);
            VEC(row + i) = scores = choose(visible, scores, splat(-INFINITY));
        }
        top = vmax(scores, top);
    }
    return max_lanes(top);
}

/* Computes e^(x * scale) for x <= 0. A weight that will be rounded to bfloat16 needs only five digits. */
INLINE vec weight_of(const int in_twos, vec x, float scale) {
#ifdef __AVX512BF16__
    if (in_twos) {
        const vec power = x * (scale * 1.44269504f), f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
        const vec series = 1 + f * (0.69304482f + f * (0.24128037f + f * (0.05224213f + f * 0.0134269f)));
        return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, splat(-125), _CMP_NLT_UQ), series, power);
    }
#endif
    return vexp(x * scale);
}

/* Turns a tile's products into weights, in place. `in_twos` must be a literal at the call. */
INLINE void weigh(const int in_twos, const Attention *a, const Task *t, Chunk *c, const Tile *tile, float *partials) {
    const i64 first = tile->first / PANEL * PANEL, end = round_up(tile->end, PANEL), last = tile->query + tile->rows;
    const int is_late = scales_late(a);
    const float scale = is_late ? a->scale : 1;
    float tops[ROWS];
    for (i64 q = tile->query; q < last; q++) {
        for (i64 i = first; !is_late && i < end; i += LANES)
            VEC(c->scores[q] + i) = scores_of(a, t, q, c->start + i, VEC(c->scores[q] + i));
        tops[q - tile->query] = mask_row(t, c, q, first, end);
    }
    for (i64 q = tile->query; q < last; q++) {
        const float top = tops[q - tile->query];
        float *row = c->scores[q];
        vec total = {0};
        fetch_lines(&c->ahead, 16);
        for (i64 i = first; i < end; i += PANEL) {
            Columns weights;
            UNROLL for (int h = 0; h < 2; h++) weights[h] = weight_of(in_twos, VEC(row + i + h * LANES) - top, scale);
            total += weights[0] + weights[1];
            if (in_twos) VEC(row + i / 2) = pack_bfloat16(weights[0], weights[1]);
            else VEC(row + i) = weights[0], VEC(row + i + LANES) = weights[1];
        }
        *partial_at(a, partials, q) = (Partial){top * scale, sum_lanes(total)};
    }
}

static void add_values(const Attention *a, Chunk *c, float *partials) {
    const int in_twos = attends_in_twos(a); /* as a shift, it turns a key's index into a term's */
    const i64 size = a->values.shape[3], dtype = in_twos ? TWO_BFLOAT16 : c->dtype;
    for (i64 d = 0; d < size; d += STRIP) {
        for (i64 key = c->first / LANES * LANES; key < c->end; key += LANES) {
            if (d + STRIP <= size) WITH_TYPE(dtype, pack_values_as, c, key, d, STRIP);
            else WITH_TYPE(dtype, pack_values_as, c, key, d, size - d);
        }
        for (const Tile *tile = c->tiles; tile < c->tiles + c->tile_count; tile++) {
            const i64 first = tile->first >> in_twos, end = (tile->end + in_twos) >> in_twos;
            const Operands o = {c->scores[tile->query] + first, CHUNK, c->strip + first, end - first,
                                partial_at(a, partials, tile->query)->out + d, partial_floats(a),
                                take_lines(&c->ahead, line_of_term(in_twos, end - first))};
            multiply(in_twos, tile->rows, size - d, &o);
        }
    }
}

/* Divides the queries evenly into tiles, and leaves out the tiles that see none of the chunk. */
static void make_tiles(const Attention *a, const Task *t, Chunk *c, float *partials) {
    c->tile_count = 0;
    for (i64 q = 0, left = ceil_div(t->count, ROWS), rows; left; q += rows, left--) {
        rows = ceil_div(t->count - q, left);
        const Tile tile = {q, rows, MAX(t->first[q] - c->start, 0), MIN(t->end[q + rows - 1] - c->start, CHUNK)};
        if (tile.first < tile.end && c->first < c->end) c->tiles[c->tile_count++] = tile;
        else for (i64 i = q; i < q + rows; i++) partial_at(a, partials, i)->total = 0;
    }
}

void attend_chunk(const Attention *a, Task *t, i64 start, float *partials, float *work) {
    Chunk c;
    c.start = start, c.first = MAX(t->keys.first - start, 0), c.end = MIN(t->keys.end - start, CHUNK);
    c.dtype = !is_quantized(a) ? a->keys.dtype : attends_in_twos(a) ? BFLOAT16 : FLOAT32;
    c.strip = (Term *)(work + lines_floats(a)), c.scores = (float(*)[CHUNK])((float *)c.strip + strip_floats(a));
    make_tiles(a, t, &c, partials);
    if (!c.tile_count) return;
    /* Prefetching runs at least this chunk's length ahead. It is behind only if the task came unexpectedly. */
    if (t->unfetched[0].first < start + c.end) {
        c.ahead = list_lines(a, t, MIN(start + c.end - t->unfetched[0].first, CHUNK), (Line *)work);
        fetch_remaining(&c.ahead);
    }
    c.ahead = list_lines(a, t, c.end - c.first, (Line *)work);
    find_entries(a, t, &c, (char *)(c.scores + TASK_QUERIES));
    score(a, t, &c);
    for (const Tile *tile = c.tiles; tile < c.tiles + c.tile_count; tile++)
        attends_in_twos(a) ? weigh(1, a, t, &c, tile, partials) : weigh(0, a, t, &c, tile, partials);
    add_values(a, &c, partials);
    fetch_remaining(&c.ahead);
}
