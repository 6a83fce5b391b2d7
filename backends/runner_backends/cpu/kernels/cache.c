/* Writes and reads the entries of an 8-bit KV cache. The stored bytes are those of CacheEncoding.encode. */
#include "cache.h"

#include "rounding.h"
#include "shuffles.h"

/* Loads `count` floats, which may be fewer than a vector and may end at the end of their tensor. */
INLINE vec load_some(const float *source, i64 count) { return load_bytes((const char *)source, count * 4); }

INLINE const float *of_head(const Tensor *by_channel, i64 head) {
    return by_channel->data ? (const float *)at(by_channel, head, 0, 0) : NULL;
}

INLINE float *token_scale(const Part *part, Place place, i64 head) {
    return (float *)at(&part->token_scales, place.block, head, place.offset);
}

/* Loads a panel of stored values, in order. FLOAT8_AS_HALF leaves them too small by its gain. */
INLINE void load_stored(const i64 dtype, const char *source, Columns out) {
    if (dtype == FLOAT8) out[0] = load_float8(source), out[1] = load_float8(source + LANES);
    else load_term(dtype, source, out);
}

/* Decodes `width` channels of a run, from `channel` on. The const arguments must be literals, but for a last panel. */
INLINE void decode_panel(const i64 stored, const int by_token, const Part *part, const Decoding *run, i64 channel,
                         const i64 width) {
    const float gain = stored == FLOAT8_AS_HALF ? FLOAT8_AS_HALF_GAIN : 1;
    const float *scales = of_head(&part->scale, run->head), *zeros = of_head(&part->zero_point, run->head);
    Columns scale = {0}, zero = {0}, x;
    UNROLL for (int h = 0; h < 2; h++) {
        if (!by_token) scale[h] = load_some(scales + channel + h * LANES, width - h * LANES) * gain;
        if (!by_token && zeros) zero[h] = load_some(zeros + channel + h * LANES, width - h * LANES) / gain;
    }
    const i64 step = part->data.stride[2], scale_step = part->token_scales.stride[2], stride = run->stride;
    const int is_wide = run->dtype == FLOAT32;
    const char *entry = at(&part->data, run->place.block, run->head, run->place.offset) + channel;
    const float *own_scale = by_token ? token_scale(part, run->place, run->head) : NULL;
    const char *const *ahead = channel ? NULL : run->ahead;
    char *out = run->out + channel * (is_wide ? 4 : 2);
    for (i64 i = 0, count = run->count; i < count; i++, entry += step, out += stride) {
        char tail[PANEL] = {0};
        if (ahead) fetch_far(ahead[i], 1);
        load_stored(stored, width < PANEL ? memcpy(tail, entry, width) : entry, x);
        UNROLL for (int h = 0; h < 2; h++)
            x[h] = by_token ? x[h] * (own_scale[i * scale_step] * gain) : (x[h] - zero[h]) * scale[h];
        if (width < PANEL) narrow(out, (const float *)x, run->dtype, width);
        else if (is_wide) VEC(out) = x[0], VEC(out + sizeof(vec)) = x[1];
        else VEC(out) = pack_bfloat16(x[0], x[1]);
    }
}

INLINE void decode_as(const i64 stored, const Part *part, const Decoding *run) {
    const i64 size = part->data.shape[3], whole = size / PANEL * PANEL;
    for (i64 channel = 0; channel < whole; channel += PANEL) {
        if (part->scale.data) decode_panel(stored, 0, part, run, channel, PANEL);
        else decode_panel(stored, 1, part, run, channel, PANEL);
    }
    if (whole < size) decode_panel(stored, !part->scale.data, part, run, whole, size - whole);
}

void decode_run(const Part *part, const Decoding *run) {
    const Tensor *data = &part->data;
    const i64 stored = loaded_as(data), size = data->shape[3];
    if (stored == INT8) return decode_as(INT8, part, run);
    if (stored == FLOAT8) return decode_as(FLOAT8, part, run);
    if (stored == FLOAT8_AS_HALF) return decode_as(FLOAT8_AS_HALF, part, run);
    float row[round_up(size, LANES)];
    for (i64 i = 0; i < run->count; i++) {
        widen(row, at(data, run->place.block, run->head, run->place.offset + i), stored, size);
        narrow(run->out + i * run->stride, row, run->dtype, size);
    }
}

/* Returns the FP8 e4m3 code of each value, which must be within that type's range. */
INLINE ivec to_float8(vec x) {
    const vec size = nearest(TO_FLOAT8, (vec)((uvec)x & 0x7fffffff));
    const ivec normal = ((ivec)size >> 20) - (120 << 3), subnormal = __builtin_convertvector(size * 0x1p9f, ivec);
    const vec code = choose(size < 0x1p-6f, (vec)subnormal, (vec)normal);
    return (ivec)choose(x != x, (vec)((ivec){0} + 0x7f), code) | (ivec)((uvec)x >> 24 & 0x80);
}

/* Stores one head of an entry from `source`, which has `dtype`. `row` is scratch. */
static void encode_part(const Part *part, Place place, i64 head, const char *source, i64 dtype, float *row) {
    const i64 size = part->data.shape[3], is_float = part->data.dtype == FLOAT8;
    char *out = at(&part->data, place.block, head, place.offset);
    widen(row, source, dtype, size);
    if (part->data.item > 1) return narrow(out, row, part->data.dtype, size);
    const float least = is_float ? -FLOAT8_LARGEST : INT8_MIN, largest = is_float ? FLOAT8_LARGEST : INT8_MAX;
    const float *scale = of_head(&part->scale, head), *zero = of_head(&part->zero_point, head);
    vec divisor = {0};
    if (!scale) {
        for (i64 i = 0; i < size; i += LANES) divisor = vmax(vmax(VEC(row + i), -VEC(row + i)), divisor);
        divisor = splat(*token_scale(part, place, head) = MAX(max_lanes(divisor) / largest, SMALLEST_SCALE));
    }
    for (i64 i = 0; i < size; i += LANES) {
        if (scale) divisor = load_some(scale + i, size - i);
        vec x = VEC(row + i) / divisor;
        if (zero) x += load_some(zero + i, size - i);
        x = clamp(x, least, largest);
        ivec codes = __builtin_convertvector(nearest(TO_INTEGER, x), ivec);
        if (is_float) codes = to_float8(x);
        const bytes stored = __builtin_convertvector(low_halves((uvec)codes & 255), bytes);
        if (i + LANES <= size) *(bytes *)(out + i) = stored;
        else memcpy(out + i, &stored, size - i);
    }
}

typedef struct {
    QuantizedCache cache;
    Tensor keys, values; /* [tokens, heads, size], for the two parts */
    Tensor slots;
} WriteQuantized;

KERNEL(write_quantized, WriteQuantized) {
    const i64 heads = a->values.shape[1];
    float *row = scratch(round_up(MAX(a->keys.shape[2], a->values.shape[2]), LANES));
    EACH_ROW(task, a->values.shape[0] * heads) {
        const i64 token = task / heads, head = task % heads, slot = integer(&a->slots, token, 0);
        if (slot < 0) continue;
        const Place place = place_of_slot(&a->cache.values.data, slot);
        encode_part(&a->cache.values, place, head, at(&a->values, token, head, 0), a->values.dtype, row);
        if (a->cache.keys.data.data)
            encode_part(&a->cache.keys, place, head, at(&a->keys, token, head, 0), a->keys.dtype, row);
    }
}

typedef struct {
    Tensor out; /* [tokens, heads, key size] */
    QuantizedCache cache;
    Tensor table; /* one row */
    i64 start;
} ReadQuantized;

KERNEL(read_quantized, ReadQuantized) {
    float *row = scratch(a->out.shape[2] + LANES);
    EACH_ROW(token, a->out.shape[0]) {
        const Place place = place_of(&a->cache.values.data, &a->table, 0, a->start + token);
        for (i64 head = 0; head < a->out.shape[1]; head++) {
            decode_key(&a->cache, place, head, row);
            narrow(at(&a->out, token, head, 0), row, a->out.dtype, a->out.shape[2]);
        }
    }
}
