"""Cache writes and rope."""

import triton
import triton.language as tl
from triton.language import constexpr

from runner_backends.cuda.kernels.rows import Coding, encoded, load_rows


@triton.jit
def _copy_heads(
    cache: tl.tensor, x: tl.tensor, cache_strides: tl.tuple, x_strides: tl.tuple, coding: Coding,
    token: int, block: int, offset: int,
    HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    heads, lanes = tl.arange(0, HEAD_LANES).to(tl.int64), tl.arange(0, LANES)[None, :]
    rows = load_rows(x + token * x_strides[0] + heads * x_strides[1], heads < HEADS, 0, LANES, SIZE)
    rows = encoded(rows, coding, block, offset, cache.dtype.element_ty, HEADS, SIZE)
    cache += block * cache_strides[0] + heads * cache_strides[1] + offset * cache_strides[2]
    tl.store(cache[:, None] + lanes, rows, mask=(heads < HEADS)[:, None] & (lanes < SIZE))


@triton.jit(do_not_specialize=["slots", "block_size", "blocks"])
def write_kv(
    key_cache: tl.tensor, keys: tl.tensor, key_cache_strides: tl.tuple, key_strides: tl.tuple,
    value_cache: tl.tensor, values: tl.tensor, value_cache_strides: tl.tuple, value_strides: tl.tuple,
    key_coding: Coding, value_coding: Coding, slots: tl.tensor, block_size: int, blocks: int,
    HEADS: constexpr, KEY_SIZE: constexpr, VALUE_SIZE: constexpr,
    HEAD_LANES: constexpr, KEY_LANES: constexpr, VALUE_LANES: constexpr,
) -> None:  # fmt: skip
    """Stores one token's keys, and its values if there are any, in its slot. A negative slot drops the token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        block = tl.minimum(slot // block_size, blocks - 1)  # a plugin's wrong slot stays in the cache
        offset = slot % block_size
        _copy_heads(
            key_cache, keys, key_cache_strides, key_strides, key_coding, token, block, offset,
            HEADS, KEY_SIZE, HEAD_LANES, KEY_LANES,
        )  # fmt: skip
        if values is not None:
            _copy_heads(
                value_cache, values, value_cache_strides, value_strides, value_coding, token, block, offset,
                HEADS, VALUE_SIZE, HEAD_LANES, VALUE_LANES,
            )  # fmt: skip


@triton.jit(do_not_specialize=["positions"])
def rotate(
    x: tl.tensor, positions: tl.tensor, table: tl.tensor, x_strides: tl.tuple,
    HEADS: constexpr, HALF: constexpr, INTERLEAVED: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Rope on one token's heads, in place."""
    token = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, HEAD_LANES).to(tl.int64)[:, None], tl.arange(0, LANES)[None, :]
    angles = table + tl.load(positions + token).to(tl.int64) * 2 * HALF + pairs
    cos, sin = tl.load(angles, pairs < HALF).to(tl.float32), tl.load(angles + HALF, pairs < HALF).to(tl.float32)
    x += token * x_strides[0] + heads * x_strides[1]
    if INTERLEAVED:  # whole rows are loaded and then split, as every other lane would be a load of its own
        lanes = tl.arange(0, 2 * LANES)[None, :]
        wanted = (heads < HEADS) & (lanes < 2 * HALF)
        a, b = tl.split(tl.reshape(tl.load(x + lanes, wanted).to(tl.float32), [HEAD_LANES, LANES, 2]))
        rotated = tl.join(a * cos - b * sin, b * cos + a * sin)
        tl.store(x + lanes, tl.reshape(rotated, [HEAD_LANES, 2 * LANES]), wanted)
    else:
        wanted = (heads < HEADS) & (pairs < HALF)
        a, b = tl.load(x + pairs, wanted).to(tl.float32), tl.load(x + HALF + pairs, wanted).to(tl.float32)
        tl.store(x + pairs, a * cos - b * sin, wanted)
        tl.store(x + HALF + pairs, b * cos + a * sin, wanted)
