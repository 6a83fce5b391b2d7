/* A kernel's view of a tensor, and conversion of rows between their stored type and float32. */
#pragma once
#include "team.h"

/* In the order of DTYPES in library.py. */
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8, INT32, INT64, UINT8, FLOAT8_E8M0, DTYPES };

/* `item` is the size of an element in bytes. Strides count elements, and the last one is 1. An optional tensor that was
   not given has null `data`. */
typedef struct {
    char *data;
    i64 dtype, item, shape[4], stride[4];
} Tensor;

INLINE char *at(const Tensor *t, i64 i, i64 j, i64 k) {
    return t->data + (i * t->stride[0] + j * t->stride[1] + k * t->stride[2]) * t->item;
}

INLINE i64 integer(const Tensor *t, i64 i, i64 j) {
    const char *address = at(t, i, j, 0);
    return t->dtype == INT32 ? *(const int32_t *)address : *(const i64 *)address;
}

/* Clamps an index. A plugin's wrong index then gives a wrong row, but never an access outside the tensor. */
INLINE i64 within(i64 index, i64 size) { return MAX(0, MIN(index, size - 1)); }

INLINE float real(const Tensor *t, i64 i, i64 j) { return *(const float *)at(t, i, j, 0); }

INLINE vec load_as(const i64 dtype, const char *source) {
    if (dtype == FLOAT32) return VEC(source);
    return dtype == BFLOAT16 ? from_bfloat16(*(const halves *)source) : from_float16(*(const halves *)source);
}

INLINE void widen_as(const i64 dtype, float *out, const char *source, i64 count) {
    const i64 item = dtype == FLOAT32 ? 4 : 2;
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) VEC(out + i) = load_as(dtype, source + i * item);
    if (i == count) return;
    char tail[sizeof(vec)] = {0};
    memcpy(tail, source + i * item, (count - i) * item);
    VEC(out + i) = load_as(dtype, tail);
}

/* Converts `count` values to float32. It writes whole vectors, so `out` is padded with zeros to a multiple of LANES. */
INLINE void widen(float *out, const char *source, i64 dtype, i64 count) {
    if (dtype == FLOAT32) widen_as(FLOAT32, out, source, count);
    else if (dtype == BFLOAT16) widen_as(BFLOAT16, out, source, count);
    else widen_as(FLOAT16, out, source, count);
}

INLINE void store_as(const i64 dtype, char *out, vec x) {
    if (dtype == FLOAT32) VEC(out) = x;
    else *(halves *)out = dtype == BFLOAT16 ? to_bfloat16(x) : to_float16(x);
}

INLINE void narrow_as(const i64 dtype, char *out, const float *source, i64 count) {
    const i64 item = dtype == FLOAT32 ? 4 : 2;
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store_as(dtype, out + i * item, VEC(source + i));
    if (i == count) return;
    char tail[sizeof(vec)];
    store_as(dtype, tail, VEC(source + i));
    memcpy(out + i * item, tail, (count - i) * item);
}

/* Converts float32 values to `dtype`. It reads whole vectors, but writes exactly `count` values. */
INLINE void narrow(char *out, const float *source, i64 dtype, i64 count) {
    if (dtype == FLOAT32) narrow_as(FLOAT32, out, source, count);
    else if (dtype == BFLOAT16) narrow_as(BFLOAT16, out, source, count);
    else narrow_as(FLOAT16, out, source, count);
}

/* Where a token lies in a paged cache. */
typedef struct {
    i64 block, offset;
} Place;

/* An unallocated block is -1 and is clamped to block 0, which is reserved and so harmless to read. */
INLINE Place place_of(const Tensor *cache, const Tensor *table, i64 sequence, i64 position) {
    uint32_t size = cache->shape[2], index = (uint32_t)position / size;
    return (Place){within(integer(table, sequence, index), cache->shape[0]), position - index * size};
}

/* The slot must not be negative. */
INLINE Place place_of_slot(const Tensor *cache, i64 slot) {
    return (Place){within(slot / cache->shape[2], cache->shape[0]), slot % cache->shape[2]};
}

/* Returns the address of a sequence's cache entry. */
INLINE char *cached(const Tensor *cache, const Tensor *table, i64 sequence, i64 head, i64 position) {
    const Place place = place_of(cache, table, sequence, position);
    return at(cache, place.block, head, place.offset);
}

/* Returns the address of a slot's cache entry. */
INLINE char *in_slot(const Tensor *cache, i64 slot, i64 head) {
    const Place place = place_of_slot(cache, slot);
    return at(cache, place.block, head, place.offset);
}
