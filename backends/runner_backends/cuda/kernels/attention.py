"""Attention and the indexer, over a cache in the model's type or in 8 bits."""

import triton
import triton.language as tl
from triton.language import constexpr

from runner_backends.cuda.kernels.rows import (
    SMALLEST_SCALE,
    Coding,
    folded_query,
    load_rows,
    scaled_scores,
    token_scales,
    unscaled_result,
    widened,
)

LEAST_RANK = tl.constexpr(-(2**63))
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
BATCH = ["table", "starts", "lengths", "visible_lens", "table_stride", "requests", "tokens"]


@triton.jit
def _owner(starts: tl.tensor, requests: int, index: int, GROUP: constexpr, TILE: constexpr) -> int:
    """The request to which a token belongs, by binary search. Padding belongs to the request after the last.

    With a TILE, `index` counts tiles of queries instead of tokens.
    """
    low = 0
    high = requests + 1
    while high - low > 1:
        middle = (low + high) // 2
        first = tl.load(starts + middle).to(tl.int64)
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
def _start(begin: int, step: int, before: int, clear: int, MASKED: constexpr, STEP: constexpr) -> int:
    """The first key of a masked step, or of a clear one. The clear steps follow the first `before` masked ones."""
    skipped = tl.where(step < before, 0, clear) if MASKED else before
    return begin + (step + skipped) * STEP


@triton.jit
def _locate(table: tl.tensor, selected: tl.tensor, at: int, last: int, BLOCK: constexpr, STEP: constexpr) -> tl.tuple:
    """The blocks and the positions of the STEP keys from `at`. If they share a block, that is one number."""
    position = at + tl.arange(0, STEP)
    if table is None:
        block = at
    elif selected is not None:
        position = tl.load(selected + position, position < last, -1)
        block = tl.load(table + position // BLOCK, position >= 0, 0)
    elif BLOCK % STEP == 0:
        block = tl.load(table + at // BLOCK, at < last, 0)
    else:
        block = tl.load(table + position // BLOCK, position < last, 0)
    return block, position


@triton.jit(do_not_specialize=[*BATCH, "lse", "selected", "selected_stride", "key_count", "window", "causal", "slopes"])
def attend(
    out: tl.tensor, parts: tl.tensor, lse: tl.tensor, query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    out_strides: tl.tuple, query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    key_coding: Coding, value_coding: Coding,
    table: tl.tensor, starts: tl.tensor, lengths: tl.tensor, visible_lens: tl.tensor, selected: tl.tensor,
    table_stride: int, selected_stride: int, requests: int, tokens: int, key_count: int,
    scale: float, window: int, causal: int, slopes: tl.tensor,
    GROUP: constexpr, BLOCK: constexpr, KEY_SIZE: constexpr, VALUE_SIZE: constexpr, SOFT_CAP: constexpr,
    LEAD: constexpr, REST: constexpr, VALUE_LANES: constexpr, LATENT: constexpr, CODED: constexpr,
    TOGETHER: constexpr, TILE: constexpr, STEP: constexpr, CLEAR: constexpr,
) -> None:  # fmt: skip
    """A tile of (token, head) queries that read one KV head, over one split of their keys.

    One split writes `out`, and several write `parts`. Without a table, there is one request of `key_count` keys.
    With `selected`, each token has `key_count` keys of its own.
    A key's first LEAD lanes and the REST are separate products, as 576 is no power of two.
    An 8-bit cache is CODED. If it is latent, the lead of a key is its value, and `keys` holds only the rest.
    """
    # The last tiles see the most keys, so they start first, for TOGETHER heads at a time.
    tile = ((tl.num_programs(0) - 1 - tl.program_id(0)) // TOGETHER).to(tl.int64)
    kv_head = (tl.program_id(1) * TOGETHER + tl.program_id(0) % TOGETHER).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = tl.arange(0, TILE)
    if selected is not None:
        own = tile // tl.cdiv(GROUP, TILE)
        request = _owner(starts, requests, own, GROUP, 0)
        rows += tile % tl.cdiv(GROUP, TILE) * TILE
        token, live = own + rows * 0, rows < GROUP
        ends = tl.where(request < requests, key_count, 0) + tl.zeros([TILE], tl.int32)
        selected += own * selected_stride
    else:
        if table is None:
            start, end, length = 0, tokens, key_count
        else:
            request = _owner(starts, requests, tile, GROUP, TILE)
            start, end, length = _extent(starts, lengths, request, requests, tokens)
            tile -= start.to(tl.int64) * GROUP // TILE + request
        rows += tile * TILE
        token = start + rows // GROUP
        live = token < end
        if visible_lens is not None:
            ends = tl.minimum(tl.load(visible_lens + token, mask=live, other=0).to(tl.int32), length)
        else:
            ends = length - causal * (end - 1 - token.to(tl.int32))
    if table is not None:
        table += request.to(tl.int64) * table_stride
    ends = tl.where(live, tl.maximum(ends, 0), 0)
    firsts = tl.where(window > 0, tl.maximum(ends - window, 0), 0)
    last = tl.max(ends)
    first = tl.min(tl.where(live, firsts, last))
    share = tl.cdiv(tl.cdiv(last, STEP) - first // STEP, splits)
    begin = (first // STEP + split * share) * STEP
    last = tl.minimum(last, begin + share * STEP)

    head = kv_head * GROUP + rows % GROUP
    if slopes is not None:
        slope = tl.load(slopes + head, mask=live, other=0) * LOG2_E
    query += token * query_strides[0] + head * query_strides[1]
    if not CODED:
        query_lead = load_rows(query, live, 0, LEAD, KEY_SIZE)
        if REST > 0:
            query_rest = load_rows(query, live, LEAD, REST, KEY_SIZE)
    else:
        LEAD_SIZE: constexpr = VALUE_SIZE if LATENT else 0
        REST_SIZE: constexpr = KEY_SIZE - LEAD_SIZE
        if LATENT:
            query_lead = folded_query(load_rows(query, live, 0, LEAD, LEAD_SIZE), value_coding, kv_head, LEAD_SIZE)
        query_rest = folded_query(
            load_rows(query + LEAD_SIZE, live, 0, REST, REST_SIZE), key_coding, kv_head, REST_SIZE
        )
        unit = tl.full([], SMALLEST_SCALE, tl.float32)  # of `result`, if values have scales by token
    keys += kv_head * key_strides[1]
    values += kv_head * value_strides[1]
    top = tl.full([TILE], -1e30, tl.float32)  # in base 2, as the scores are
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, VALUE_LANES], tl.float32)
    # Every query sees all keys of the `clear` steps. With CLEAR they get a loop of their own, which has no mask.
    steps, before, clear = tl.cdiv(tl.maximum(last - begin, 0), STEP), 0, 0
    if CLEAR:
        before = tl.cdiv(tl.maximum(tl.max(firsts) - begin, 0), STEP)
        clear = tl.maximum((tl.min(tl.where(live, tl.minimum(ends, last), last)) - begin) // STEP - before, 0)
    for MASKED in tl.static_range(0 if CLEAR else 1, 2):
        # Blocks are looked up a step ahead. Otherwise Triton would spend half of its pipeline's stages on the table.
        ahead = _locate(table, selected, _start(begin, 0, before, clear, MASKED, STEP), last, BLOCK, STEP)
        for step in range(steps - clear if MASKED else clear):
            index = _start(begin, step, before, clear, MASKED, STEP) + tl.arange(0, STEP)
            block, position = ahead
            ahead = _locate(table, selected, _start(begin, step + 1, before, clear, MASKED, STEP), last, BLOCK, STEP)
            block = tl.maximum(block, 0).to(tl.int64)
            if selected is not None:
                there, offset = position >= 0, tl.maximum(position, 0) % BLOCK
            else:
                there = (index >= first) & (index < last) if MASKED else tl.full([STEP], True, tl.int1)
                if table is None:
                    offset = tl.arange(0, STEP)
                elif STEP % BLOCK == 0:
                    offset = tl.arange(0, STEP) % BLOCK
                else:
                    offset = index % BLOCK
            offset = offset.to(tl.int64)
            key = keys + offset * key_strides[2] + block * key_strides[0]
            value_rows = values + offset * value_strides[2] + block * value_strides[0]
            if not CODED:
                key_lead = load_rows(key, there, 0, LEAD, KEY_SIZE)
                scores = tl.dot(query_lead, tl.trans(key_lead), input_precision="ieee")
                if REST > 0:
                    key_rest = load_rows(key, there, LEAD, REST, KEY_SIZE)
                    scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
            else:
                key_rest = widened(load_rows(key, there, 0, REST, REST_SIZE), query.dtype.element_ty)
                scores = scaled_scores(query_rest, key_rest, key_coding, block, kv_head, offset, there)
                if LATENT:
                    key_lead = widened(load_rows(value_rows, there, 0, LEAD, LEAD_SIZE), query.dtype.element_ty)
                    scores += scaled_scores(query_lead, key_lead, value_coding, block, kv_head, offset, there)
            factor = scale * LOG2_E
            if SOFT_CAP > 0:
                scores, factor = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1, SOFT_CAP * LOG2_E
            if MASKED or slopes is not None:  # otherwise the factor costs nothing, in the subtraction below
                scores, factor = scores * factor, 1.0
            if slopes is not None:
                scores += slope[:, None] * (index[None, :] + 1 - ends[:, None])
            if MASKED:
                if selected is not None:
                    seen = there[None, :]
                else:
                    seen = (index[None, :] >= firsts[:, None]) & (index[None, :] < ends[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            weights, fade = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
            if LATENT:
                value = key_lead
            else:
                value = widened(load_rows(value_rows, there, 0, VALUE_LANES, VALUE_SIZE), query.dtype.element_ty)
            top, total = new_top, total * fade + tl.sum(weights, 1)
            if value_coding.token_scales is not None:
                # The scales go into the weights as shares of the largest so far, so that float16 does not underflow.
                scales = tl.load(token_scales(value_coding, block, kv_head, offset), there, 0.0)
                new_unit = tl.maximum(unit, tl.max(scales))
                weights, fade, unit = weights * (scales / new_unit)[None, :], fade * (unit / new_unit), new_unit
            result = tl.dot(weights.to(value.dtype), value, result * fade[:, None], input_precision="ieee")

    result = unscaled_result(result, total, value_coding, kv_head, VALUE_SIZE)
    if value_coding.token_scales is not None:
        result *= unit
    result /= tl.maximum(total, 1e-30)[:, None]
    part = (token * tl.num_programs(1) * TOGETHER * GROUP + head) * splits + split
    tl.store(lse + part, (top + tl.log2(total)) * LN_2, mask=live)
    lanes = tl.arange(0, VALUE_LANES)[None, :]
    wanted = live[:, None] & (lanes < VALUE_SIZE)
    if splits == 1:
        tl.store(out + (token * out_strides[0] + head * out_strides[1])[:, None] + lanes, result, mask=wanted)
    else:
        tl.store(parts + part[:, None] * VALUE_SIZE + lanes, result, mask=wanted)


@triton.jit(do_not_specialize=["lse", "part_lse", "splits"])
def join_splits(
    out: tl.tensor, lse: tl.tensor, parts: tl.tensor, part_lse: tl.tensor, out_strides: tl.tuple, splits: int,
    SIZE: constexpr, LANES: constexpr, MOST_SPLITS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Merges the splits of one token and head, weighting each by its log-sum-exp."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = token * tl.num_programs(1) + head
    every, lanes = tl.arange(0, MOST_SPLITS), tl.arange(0, LANES)
    sums = tl.load(part_lse + row * splits + every, mask=every < splits, other=-float("inf"))
    top = tl.maximum(tl.max(sums), -1e30)
    total = tl.sum(tl.exp(sums - top))
    result = tl.zeros([STEP, LANES], tl.float32)
    for begin in range(0, splits, STEP):
        split = begin + tl.arange(0, STEP)
        part, there = row * splits + split, split < splits
        weights = tl.exp(tl.load(part_lse + part, mask=there, other=-float("inf")) - top)
        result += load_rows(parts + part * SIZE, there, 0, LANES, SIZE) * weights[:, None]
    out += token * out_strides[0] + head * out_strides[1]
    tl.store(out + lanes, tl.sum(result, 0) / tl.maximum(total, 1e-30), mask=lanes < SIZE)
    tl.store(lse + row, top + tl.log(total))


@triton.jit(do_not_specialize=[*BATCH, "gains", "gain_stride", "first_token"])
def rank_keys(
    ranks: tl.tensor, query: tl.tensor, gains: tl.tensor, keys: tl.tensor, coding: Coding,
    table: tl.tensor, starts: tl.tensor, lengths: tl.tensor, visible_lens: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, gain_stride: int, table_stride: int,
    first_token: int, requests: int, tokens: int,
    BLOCK: constexpr, HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """An integer for each key that sorts as the indexer's score does. Among equal scores, the earlier key wins."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    request = _owner(starts, requests, token, 1, 0)
    _, end, length = _extent(starts, lengths, request, requests, tokens)
    if visible_lens is None:
        visible = length - (end - 1 - token.to(tl.int32))
    else:
        visible = tl.minimum(tl.load(visible_lens + token).to(tl.int32), length)
    position = tl.program_id(1) * STEP + tl.arange(0, STEP)
    there = position < visible
    rank = tl.full([STEP], LEAST_RANK, tl.int64)
    if tl.program_id(1) * STEP < visible:
        heads = tl.arange(0, HEAD_LANES).to(tl.int64)
        block = tl.maximum(tl.load(table + request.to(tl.int64) * table_stride + position // BLOCK, there, 0), 0)
        block, offset = block.to(tl.int64), (position % BLOCK).to(tl.int64)
        key = load_rows(keys + block * key_strides[0] + offset * key_strides[2], there, 0, LANES, SIZE)
        own = load_rows(query + token * query_strides[0] + heads * query_strides[1], heads < HEADS, 0, LANES, SIZE)
        gain = tl.load(gains + token * gain_stride + heads, heads < HEADS, 0.0).to(tl.float32)
        folded = folded_query(own, coding, 0, SIZE)
        products = scaled_scores(folded, widened(key, own.dtype), coding, block, 0, offset, there)
        score = tl.sum(tl.maximum(products, 0) * gain[:, None], 0)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # minus zero ties with zero
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        rank = tl.where(there, (ordered << 32) + (0x7FFFFFFF - position), rank)
    tl.store(ranks + row * tl.num_programs(1) * STEP + position, rank)
