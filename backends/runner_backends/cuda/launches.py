"""Choosing the grid and the tile sizes for each Triton kernel, and launching it.

A layer's sizes decide which variants of a kernel it needs, and the batch never adds one. The layer's first call
compiles them all.
"""

from collections.abc import Hashable
from math import gcd
from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from runner_backends.cuda import kernels
from runner_backends.cuda.caches import stored_parts
from runner_backends.cuda.tilings import Tiling, tilings_for
from runner_strategies import Convolution, KVCache, Partial, QuantizedCache, Scoring, Sequences, StateSlots

BUSY_PROGRAMS = 264  # two for each multiprocessor of an H100
MOST_SPLITS, KEYS_WORTH_A_SPLIT, SPLITS_JOINED_AT_ONCE = 64, 256, 8
RANKS_AT_ONCE, RANK_STEP = 1 << 25, 128
CHANNELS_AT_ONCE = 256

_compiled: set[Hashable] = set()  # the kinds of attention layer that have had their first call


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _lanes(size: int) -> int:
    """A product's operands are at least 16 wide."""
    return max(_power_of_2(size), 16)


def _tables(sequences: Sequences) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The block table, the query starts, the KV lengths and the visible lengths."""
    visible_lens = None if sequences.visible is None else sequences.visible.device
    return sequences.block_table, sequences.query_starts.device, sequences.kv_lens.device, visible_lens


def _attention_sizes(query: Tensor, cache: KVCache, scoring: Scoring, is_paged: bool) -> dict[str, Any]:
    key_size, value_size = cache.key_size, cache.value_size
    if isinstance(cache, QuantizedCache):  # the lead is the latent, if there is one, and the rest is the keys' part
        is_latent = cache.format.site.is_latent
        lead, rest = _lanes(value_size) * is_latent, _lanes(cache.format.site.key_size)
    else:
        lead = max(1 << key_size.bit_length() - 1, 16)
        rest = _lanes(key_size - lead) if key_size > lead else 0
        is_latent = is_paged and value_size == lead and cache.keys.data_ptr() == cache.values.data_ptr()
    return {
        "GROUP": query.shape[1] // cache.heads,
        "BLOCK": cache.block_size if is_paged else 0,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "SOFT_CAP": float(scoring.soft_cap),
        "LEAD": lead,
        "REST": rest,
        "VALUE_LANES": _lanes(value_size),
        "LATENT": is_latent,
        "CODED": isinstance(cache, QuantizedCache),
        "TOGETHER": gcd(cache.heads, 8),
    }


def _strides(part: Tensor, is_paged: bool) -> tuple[object, ...]:
    """Those of a block, a head and a token. As a constant, the last saves a register for each row that is loaded."""
    block, head, token, _ = part.stride()
    # Without a table, the kernel takes a step's first key for its block.
    return (block, head, constexpr(token)) if is_paged else (token, head, token)


def attend(
    result: Partial,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences | None,
    scoring: Scoring,
    selected: Tensor | None = None,
    only_compile: bool = False,
) -> None:
    """Attention into `result`. Without `sequences`, the cache's only block holds the keys of one request."""
    tokens, heads, _ = query.shape
    (keys, key_coding), (values, value_coding) = stored_parts(cache)
    sizes = _attention_sizes(query, cache, scoring, sequences is not None)
    lanes = sizes["LEAD"] + sizes["REST"] + (0 if sizes["LATENT"] else sizes["VALUE_LANES"])
    group, (few, many) = sizes["GROUP"], tilings_for(lanes, query.dtype, sizes["CODED"])
    slopes = scoring.alibi_slopes
    tables: tuple[Tensor | None, ...] = (None,) * 4
    requests, longest, table_stride = 1, cache.block_size, 0
    if sequences is None:  # only prefill has keys outside the cache
        few = many
    else:
        tables, table_stride = _tables(sequences), sequences.block_table.stride(0)
        requests, longest = len(sequences.block_table), sequences.block_table.shape[1] * cache.block_size
    if selected is not None:
        longest = selected.shape[1]

    # Each owner's queries fill tiles of their own. It is a request, or a token if that has its own keys.
    owners = max(requests if selected is None else tokens, 1)
    rows = max(_cdiv(tokens * group, owners), group)
    tiling = few if rows <= many.rows // 2 else many
    tiles = busy = owners * _cdiv(rows, tiling.rows)
    if sequences is not None and selected is None:  # the most that queries of any lengths and the padding need
        tiles = tokens * group // tiling.rows + requests + 1
    # Few queries cannot fill the device, so each one's keys are split.
    splits = max(min(BUSY_PROGRAMS // max(busy * cache.heads, 1), longest // KEYS_WORTH_A_SPLIT, MOST_SPLITS), 1)
    out, lse = result.out, result.lse
    parts = part_lse = lse
    if splits > 1 and not only_compile:
        parts, part_lse = lse.new_empty(tokens, heads, splits, cache.value_size), lse.new_empty(tokens, heads, splits)
    key_strides, value_strides = (_strides(x, sequences is not None) for x in (keys, values))

    def launch(tiling: Tiling, tiles: int) -> None:
        kernels.attend[tiles * sizes["TOGETHER"], cache.heads // sizes["TOGETHER"], splits](
            *(out, parts, part_lse, query, keys, values),
            *(out.stride()[:2], query.stride()[:2], key_strides, value_strides, key_coding, value_coding),
            *(*tables, selected, table_stride, 0 if selected is None else selected.stride(0)),
            *(requests, tokens, longest, float(scoring.scale), scoring.window, int(scoring.causal), slopes),
            **sizes,
            TILE=tiling.rows,
            STEP=tiling.step,
            CLEAR=tiling.clear and selected is None,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def join(tokens: int) -> None:
        kernels.join_splits[tokens, heads](
            *(out, lse, parts, part_lse, out.stride()[:2], splits),
            *(cache.value_size, sizes["VALUE_LANES"], MOST_SPLITS, SPLITS_JOINED_AT_ONCE),
        )

    if not only_compile:
        launch(tiling, tiles)
        if splits > 1:
            join(tokens)
    codings = keys.dtype, values.dtype, *(coding.variant for coding in (key_coding, value_coding))
    layer = (
        *sizes.values(),
        *codings,
        sequences is not None and (keys.stride(2), values.stride(2)),
        query.device,
        query.dtype,
        out.dtype,
        *(x is None for x in (tables[-1], selected, slopes)),
    )
    if layer not in _compiled:  # a launch on an empty grid compiles and loads a kernel, and runs nothing
        _compiled.add(layer)
        if selected is None:  # with it, the number of heads alone decides the tiling
            launch(few if group <= many.rows // 2 else many, 0)
            launch(many, 0)
        join(0)


def write_kv(cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
    """Stores keys and values, both [T, heads, size], in one launch."""
    (key_pages, key_coding), (value_pages, value_coding) = stored_parts(cache)
    if values is None and isinstance(cache, QuantizedCache) and cache.key_part is not None:
        values, keys = keys.tensor_split([cache.value_size], dim=2)
    sizes = cache.heads, key_pages.shape[3], cache.value_size
    kernels.write_kv[(len(keys),)](
        *(key_pages, keys, key_pages.stride()[:3], keys.stride()[:2]),
        *(value_pages, values, value_pages.stride()[:3], None if values is None else values.stride()[:2]),
        *(key_coding, value_coding, slots, cache.block_size, len(cache.keys), *sizes, *map(_power_of_2, sizes)),
        num_warps=min(_power_of_2(_cdiv(cache.heads * cache.key_size, 256)), 8),  # a warp moves 256 numbers at once
    )


def rotate(x: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    """Rope on [T, heads, size], in place."""
    heads, half = x.shape[1], table.shape[1] // 2
    sizes = {"HEADS": heads, "HALF": half, "HEAD_LANES": _power_of_2(heads), "LANES": _power_of_2(half)}
    kernels.rotate[(len(x),)](x, positions, table, x.stride()[:2], INTERLEAVED=interleaved, **sizes)


def select_tokens(
    out: Tensor, scores: Tensor | None, query: Tensor, weights: Tensor, cache: KVCache, sequences: Sequences
) -> None:
    """The indexer: a kernel ranks every key, and torch takes the top k. Positions come best first."""
    (tokens, heads, size), count, table = query.shape, out.shape[1], sequences.block_table
    keys, coding = stored_parts(cache)[0]
    steps = _cdiv(max(table.shape[1] * cache.block_size, count), RANK_STEP)
    at_once = max(RANKS_AT_ONCE // (steps * RANK_STEP), 1)
    for first in range(0, tokens, at_once):
        ranks = out.new_empty(min(at_once, tokens - first), steps * RANK_STEP, dtype=torch.int64)
        kernels.rank_keys[len(ranks), steps](
            *(ranks, query, weights, keys, coding, *_tables(sequences), query.stride()[:2], keys.stride()[:3]),
            *(weights.stride(0), table.stride(0), first, len(table), tokens),
            BLOCK=cache.block_size,
            HEADS=heads,
            SIZE=size,
            HEAD_LANES=_lanes(heads),
            LANES=_lanes(size),
            STEP=RANK_STEP,
        )
        best = ranks.topk(count).values
        absent = best == kernels.LEAST_RANK.value
        out[first : first + at_once] = (0x7FFFFFFF - (best & 0x7FFFFFFF)).masked_fill(absent, -1)
        if scores is not None:
            ordered = (best >> 32).int()
            values = torch.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).view(torch.float32)
            scores[first : first + at_once] = values.masked_fill(absent, -torch.inf)


def convolve(out: Tensor, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> None:
    """`Backend.causal_conv` for short queries. It leaves the padding of `out` as it is."""
    width, channels = conv.weight.shape
    kernels.convolve[len(slots.sources), _cdiv(channels, CHANNELS_AT_ONCE)](
        *(out, x, conv.weight.contiguous(), conv.bias, windows),
        *(slots.query_starts.device, slots.sources, slots.targets),
        *(channels, *x.stride(), *windows.stride()),
        WIDTH=width,
        ROWS=_power_of_2(width),
        LANES=CHANNELS_AT_ONCE,
        SILU=conv.silu,
    )
