/* KV caches in 8 bits. runner_strategies/cache_formats.py defines what they store. */
#pragma once
#include "tile.h"

/* A CachePart. A stored value stands for (value - zero_point) * scale. A part in the model's type has only `data`. */
typedef struct {
    Tensor data;              /* [blocks, heads, block size, size] */
    Tensor token_scales;      /* [blocks, heads, block size, 1], if each token has a scale of its own */
    Tensor scale, zero_point; /* otherwise: [heads, size] */
} Part;

typedef struct {
    Part keys, values; /* an indexer's cache has no keys' part */
    i64 is_latent;     /* whether a key is the values' part followed by the keys' part */
} QuantizedCache;

/* Returns the dtype with which to load a cache's values. A cache often holds FP8's subnormal values. */
INLINE i64 loaded_as(const Tensor *data) {
    return data->dtype == FLOAT8 && CONVERTS_HALVES && !subnormals_are_fast() ? FLOAT8_AS_HALF : data->dtype;
}

/* One head of consecutive entries within a block, and the rows that they are converted into. */
typedef struct {
    Place place;
    i64 head, count;
    char *out;
    i64 dtype, stride;        /* FLOAT32 or BFLOAT16, and the bytes between rows */
    const char *const *ahead; /* optional: a line to prefetch with each entry */
} Decoding;

void decode_run(const Part *part, const Decoding *run);

/* Converts one head of an entry to float32. */
INLINE void decode_part(const Part *part, Place place, i64 head, float *out) {
    decode_run(part, &(Decoding){place, head, 1, (char *)out, FLOAT32});
}

/* Converts a whole key to float32. */
INLINE void decode_key(const QuantizedCache *cache, Place place, i64 head, float *out) {
    if (cache->is_latent) decode_part(&cache->values, place, head, out), out += cache->values.data.shape[3];
    if (cache->keys.data.data) decode_part(&cache->keys, place, head, out);
}

INLINE void fetch_entry(const QuantizedCache *cache, Place place, i64 head) {
    const Tensor *keys = &cache->keys.data, *values = &cache->values.data;
    /* The extra bytes reach the token's scale, and the end of an entry that begins within a cache line. */
    fetch_far(at(values, place.block, head, place.offset), values->shape[3] * values->item + 4);
    if (keys->data) fetch_far(at(keys, place.block, head, place.offset), keys->shape[3] * keys->item + 4);
}
