"""Products with a weight as its checkpoint stores it: that of a linear layer, or one matrix for each expert."""

import triton
import triton.language as tl
from triton.language import constexpr

from runner_backends.cuda.kernels.rows import load_rows, widened


@triton.jit
def _decoded(stored: tl.tensor, dtype: constexpr, BITS: constexpr, ENCODING: constexpr, LEVELS: constexpr) -> tl.tensor:
    """[outputs, inputs] in the model's type, which holds each value exactly. With BITS, a byte has several.

    LEVELS has a byte for each code: its level plus 128.
    """
    if BITS is None:
        values = widened(stored, dtype)
    else:
        codes = stored[:, :, None].to(tl.int16) >> (tl.arange(0, 8 // BITS) * BITS).to(tl.int16) & (1 << BITS) - 1
        codes = tl.reshape(codes, [stored.shape[0], stored.shape[1] * 8 // BITS])
        if ENCODING == "e2m1":  # its bits, in their places in a float16, are a number that is 2**14 times smaller
            values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True) * 16384
        elif ENCODING == "levels":
            values = tl.zeros(codes.shape, tl.float32)
            for code in tl.static_range(1 << BITS):
                values = tl.where(codes == code, (LEVELS >> 8 * code & 255) - 128.0, values)
        else:  # a float16 counts in ones from 1024, and this is faster than a conversion
            values = (codes | 0x6400).to(tl.float16, bitcast=True) - (1024 + (ENCODING == "offset") * (1 << BITS - 1))
    return values.to(dtype)


@triton.jit
def _scale(stored: tl.tensor, IS_EXPONENT: constexpr) -> tl.tensor:
    """Scales in float32. Those of 8 bits come as uint8, and are FP8 numbers or the exponents of powers of two."""
    if IS_EXPONENT:
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:  # noqa: RET505
        return widened(stored, tl.float32)


@triton.jit(do_not_specialize=["order", "starts", "gains", "rows"])
def multiply(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, scales: tl.tensor, zero_points: tl.tensor,
    output_scales: tl.tensor, bias: tl.tensor, order: tl.tensor, starts: tl.tensor, gains: tl.tensor, rows: int,
    value_strides: tl.tuple, scale_strides: tl.tuple, zero_point_strides: tl.tuple,
    OUTPUTS: constexpr, INPUTS: constexpr, BLOCK_OUTPUTS: constexpr, BLOCK_INPUTS: constexpr, BITS: constexpr,
    ENCODING: constexpr, LEVELS: constexpr, SCALES_ARE_EXPONENTS: constexpr, CHOICES: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """COLUMNS outputs of one matrix, for ROWS of its rows at a time. The STEP inputs of a turn share a scale.

    With experts, `order` lists the rows of `out` by matrix, and `starts` says where each matrix's part of it begins.
    CHOICES rows of `out` then read the same row of `x`, and `gains` may multiply each.
    The weight is the left operand, which tensor cores take from registers, where it has been decoded.
    """
    matrix = tl.program_id(2).to(tl.int64)
    first, end = 0, rows
    if order is not None:
        first, end = tl.load(starts + matrix), tl.load(starts + matrix + 1)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < OUTPUTS if OUTPUTS % COLUMNS else tl.full([COLUMNS], True, tl.int1)
    PER_BYTE: constexpr = 1 if BITS is None else 8 // BITS
    values += matrix * value_strides[0] + columns * value_strides[1]
    if scales is not None:
        scales += matrix * scale_strides[0] + columns // BLOCK_OUTPUTS * scale_strides[1]
    if zero_points is not None:
        zero_points += matrix * zero_point_strides[0] + columns // BLOCK_OUTPUTS * zero_point_strides[1]
    for start in range(first + tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        is_row = row < end
        row = row.to(tl.int64) if order is None else tl.load(order + row, is_row, 0)
        result = tl.zeros([COLUMNS, ROWS], tl.float32)
        for done in range(0, INPUTS, STEP):
            inputs = load_rows(x + row // CHOICES * INPUTS + done, is_row, 0, STEP, STEP)
            stored = load_rows(values + done // PER_BYTE, is_column, 0, STEP // PER_BYTE, STEP // PER_BYTE)
            weights = _decoded(stored, inputs.dtype, BITS, ENCODING, LEVELS)
            group = done // BLOCK_INPUTS if BLOCK_INPUTS < INPUTS else 0
            if zero_points is not None:
                weights -= tl.load(zero_points + group * zero_point_strides[2], is_column).to(inputs.dtype)[:, None]
            if scales is not None and BLOCK_INPUTS < INPUTS:
                scale = _scale(tl.load(scales + group * scale_strides[2], is_column), SCALES_ARE_EXPONENTS)
                result += tl.dot(weights, tl.trans(inputs)) * scale[:, None]
            else:
                result = tl.dot(weights, tl.trans(inputs), result)
        if scales is not None and BLOCK_INPUTS >= INPUTS:
            result *= _scale(tl.load(scales, is_column), SCALES_ARE_EXPONENTS)[:, None]
        if output_scales is not None:
            result *= tl.load(output_scales + matrix * OUTPUTS + columns, is_column)[:, None]
        if bias is not None:
            result += tl.load(bias + matrix * OUTPUTS + columns, is_column)[:, None]
        if gains is not None:
            result *= tl.load(gains + row, is_row)[None, :]
        tl.store(out + row[None, :] * OUTPUTS + columns[:, None], result, is_row[None, :] & is_column[:, None])
