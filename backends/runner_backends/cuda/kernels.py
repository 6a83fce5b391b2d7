"""Triton kernels. Grids depend on shapes alone, so each can be captured. Rows are dense."""

import triton
import triton.language as tl
from triton.language import constexpr

LEAST_RANK = tl.constexpr(-(2**63))


@triton.jit
def _owner(starts: tl.tensor, requests: int, index: int, GROUP: constexpr, TILE: constexpr) -> int:
    """The request to which a token belongs, by binary search. Padding belongs to the request after the last.

    With a TILE, `index` counts tiles of queries instead of tokens.
    """
    low = 0
    high = requests + 1
    while high - low > 1:
        middle = (low + high) // 2
        first = tl.load(starts + middle).to(tl.int32)
        if TILE > 0:
            first = first * GROUP // TILE + middle
        low, high = tl.where(first <= index, middle, low), tl.where(first <= index, high, middle)
    return low


@triton.jit
def _extent(starts: tl.tensor, lengths: tl.tensor, request: int, requests: int, tokens: int) -> tl.tuple:
    """A request's first token, the one after its last, and its number of keys."""
    real = request < requests
    end = tl.load(starts + request + 1, mask=real, other=tokens).to(tl.int32)
    return tl.load(starts + request).to(tl.int32), end, tl.load(lengths + request, mask=real, other=0).to(tl.int32)


@triton.jit
def attend(
    out: tl.tensor, lse: tl.tensor, query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, starts: tl.tensor, lengths: tl.tensor, visible_lens: tl.tensor, selected: tl.tensor,
    out_strides: tl.tuple, query_strides: tl.tuple,
    key_strides: tl.tuple, value_strides: tl.tuple,
    table_stride: int, selected_stride: int, requests: int, tokens: int, block_size: int, scale: float,
    GROUP: constexpr, KEY_SIZE: constexpr, VALUE_SIZE: constexpr, SELECTED: constexpr,
    LEAD: constexpr, REST: constexpr, VALUE_LANES: constexpr, LATENT: constexpr,
    WINDOW: constexpr, SOFT_CAP: constexpr, CAUSAL: constexpr, TILE: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """A tile of (token, head) queries that read one KV head, over one split of their keys.

    A key's first LEAD lanes and the REST are separate products, as 576 is no power of two.
    """
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    rows = tl.arange(0, TILE)
    if SELECTED > 0:  # each token has keys of its own
        own = tl.program_id(0) // tl.cdiv(GROUP, TILE)
        request = _owner(starts, requests, own, GROUP, 0)
        rows += tl.program_id(0) % tl.cdiv(GROUP, TILE) * TILE
        token, live = own + rows * 0, rows < GROUP
        ends = tl.where(request < requests, SELECTED, 0) + rows * 0
    else:
        request = _owner(starts, requests, tl.program_id(0), GROUP, TILE)
        start, end, length = _extent(starts, lengths, request, requests, tokens)
        rows += (tl.program_id(0) - start * GROUP // TILE - request) * TILE
        token = start + rows // GROUP
        live = token < end
        if visible_lens is not None:
            ends = tl.minimum(tl.load(visible_lens + token, mask=live, other=0).to(tl.int32), length)
        elif CAUSAL:
            ends = length - (end - 1 - token)
        else:
            ends = length + rows * 0
    ends = tl.where(live, tl.maximum(ends, 0), 0)
    firsts = tl.maximum(ends - WINDOW, 0) if WINDOW > 0 else ends * 0
    last = tl.max(ends)
    first = tl.min(tl.where(live, firsts, last))
    share = tl.cdiv(tl.cdiv(last - first, splits), STEP) * STEP
    first += split * share
    last = tl.minimum(last, first + share)

    head = kv_head * GROUP + rows % GROUP
    lead, rest, lanes = tl.arange(0, LEAD), LEAD + tl.arange(0, max(REST, 16)), tl.arange(0, VALUE_LANES)
    query += (token.to(tl.int64) * query_strides[0] + head * query_strides[1])[:, None]
    query_lead = tl.load(query + lead, mask=live[:, None] & (lead < KEY_SIZE), other=0.0)
    query_rest = tl.load(query + rest, mask=live[:, None] & (rest < KEY_SIZE), other=0.0)
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, VALUE_LANES], tl.float32)
    for begin in range(first, last, STEP):
        index = begin + tl.arange(0, STEP)
        there = index < last
        position = index
        if SELECTED > 0:
            position = tl.load(selected + own.to(tl.int64) * selected_stride + index, mask=there, other=-1)
            there = position >= 0
        block = tl.load(table + request * table_stride + position // block_size, mask=there, other=0)
        block, offset = tl.maximum(block, 0).to(tl.int64), position % block_size
        key = keys + (block * key_strides[0] + kv_head * key_strides[1] + offset * key_strides[2])[:, None]
        key_lead = tl.load(key + lead, mask=there[:, None] & (lead < KEY_SIZE), other=0.0)
        scores = tl.dot(query_lead, tl.trans(key_lead), input_precision="ieee")
        if REST > 0:
            key_rest = tl.load(key + rest, mask=there[:, None] & (rest < KEY_SIZE), other=0.0)
            scores += tl.dot(query_rest, tl.trans(key_rest), input_precision="ieee")
        scores *= scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)
        scores = tl.where(there & (index >= firsts[:, None]) & (index < ends[:, None]), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        if LATENT:
            value = key_lead
        else:
            place = block * value_strides[0] + kv_head * value_strides[1] + offset * value_strides[2]
            value = tl.load(values + place[:, None] + lanes, mask=there[:, None] & (lanes < VALUE_SIZE), other=0.0)
        result = result * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    out += (token.to(tl.int64) * out_strides[0] + head * out_strides[1] + split * out_strides[2])[:, None]
    tl.store(out + lanes, result / tl.maximum(total, 1e-30)[:, None], mask=live[:, None] & (lanes < VALUE_SIZE))
    tl.store(lse + (token * tl.num_programs(1) * GROUP + head) * splits + split, top + tl.log(total), mask=live)


@triton.jit
def join_splits(
    out: tl.tensor, lse: tl.tensor, parts: tl.tensor, part_lse: tl.tensor, out_strides: tl.tuple,
    SPLITS: constexpr, SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Merges the splits of one token and head, weighting each by its log-sum-exp."""
    token, head = tl.program_id(0), tl.program_id(1)
    row = token.to(tl.int64) * tl.num_programs(1) + head
    splits, lanes = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, LANES)
    sums = tl.load(part_lse + splits)
    top = tl.maximum(tl.max(sums), -1e30)
    weights = tl.exp(sums - top)
    total = tl.sum(weights)
    result = tl.sum(tl.load(parts + splits[:, None] * SIZE + lanes, mask=lanes < SIZE, other=0.0) * weights[:, None], 0)
    place = token.to(tl.int64) * out_strides[0] + head * out_strides[1]
    tl.store(out + place + lanes, result / tl.maximum(total, 1e-30), mask=lanes < SIZE)
    tl.store(lse + row, top + tl.log(total))


@triton.jit
def write_cache(
    cache: tl.tensor, x: tl.tensor, slots: tl.tensor, cache_strides: tl.tuple, x_strides: tl.tuple,
    block_size: int, last_slot: int, HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Stores one token's heads in its slot, unless that is negative."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.minimum(tl.load(slots + token).to(tl.int64), last_slot)  # a plugin's wrong slot stays in the cache
    heads, lanes = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)
    wanted = (slot >= 0) & (heads < HEADS) & (lanes < SIZE)
    place = slot // block_size * cache_strides[0] + slot % block_size * cache_strides[2] + heads * cache_strides[1]
    tl.store(cache + place + lanes, tl.load(x + token * x_strides[0] + heads * x_strides[1] + lanes, wanted), wanted)


@triton.jit
def rotate(
    x: tl.tensor, positions: tl.tensor, table: tl.tensor, x_strides: tl.tuple,
    HEADS: constexpr, HALF: constexpr, INTERLEAVED: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Rope on one token's heads, in place."""
    token = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)
    angles = table + tl.load(positions + token) * 2 * HALF + pairs
    cos, sin = tl.load(angles, pairs < HALF).to(tl.float32), tl.load(angles + HALF, pairs < HALF).to(tl.float32)
    first = x + token * x_strides[0] + heads * x_strides[1] + (2 * pairs if INTERLEAVED else pairs)
    second = first + (1 if INTERLEAVED else HALF)
    wanted = (heads < HEADS) & (pairs < HALF)
    a, b = tl.load(first, wanted).to(tl.float32), tl.load(second, wanted).to(tl.float32)
    tl.store(first, a * cos - b * sin, wanted)
    tl.store(second, b * cos + a * sin, wanted)


@triton.jit
def rank_keys(
    ranks: tl.tensor, query: tl.tensor, gains: tl.tensor, keys: tl.tensor,
    table: tl.tensor, starts: tl.tensor, lengths: tl.tensor, visible_lens: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, gain_stride: int, table_stride: int,
    first_token: int, requests: int, tokens: int, block_size: int,
    HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """An integer for each key that sorts as the indexer's score does. Among equal scores, the earlier key wins."""
    token = first_token + tl.program_id(0)
    request = _owner(starts, requests, token, 1, 0)
    _, end, length = _extent(starts, lengths, request, requests, tokens)
    if visible_lens is None:
        visible = length - (end - 1 - token)
    else:
        visible = tl.minimum(tl.load(visible_lens + token).to(tl.int32), length)
    position = tl.program_id(1) * STEP + tl.arange(0, STEP)
    there = position < visible
    rank = tl.full([STEP], LEAST_RANK, tl.int64)
    if tl.program_id(1) * STEP < visible:
        heads, lanes = tl.arange(0, HEAD_LANES), tl.arange(0, LANES)
        block = tl.maximum(tl.load(table + request * table_stride + position // block_size, there, 0), 0).to(tl.int64)
        place = block * key_strides[0] + position % block_size * key_strides[2]
        key = tl.load(keys + place[:, None] + lanes, there[:, None] & (lanes < SIZE), 0.0)
        rows = query + token.to(tl.int64) * query_strides[0] + heads[:, None] * query_strides[1] + lanes
        own = tl.load(rows, (heads[:, None] < HEADS) & (lanes < SIZE), 0.0)
        gain = tl.load(gains + token * gain_stride + heads, heads < HEADS, 0.0).to(tl.float32)
        score = tl.sum(tl.maximum(tl.dot(own, tl.trans(key), input_precision="ieee"), 0) * gain[:, None], 0)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # minus zero ties with zero
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        rank = tl.where(there, (ordered << 32) + (0x7FFFFFFF - position), rank)
    tl.store(ranks + tl.program_id(0).to(tl.int64) * tl.num_programs(1) * STEP + position, rank)
