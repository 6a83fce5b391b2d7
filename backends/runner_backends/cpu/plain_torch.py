"""Kernels for the plain torch that models use between their layers. Without one, it is a Python node in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner_backends.cpu.library import Library
from runner_strategies import Backend


def _are_rows(result: Tensor, tensors: Sequence[object]) -> bool:
    """Whether all are [tokens, size] in one type of float, with dense rows."""
    return result.dtype in Backend.dtypes and all(
        isinstance(each, Tensor) and each.dim() == 2 and each.dtype == result.dtype and each.stride(1) == 1
        for each in (result, *tensors)
    )


def launch_natively(library: Library, operator: Any, result: Any, arguments: Sequence[Any]) -> bool:
    """Records launches that fill `result`, if there is a kernel for this call."""
    if operator is torch.ops.aten.add.Tensor:
        if not (_are_rows(result, arguments) and all(each.shape == result.shape for each in arguments)):
            return False
        library.launch("add_rows", result, *arguments)
        return True
    if operator is torch.ops.aten.cat.default and arguments[1:] in ((1,), (-1,)) and _are_rows(result, arguments[0]):
        for target, source in zip(result.split([each.shape[1] for each in arguments[0]], 1), arguments[0], strict=True):
            library.launch("cast", target, source)
        return True
    return False
