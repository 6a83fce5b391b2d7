"""Choosing the grid and the tile sizes for each Triton kernel, and launching it."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from runner_backends.cuda import kernels

BUSY_PROGRAMS = 512  # about four for each multiprocessor of an H100
MOST_SPLITS, KEYS_WORTH_A_SPLIT = 64, 256
RANKS_AT_ONCE, RANK_STEP = 1 << 25, 128


def _lanes(size: int) -> int:
    """A product's operands are at least 16 wide."""
    return max(int(next_power_of_2(size)), 16)


def _splits(programs: int, longest: int) -> int:
    """Few queries cannot fill the device, so each one's keys are split."""
    wanted = min(BUSY_PROGRAMS // programs, longest // KEYS_WORTH_A_SPLIT, MOST_SPLITS)
    return 1 << max(wanted, 1).bit_length() - 1


def attend(
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    visible_lens: Tensor | None,
    selected: Tensor | None,
    scale: float,
    window: int,
    soft_cap: float,
    causal: bool,
) -> None:
    """Paged attention into `out` and `lse`."""
    (tokens, heads, key_size), (_, kv_heads, block_size, value_size) = query.shape, values.shape
    group, requests, wide = heads // kv_heads, len(kv_lens), value_size * query.itemsize > 512
    rows = group if selected is not None else tokens * group // max(requests, 1)
    tile = min(_lanes(rows), 32 if wide else 64)
    tiles = tokens * group // tile + requests + 1 if selected is None else tokens * cdiv(group, tile)
    splits = _splits(cdiv(tokens * group, tile) * kv_heads if rows >= tile else max(requests, 1) * kv_heads,
                     table.shape[1] * block_size if selected is None else selected.shape[1])  # fmt: skip
    parts, part_lse = out[:, :, None], lse
    if splits > 1:
        parts, part_lse = lse.new_empty(tokens, heads, splits, value_size), lse.new_empty(tokens, heads, splits)
    lead = max(1 << key_size.bit_length() - 1, 16)
    kernels.attend[tiles, kv_heads, splits](
        *(parts, part_lse, query, keys, values, table, query_starts, kv_lens, visible_lens, selected),
        *(parts.stride(), query.stride(), keys.stride(), values.stride(), table.stride(0)),
        *(0 if selected is None else selected.stride(0), requests, tokens, block_size, scale),
        GROUP=group,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        SELECTED=0 if selected is None else selected.shape[1],
        LEAD=lead,
        REST=_lanes(key_size - lead) if key_size > lead else 0,
        VALUE_LANES=_lanes(value_size),
        LATENT=keys.data_ptr() == values.data_ptr() and value_size == lead,
        WINDOW=window,
        SOFT_CAP=soft_cap,
        CAUSAL=causal,
        TILE=tile,
        STEP=32 if wide else 64,
        num_warps=8 if wide else 4,
        num_stages=2 if wide or query.itemsize > 2 else 3,
    )
    if splits > 1:
        sizes = {"SPLITS": splits, "SIZE": value_size, "LANES": _lanes(value_size)}
        kernels.join_splits[tokens, heads](out, lse, parts, part_lse, out.stride(), **sizes)


def write_cache(cache: Tensor, x: Tensor, slots: Tensor) -> None:
    """Stores [T, heads, size] in a cache's keys, or in its values."""
    tokens, heads, size = x.shape
    sizes = {"HEADS": heads, "SIZE": size, "HEAD_LANES": next_power_of_2(heads), "LANES": next_power_of_2(size)}
    block_size, last_slot = cache.shape[2], len(cache) * cache.shape[2] - 1
    kernels.write_cache[(tokens,)](cache, x, slots, cache.stride(), x.stride(), block_size, last_slot, **sizes)


def rotate(x: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    """Rope on [T, heads, size], in place."""
    heads, half = x.shape[1], table.shape[1] // 2
    sizes = {"HEADS": heads, "HALF": half, "HEAD_LANES": next_power_of_2(heads), "LANES": next_power_of_2(half)}
    kernels.rotate[(len(x),)](x, positions, table, x.stride(), INTERLEAVED=interleaved, **sizes)


def select_tokens(
    out: Tensor,
    scores: Tensor | None,
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    visible_lens: Tensor | None,
) -> None:
    """The indexer: a kernel ranks every key, and torch takes the top k. Positions come best first."""
    (tokens, heads, size), count = query.shape, out.shape[1]
    steps = cdiv(max(table.shape[1] * keys.shape[2], count), RANK_STEP)
    at_once = max(RANKS_AT_ONCE // (steps * RANK_STEP), 1)
    for first in range(0, tokens, at_once):
        ranks = out.new_empty(min(at_once, tokens - first), steps * RANK_STEP, dtype=torch.int64)
        kernels.rank_keys[len(ranks), steps](
            *(ranks, query, weights, keys, table, query_starts, kv_lens, visible_lens, query.stride(), keys.stride()),
            *(weights.stride(0), table.stride(0), first, len(kv_lens), tokens, keys.shape[2]),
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
