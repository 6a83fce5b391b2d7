"""Which of torch's operations the kernels in strided.c stand for. Any other is a Python node in a graph.

Each function here takes the library, the result to fill, and then the operator's own arguments. It returns whether it
could launch. That must not depend on a tensor's length, or a token's bits would depend on its batch.

Copies, conversions and the four operations of arithmetic give exactly torch's bits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner_backends.cpu.library import Library
from runner_backends.cpu.strided import DIMS, Function, Operand, elementwise, look_up_rows, sum_rows

aten = torch.ops.aten
FLOATS = torch.float32, torch.bfloat16, torch.float16
INTEGERS = torch.int32, torch.int64
UNARY = "neg", "abs", "floor", "sqrt", "rsqrt", "exp", "log", "log1p", "cos", "sin", "tanh", "sigmoid", "silu"
POWERS = {3: Function.CUBE, 0.5: Function.SQRT, -0.5: Function.RSQRT}


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.dim() <= DIMS and not x.is_complex() and not x.is_neg()


def _can_fill(out: Tensor, *operands: Operand) -> bool:
    """Threads write in any order. So no two values of `out` may share an address, or one that is read for another."""
    if not _is_plain(out) or any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)):
        return False
    memory, layout = out.untyped_storage(), (out.data_ptr(), out.dtype, out.shape, out.stride())
    return all(
        _is_plain(x) and (x.untyped_storage() is not memory or (x.data_ptr(), x.dtype, x.shape, x.stride()) == layout)
        for x in operands
        if isinstance(x, Tensor)
    )


def _is_readable(x: Operand) -> bool:
    """Whether the kernels can convert it to float32."""
    return x.dtype in FLOATS + INTEGERS if isinstance(x, Tensor) else isinstance(x, int | float)


def _can_copy(out: Tensor, x: Operand) -> bool:
    keeps_type = isinstance(x, Tensor) and x.dtype == out.dtype
    return _can_fill(out, x) and (keeps_type or (out.dtype in FLOATS and _is_readable(x)))


def _copy_all(library: Library, pairs: Sequence[tuple[Tensor, Operand]]) -> bool:
    if can_copy := all(_can_copy(out, x) for out, x in pairs):
        for out, x in pairs:
            elementwise(library, Function.COPY, out, x)
    return can_copy


def _copy(library: Library, out: Tensor, x: Operand, **_: Any) -> bool:
    """The keywords give the type and layout, which `out` already has."""
    return _copy_all(library, [(out, x)])


def _overwrite(library: Library, out: Tensor, _: Any, x: Operand, *__: Any, **___: Any) -> bool:
    return _copy(library, out, x)


def _fill(value: float, library: Library, out: Tensor, *_: Any, **__: Any) -> bool:
    return _copy(library, out, value)


def _cat(library: Library, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> bool:
    """An empty part may have any shape."""
    parts = [part for part in parts if part.numel()]
    targets = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    return _copy_all(library, list(zip(targets, parts, strict=True)))


def _stack(library: Library, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> bool:
    return _copy_all(library, list(zip(out.unbind(dim), parts, strict=True)))


def _pad(library: Library, out: Tensor, x: Tensor, widths: Sequence[int], value: float = 0) -> bool:
    """Only of the last dimension."""
    if len(widths) != 2 or min(widths) < 0:
        return False
    before, middle, after = out.split([widths[0], x.shape[-1], widths[1]], -1)
    return _copy_all(library, [(before, value), (middle, x), (after, value)])


def _compute(function: Function, library: Library, out: Tensor, *operands: Operand) -> bool:
    if can_compute := out.dtype in FLOATS and all(map(_is_readable, operands)) and _can_fill(out, *operands):
        elementwise(library, function, out, *operands)
    return can_compute


def _in_type(x: Operand, dtype: torch.dtype) -> Operand | None:
    """The operand as torch rounds it to an operation's type. None for a tensor that would need rounding."""
    if isinstance(x, Tensor):
        return x if dtype in (x.dtype, torch.float32) else None
    return torch.tensor(x, dtype=torch.float64).to(dtype).item()


def _binary(function: Function, library: Library, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> bool:
    """Torch rounds both operands to their common type, but it multiplies or divides by one number as it is."""
    dtype = torch.result_type(x, y)
    if function is Function.DIVIDE and dtype in INTEGERS:
        dtype = out.dtype
    if alpha != 1 or dtype not in FLOATS:
        return False
    is_factor = function in (Function.MULTIPLY, Function.DIVIDE) and not (isinstance(y, Tensor) and y.dim())
    left, right = _in_type(x, dtype), y if is_factor else _in_type(y, dtype)
    return left is not None and right is not None and _compute(function, library, out, left, right)


def _subtract_from(library: Library, out: Tensor, x: Tensor, y: Operand, alpha: float = 1) -> bool:
    return _binary(Function.SUBTRACT, library, out, y, x, alpha)


def _reciprocal(library: Library, out: Tensor, x: Tensor) -> bool:
    return _compute(Function.DIVIDE, library, out, 1.0, x)


def _power(library: Library, out: Tensor, x: Tensor, exponent: float) -> bool:
    if exponent == 2:
        return _compute(Function.MULTIPLY, library, out, x, x)
    return exponent in POWERS and _compute(POWERS[exponent], library, out, x)


def _clamp(library: Library, out: Tensor, x: Tensor, least: float | None = None, most: float | None = None) -> bool:
    if least is not None and not _compute(Function.MAXIMUM, library, out, x, least):
        return False
    return most is None or _compute(Function.MINIMUM, library, out, x if least is None else out, most)


def _gelu(library: Library, out: Tensor, x: Tensor, approximate: str = "none") -> bool:
    return _compute(Function.GELU_TANH if approximate == "tanh" else Function.GELU, library, out, x)


def _softplus(library: Library, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> bool:
    return (beta, threshold) == (1, 20) and _compute(Function.SOFTPLUS, library, out, x)


def _reduce(
    is_mean: bool,
    library: Library,
    out: Tensor,
    x: Tensor,
    dims: Sequence[int] | None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> bool:
    """A sum or a mean, over the last dimension only."""
    is_over_rows = x.dim() > 0 and list(dims or ()) in ([-1], [x.dim() - 1]) and x.shape[-1] > 0
    if can_reduce := is_over_rows and x.dtype in FLOATS and out.dtype in (x.dtype, torch.float32) and _can_fill(out, x):
        sum_rows(library, out if keepdim else out[..., None], x, x.shape[-1] if is_mean else 1)
    return can_reduce


def _look_up(library: Library, out: Tensor, table: Tensor, indices: Tensor, *_: Any, from_end: bool = False) -> bool:
    """An embedding's further arguments concern only its gradient."""
    if can_look_up := table.dim() == 2 and indices.dtype in INTEGERS and _can_fill(out, table, indices):
        look_up_rows(library, out, table, indices, from_end=from_end)
    return can_look_up


def _index_select(library: Library, out: Tensor, table: Tensor, dim: int, indices: Tensor) -> bool:
    return dim == 0 and indices.dim() == 1 and _look_up(library, out, table, indices)


def _index(library: Library, out: Tensor, table: Tensor, indices: Sequence[Tensor]) -> bool:
    return len(indices) == 1 and _look_up(library, out, table, indices[0], from_end=True)


# By the operator's name. An overload follows a dot, and is `default` otherwise.
_KERNELS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["clone", "_to_copy"], _copy),
    **dict.fromkeys(["copy_", "fill_.Scalar", "fill_.Tensor", "full", "full_like"], _overwrite),
    **dict.fromkeys(["zero_", "zeros", "zeros_like", "new_zeros"], partial(_fill, 0.0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_fill, 1.0)),
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "softplus": _softplus,
    **dict.fromkeys(["rsub.Tensor", "rsub.Scalar"], _subtract_from),
    "maximum": partial(_binary, Function.MAXIMUM),
    "minimum": partial(_binary, Function.MINIMUM),
    "sum.dim_IntList": partial(_reduce, False),
    "mean.dim": partial(_reduce, True),
    "embedding": _look_up,
    "index_select": _index_select,
    "index.Tensor": _index,
    "pow.Tensor_Scalar": _power,
    "pow_.Scalar": _power,
}
# These also have a form that works in place.
_ELEMENTWISE: dict[str, Callable[..., bool]] = {
    "add.Tensor": partial(_binary, Function.ADD),
    "sub.Tensor": partial(_binary, Function.SUBTRACT),
    "mul.Tensor": partial(_binary, Function.MULTIPLY),
    "div.Tensor": partial(_binary, Function.DIVIDE),
    **{name: partial(_compute, Function[name.upper()]) for name in UNARY},
    "gelu": _gelu,
    "relu": partial(_clamp, least=0.0),
    "reciprocal": _reciprocal,
    "clamp": _clamp,
    "clamp_min": _clamp,
}


def _operator(name: str, suffix: str = "") -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet + suffix), overload or "default")


OPERATORS = {
    **{_operator(name): launch for name, launch in _KERNELS.items()},
    **{_operator(name, suffix): launch for name, launch in _ELEMENTWISE.items() for suffix in ("", "_")},
}


def launch_natively(library: Library, operator: Any, result: Any, arguments: Sequence[Any], **keywords: Any) -> bool:
    """Launches kernels that fill `result`, if there are any for this call."""
    return operator in OPERATORS and OPERATORS[operator](library, result, *arguments, **keywords)
