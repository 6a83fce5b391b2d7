"""Launches of the kernels in strided.c, which take tensors with any strides and broadcast them."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import Any

import torch
from torch import Tensor

from runner_backends.cpu.library import DTYPES, Library

DIMS = 6  # the most that a tensor may have

Operand = Tensor | float
"""A number stands for a tensor that has it everywhere."""
Dimension = tuple[int, list[int]]  # its size, and each operand's stride

_SAME_SIZE = {1: torch.uint8, 2: torch.bfloat16, 4: torch.int32, 8: torch.int64}


class Function(IntEnum):
    """What `elementwise` computes. Those from `ADD` on have two operands."""

    COPY, NEG, ABS, FLOOR, CUBE, SQRT, RSQRT, EXP, LOG, LOG1P, COS, SIN, TANH, SIGMOID, SOFTPLUS = range(15)
    SILU, GELU, GELU_TANH, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(15, 24)


def _dimensions(shape: Sequence[int], operands: Sequence[Operand]) -> list[Dimension]:
    strides = [x.expand(shape).stride() if isinstance(x, Tensor) else [0] * len(shape) for x in operands]
    return [(size, [each[dim] for each in strides]) for dim, size in enumerate(shape)]


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """As few dimensions as cover the same values, in the order of the first operand's memory, the fastest first."""
    merged: list[Dimension] = []
    for size, strides in sorted((each for each in dimensions if each[0] > 1), key=lambda each: each[1][0]):
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, strides))
    return merged


def _first_value(x: Tensor) -> Tensor:
    """The kernels only copy a type that they do not know, so it can pass for another of its size."""
    first = x.as_strided((), ())
    return first if x.dtype in DTYPES else first.view(_SAME_SIZE[x.element_size()])


def _fields(operands: Sequence[Operand], row: Dimension, outer: Sequence[Dimension]) -> list[Any]:
    """The fields of a `Grid`, and then those of each `Operand`."""
    sizes, unused = [size for size, _ in outer], [0] * (DIMS - len(outer))
    fields: list[Any] = [row[0], prod(sizes), len(outer), *sizes, *unused]
    for index, x in enumerate(operands):
        fields += (_first_value(x), 0.0) if isinstance(x, Tensor) else (None, float(x))
        fields += row[1][index], *(strides[index] for _, strides in outer), *unused
    return fields


def elementwise(library: Library, function: Function, out: Tensor, x: Operand, y: Operand = 0.0) -> None:
    """`out = function(x, y)`. An operand that shares memory with `out` must have its layout."""
    if out.numel():
        row, *outer = _merged(_dimensions(out.shape, (out, x, y))) or [(1, [1, 0, 0])]
        library.launch("elementwise", *_fields((out, x, y), row, outer), function)


def sum_rows(library: Library, out: Tensor, x: Tensor, divisor: float) -> None:
    """`out` is [..., 1], and gets the sums of `x` over its last dimension, which is not empty, over the divisor."""
    if out.numel():
        *outer, row = _dimensions(x.shape, (out, x))
        library.launch("sum_rows", *_fields((out, x), row, _merged(outer)), float(divisor))


def look_up_rows(library: Library, out: Tensor, table: Tensor, indices: Tensor, *, from_end: bool) -> None:
    """`out = table[indices]`, for a table of [rows, size]. With `from_end`, an index may be negative."""
    if out.numel():
        operands = out, indices[..., None]
        *outer, row = _dimensions(out.shape, operands)
        rows = _first_value(table), len(table), *table.stride(), -len(table) if from_end else 0
        library.launch("look_up_rows", *_fields(operands, row, _merged(outer)), *rows)
