"""Loading rows, and what the rows of an 8-bit cache mean.

A part of such a cache comes with a `Coding`. FP8 is passed as uint8 and converted by its bits, as Triton has no such
type before Ada. Stored values are multiplied as they are, and their scales are applied to the smaller operands.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

SMALLEST_SCALE = tl.constexpr(1e-30)
WHOLE_NUMBERS = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no bits left for a fraction


class Coding(NamedTuple):
    """The scales of one part of a cache. It has one of the two kinds, or none if it is in the model's type.

    A kernel always gets one, because Triton 3.6 cannot compare a tuple that holds None with None.
    """

    token_scales: Tensor | None = None
    """[blocks, heads, block size]"""
    scales: Tensor | None = None
    """[heads, size]"""
    zero_points: Tensor | None = None
    """[heads, size], dense."""
    block_stride: int | None = None
    """That of `token_scales`. The strides are no tuple, because Triton 3.6 loses a 1 in a tuple within a tuple."""
    head_stride: int | None = None
    """That of either kind of scales."""
    last_stride: int | None = None
    """The same for their last dimension."""

    @property
    def variant(self) -> tuple[object, ...]:
        """What Triton may compile a kernel for."""
        return self.block_stride, self.head_stride, self.last_stride, self.zero_points is None


@triton.jit
def load_rows(rows: tl.tensor, wanted: tl.tensor, FIRST: constexpr, LANES: constexpr, SIZE: constexpr) -> tl.tensor:
    """[rows, LANES] from lane FIRST of each row. It is 0 in the rows that are not wanted, and from lane SIZE on."""
    lanes = FIRST + tl.arange(0, LANES)[None, :]
    mask = wanted[:, None]
    if FIRST + LANES > SIZE:
        mask = mask & (lanes < SIZE)
    return tl.load(rows[:, None] + lanes, mask=mask, other=0.0)


@triton.jit
def widened(stored: tl.tensor, dtype: constexpr) -> tl.tensor:
    """Stored values in the model's type, which holds each of them exactly."""
    if stored.dtype == tl.uint8:  # FP8's bits are the leading ones of a float16 that is 256 times smaller
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    else:  # noqa: RET505
        return stored.to(dtype)


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    """The bits of the nearest FP8 number. Adding a number that is 2**20 times larger leaves three bits of mantissa."""
    size = tl.minimum(tl.abs(x), 448.0)
    large = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**20
    bits = (((size + large) - large) * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    return tl.where(x < 0, bits + 128, bits).to(tl.uint8)


@triton.jit
def token_scales(coding: Coding, block: tl.tensor, head: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The addresses of these entries' scales."""
    return coding.token_scales + block * coding.block_stride + head * coding.head_stride + offset * coding.last_stride


@triton.jit
def _fixed_scales(coding: Coding, head: tl.tensor, wanted: tl.tensor, lanes: tl.tensor, SIZE: constexpr) -> tl.tuple:
    """The scales and the zero points of these heads and lanes."""
    scales = tl.load(coding.scales + head * coding.head_stride + lanes * coding.last_stride, wanted, SMALLEST_SCALE)
    zero_points = tl.zeros_like(scales)
    if coding.zero_points is not None:
        zero_points = tl.load(coding.zero_points + head * SIZE + lanes, wanted, 0.0)
    return scales, zero_points


@triton.jit
def encoded(
    x: tl.tensor, coding: Coding, block: int, offset: int, dtype: constexpr, HEADS: constexpr, SIZE: constexpr
) -> tl.tensor:
    """One token's [heads, lanes] as they are stored. Scales by token are stored here."""
    heads, lanes = tl.arange(0, x.shape[0]).to(tl.int64), tl.arange(0, x.shape[1])[None, :]
    if coding.token_scales is not None:
        x = x.to(tl.float32)
        scales = tl.maximum(tl.max(tl.abs(x), 1) / (448.0 if dtype == tl.uint8 else 127.0), SMALLEST_SCALE)
        tl.store(token_scales(coding, block, heads, offset), scales, heads < HEADS)
        x /= scales[:, None]
    elif coding.scales is not None:
        wanted = (heads[:, None] < HEADS) & (lanes < SIZE)
        scales, zero_points = _fixed_scales(coding, heads[:, None], wanted, lanes, SIZE)
        x = x.to(tl.float32) / scales + zero_points
    if dtype == tl.uint8:
        x = _to_fp8(x)
    elif dtype == tl.int8:
        x = ((tl.minimum(tl.maximum(x, -128.0), 127.0) + WHOLE_NUMBERS) - WHOLE_NUMBERS).to(tl.int8)
    return x


@triton.jit
def folded_query(query: tl.tensor, coding: Coding, head: int, SIZE: constexpr) -> tl.tuple:
    """A query for stored keys, with the `unit` and the `shift` of its scores.

    Fixed scales go into the query as shares of the largest, so that float16 does not underflow.
    """
    unit, shift = 1.0, tl.zeros([query.shape[0]], tl.float32)
    if coding.scales is not None:
        lanes = tl.arange(0, query.shape[1])[None, :]
        scales, zero_points = _fixed_scales(coding, head, lanes < SIZE, lanes, SIZE)
        unit = tl.max(tl.abs(scales))
        query = (query * (scales / unit)).to(query.dtype)
        shift = tl.sum(query * zero_points, 1)
    return query, unit, shift


@triton.jit
def scaled_scores(
    folded: tl.tuple, keys: tl.tensor, coding: Coding, block: tl.tensor, head: int, offset: tl.tensor, there: tl.tensor
) -> tl.tensor:
    """[queries, keys]: the products of a `folded_query` with what these stored keys stand for."""
    query, unit, shift = folded
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if coding.token_scales is not None:
        scores *= tl.load(token_scales(coding, block, head, offset), there, 0.0)[None, :]
    if coding.zero_points is not None:
        scores -= shift[:, None]
    return scores * unit


@triton.jit
def unscaled_result(result: tl.tensor, total: tl.tensor, coding: Coding, head: int, SIZE: constexpr) -> tl.tensor:
    """Applies fixed scales to a weighted sum of stored values. `total` is each row's sum of weights."""
    if coding.scales is not None:
        lanes = tl.arange(0, result.shape[1])[None, :]
        scales, zero_points = _fixed_scales(coding, head, lanes < SIZE, lanes, SIZE)
        result = (result - total[:, None] * zero_points) * scales
    return result
