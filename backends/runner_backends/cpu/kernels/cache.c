/* Writes and reads the entries of an 8-bit KV cache. The stored bytes are those of CacheEncoding.encode. */
#include "cache.h"

#include "rounding.h"

/* Loads `count` floats, which may be fewer than a vector and may end at the end of their tensor. */
INLINE vec load_some(const float *source, i64 count) {
    if (count >= LANES) return VEC(source);
    float tail[LANES] = {0};
    memcpy(tail, source, count * sizeof(float));
    return VEC(tail);
}

INLINE const float *of_head(const Tensor *by_channel, i64 head) {
    return by_channel->data ? (const float *)at(by_channel, head, 0, 0) : NULL;
}

INLINE float *token_scale(const Part *part, Place place, i64 head) {
    return (float *)at(&part->token_scales, place.block, head, place.offset);
}

INLINE vec load_stored(const i64 dtype, const char *source) {
    if (dtype == FLOAT8) return load_float8(source);
    if (dtype == FLOAT8_AS_HALF) return load_float8_as_half(source);
    return from_int8(*(const bytes *)source);
}

/* `dtype` must be a literal at the call. */
INLINE void decode_as(const i64 dtype, const Part *part, Place place, i64 head, float *out) {
    const char *source = at(&part->data, place.block, head, place.offset);
    const float *scale = of_head(&part->scale, head), *zero = of_head(&part->zero_point, head);
    const float own_scale = scale ? 1 : *token_scale(part, place, head);
    const i64 size = part->data.shape[3];
    i64 i = 0;
    if (zero)
        for (; i + LANES <= size; i += LANES)
            VEC(out + i) = (load_stored(dtype, source + i) - VEC(zero + i)) * VEC(scale + i);
    else if (scale)
        for (; i + LANES <= size; i += LANES) VEC(out + i) = load_stored(dtype, source + i) * VEC(scale + i);
    else
        for (; i + LANES <= size; i += LANES) VEC(out + i) = load_stored(dtype, source + i) * own_scale;
    for (; i < size; i++) {
        const char alone[LANES] = {source[i]};
        out[i] = (load_stored(dtype, alone)[0] - (zero ? zero[i] : 0)) * (scale ? scale[i] : own_scale);
    }
}

void decode_part(const Part *part, Place place, i64 head, float *out) {
    const Tensor *data = &part->data;
    const i64 dtype = loaded_as(data);
    if (dtype == INT8) decode_as(INT8, part, place, head, out);
    else if (dtype == FLOAT8) decode_as(FLOAT8, part, place, head, out);
    else if (dtype == FLOAT8_AS_HALF) decode_as(FLOAT8_AS_HALF, part, place, head, out);
    else widen(out, at(data, place.block, head, place.offset), data->dtype, data->shape[3]);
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
