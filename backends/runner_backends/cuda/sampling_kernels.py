"""Triton kernels from logits to tokens. The portable defaults define what they compute.

No argument is specialised, so a kernel's only variants are those of WIDE. WIDE promises that each row of logits starts
and ends on a multiple of 16 bytes, which lets a thread load that many at once.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

FORBIDDEN = tl.constexpr(float("-inf"))
INFINITY = tl.constexpr(float("inf"))


def unspecialized(function: Callable[..., None]) -> Any:
    """`triton.jit`, without the variants for an integer's value or a pointer's alignment."""
    parameters = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in parameters if not name.isupper()])


@triton.jit
def _row(matrix: tl.tensor, index: int, stride: int, size: int, WIDE: constexpr) -> tl.tuple:
    """A row's address and its size, in a form from which the compiler can tell their alignment."""
    row = matrix + index.to(tl.int64) * stride
    if WIDE:
        row, size = tl.multiple_of(row, 16), size // 4 * 4
    return row, size


@triton.jit
def _split(row: tl.tensor, size: int, pivot: float, top: float, COUNT: constexpr, BLOCK: constexpr) -> tl.tuple:
    """The weight of the logits from `pivot` up, the least of those, and the largest of the others.

    A logit weighs 1 with COUNT, and otherwise exp(logit - top).
    """
    weight = tl.zeros([BLOCK], tl.float32)
    least, largest = weight + INFINITY, weight + FORBIDDEN
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(row + tokens, mask=tokens < size, other=FORBIDDEN)
        if COUNT:
            weight += tl.where(x >= pivot, 1.0, 0.0)
        else:
            weight += tl.where(x >= pivot, tl.exp(x - top), 0.0)
        least = tl.minimum(least, tl.where(x >= pivot, x, INFINITY))
        largest = tl.maximum(largest, tl.where(x < pivot, x, FORBIDDEN))
    return tl.sum(weight, 0), tl.min(least, 0), tl.max(largest, 0)


@triton.jit
def _cutoff(
    row: tl.tensor, size: int, low: float, top: float, needed: float, COUNT: constexpr, BLOCK: constexpr
) -> float:
    """The largest logit from which the weight reaches `needed`, or `low` if that is larger. It bisects, without a sort.

    Each pass moves one end of the range to a logit that the row has, so the search is exact and ends early. The cutoff
    is seldom far below the top, so the first pivots stay close to it.
    """
    high = top
    reach = tl.full([], 4.0, tl.float32)
    while low < high:
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - reach)
        pivot = tl.where(pivot > low, tl.minimum(pivot, high), high)
        weight, least, largest = _split(row, size, pivot, top, COUNT, BLOCK)
        low, high = tl.where(weight >= needed, least, low), tl.where(weight >= needed, high, largest)
        reach *= 2
    return low


@unspecialized
def truncate(
    logits: tl.tensor, stride: int, size: int,
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    WIDE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Temperature, min-p, top-k and top-p for one row."""
    index = tl.program_id(0)
    row, size = _row(logits, index, stride, size, WIDE)
    temperature = tl.load(temperatures + index)
    if temperature > 0:
        tops = tl.full([BLOCK], FORBIDDEN, tl.float32)
        for start in range(0, size, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            x = tl.math.div_rn(tl.load(row + tokens, mask=tokens < size, other=FORBIDDEN), temperature)
            tl.store(row + tokens, x, mask=tokens < size)
            tops = tl.maximum(tops, x)
        tl.debug_barrier()  # other threads read what this one stored
        top = tl.max(tops, 0)
        low = top + tl.log(tl.load(min_ps + index))
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        if top_k < size:
            low = _cutoff(row, size, low, top, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            total, _, _ = _split(row, size, low, top, False, BLOCK)
            low = _cutoff(row, size, low, top, top_p * total, False, BLOCK)
        if low > FORBIDDEN:
            for start in range(0, size, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                x = tl.load(row + tokens, mask=tokens < size)
                tl.store(row + tokens, tl.where(x < low, FORBIDDEN, x), mask=tokens < size)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _exponential_noise(seed: int, position: int, tokens: tl.tensor) -> tl.tensor:
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    inner = _mix(_mix(_mix(position.to(tl.uint32)) ^ low) ^ high)
    outer = _mix(_mix(inner) + low + tl.full([], 0x9E3779B9, tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) ^ inner) ^ outer)
    # The noise is -log(1 - u). A small u decides whether an unlikely token wins, and 1 - u would round it away.
    u = (bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = ((bits ^ tl.full([], 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    return tl.where(u < 0.03, u * (1 + u * (0.5 + u * (0.33333334 + u * 0.25))), -tl.log(rest))


@triton.jit
def _first_largest(scores: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The largest score, and the lowest token that has it. No score may be NaN."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0)


@unspecialized
def draw_in_blocks(
    logits: tl.tensor, stride: int, size: int, scores: tl.tensor, winners: tl.tensor,
    temperatures: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    WIDE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The token with the largest noisy logit in one block of one row."""
    index, block = tl.program_id(0), tl.program_id(1)
    row, size = _row(logits, index, stride, size, WIDE)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(row + tokens, mask=tokens < size, other=FORBIDDEN)
    x = tl.where(x == x, x, FORBIDDEN)
    if (tl.load(temperatures + index) > 0) & (tl.max(x, 0) > FORBIDDEN):  # truncation empties most blocks
        x -= tl.log(_exponential_noise(tl.load(seeds + index), tl.load(positions + index), tokens))
    best, winner = _first_largest(x, tokens)
    tl.store(scores + index * tl.num_programs(1) + block, best)
    tl.store(winners + index * tl.num_programs(1) + block, winner)


@unspecialized
def join_draws(out: tl.tensor, scores: tl.tensor, winners: tl.tensor, blocks: int, BLOCK: constexpr) -> None:
    """The best of one row's blocks."""
    index = tl.program_id(0)
    best = tl.full([], FORBIDDEN, tl.float32)
    token = tl.full([], 0, tl.int32)
    for start in range(0, blocks, BLOCK):
        some = start + tl.arange(0, BLOCK)
        score, winner = _first_largest(
            tl.load(scores + index * blocks + some, mask=some < blocks, other=FORBIDDEN),
            tl.load(winners + index * blocks + some, mask=some < blocks, other=0),
        )
        best, token = tl.maximum(best, score), tl.where(score > best, winner, token)
    tl.store(out + index, token)


@unspecialized
def mask(
    logits: tl.tensor, stride: int, size: int, indices: tl.tensor, bitmask: tl.tensor, bitmask_stride: int,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """One block of one masked row. It reads no logit."""
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(bitmask + index.to(tl.int64) * bitmask_stride + tokens // 8, mask=tokens < size, other=255)
    row = logits + tl.load(indices + index) * stride
    tl.store(row + tokens, FORBIDDEN, mask=(bits.to(tl.int32) >> (tokens % 8)) & 1 == 0)


@unspecialized
def penalize(
    logits: tl.tensor, stride: int, size: int, indices: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, drafts: tl.tensor, draft_counts: tl.tensor, most_drafts: int,
    WIDE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One block of one penalised row."""
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, size = _row(logits, tl.load(indices + index), stride, size, WIDE)
    row_counts, size = _row(counts, tl.load(rows + index), size, size, WIDE)
    x, count = tl.load(row + tokens, mask=tokens < size), tl.load(row_counts + tokens, mask=tokens < size)
    for draft in range(index * most_drafts, (index + 1) * most_drafts):
        count += tl.where(tokens == tl.load(drafts + draft), tl.load(draft_counts + draft), 0.0)
    own, step = factors + index, tl.num_programs(0)
    x *= tl.where(count == 0, 1.0, tl.where(x > 0, tl.load(own + step), tl.load(own)))
    x = x - count * tl.load(own + 2 * step) - tl.minimum(count, 1.0) * tl.load(own + 3 * step)
    tl.store(row + tokens, x, mask=tokens < size)


@unspecialized
def verify(
    sampled: tl.tensor, table: tl.tensor, cells: tl.tensor, checks: tl.tensor, tokens: tl.tensor, rejected: tl.tensor,
    size: int, requests: int, most_drafts: int, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The whole batch in one program, which reads all drafts before it overwrites any."""
    for start in range(0, requests, BLOCK):
        some = start + tl.arange(0, BLOCK)
        most = tl.zeros([BLOCK], tl.int32)
        for draft in range(most_drafts):
            at = tl.load(checks + some * most_drafts + draft, mask=some < requests, other=0)
            cost = tl.load(checks + (requests + some) * most_drafts + draft, mask=some < requests, other=0)
            differs = tl.load(table + tl.load(cells + at)) != tl.load(sampled + at)
            most = tl.maximum(most, tl.where(differs, cost, 0))
        tl.store(rejected + some, most, mask=some < requests)
    tl.debug_barrier()
    for start in range(0, size, BLOCK):
        some = start + tl.arange(0, BLOCK)
        token = tl.load(sampled + some, mask=some < size).to(tl.int32)
        tl.store(tokens + some, token, mask=some < size)
        tl.store(table + tl.load(cells + some, mask=some < size, other=0), token, mask=some < size)


@unspecialized
def score(
    logits: tl.tensor, stride: int, size: int, ids: tl.tensor, values: tl.tensor, ranks: tl.tensor,
    width: int, normalize: int, WIDE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One row's logprobs and rank. Each lane keeps a running maximum, so one pass gives the log-sum-exp."""
    index = tl.program_id(0)
    row, size = _row(logits, index, stride, size, WIDE)
    ids += index.to(tl.int64) * width
    values += index.to(tl.int64) * width
    first = tl.load(row + tl.load(ids))
    tops = tl.full([BLOCK], -3e38, tl.float32)  # finite, as two infinities would give NaN
    sums, ahead = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(row + tokens, mask=tokens < size, other=FORBIDDEN)
        ahead += ((x >= first) & (tokens < size)).to(tl.int32)
        raised = tl.maximum(tops, x)
        sums, tops = sums * tl.exp(tops - raised) + tl.exp(x - raised), raised
    tl.store(ranks + index, tl.sum(ahead, 0))
    top = tl.max(tops, 0)
    lse = tl.where(normalize != 0, top + tl.log(tl.sum(sums * tl.exp(tops - top), 0)), 0.0)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + tl.load(ids + columns, mask=columns < width, other=0))
        tl.store(values + columns, x - lse, mask=columns < width)
