"""Turning plain torch calls into nodes of a host graph, without running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runner_graph.arena import Arena
from runner_strategies import Refusal

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
UNDECLARED_VIEWS = {aten._unsafe_view, aten.lift_fresh}
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__bool__}


def _cannot_replay(what: str, why: str) -> Refusal:
    return Refusal(f'graph capture stopped at {what}: {why}. Set mode = "none" under [graph], or --enforce-eager')


class NoHostReads(TorchFunctionMode):
    """Stops at reads of a tensor's values that never reach torch's dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            raise _cannot_replay(f"Tensor.{func.__name__}", "it reads a tensor's value on the host")
        return func(*args, **(kwargs or {}))


class RecordOperations(TorchDispatchMode):
    def __init__(self, arena: Arena, add_callback: Callable[..., None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arena = arena
        self._add_callback = add_callback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            # A composite such as reshape or `to` may or may not copy; its parts say which.
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if func.is_view or func.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket is aten.empty:  # the commonest call by far, and its shape needs no inference
            return self._arena.empty_like(func(*args, **{**kwargs, "device": "meta"}))
        shadows = {id(tensor): _shadow(tensor) for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)}
        shapes = _result_shapes(func, *tree_map_only(Tensor, lambda tensor: shadows[id(tensor)], (args, kwargs)))
        inputs = {id(shadows[id(tensor)]): tensor for tensor in tree_leaves((args, kwargs)) if id(tensor) in shadows}
        result = tree_map_only(
            Tensor, lambda shape: inputs[id(shape)] if id(shape) in inputs else self._arena.empty_like(shape), shapes
        )
        if func.overloadpacket not in ALLOCATIONS:
            self._add_callback(_call_into, result, func, args, kwargs)
        return result


def _shadow(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _result_shapes(func: Any, args: Any, kwargs: Any) -> Any:
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = {**kwargs, "device": "meta"}
    try:
        return func(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        raise _cannot_replay(str(func), "its result or the shape of it depends on a tensor's values") from error


def _call_into(result: Any, func: Any, args: Any, kwargs: Any) -> None:
    for fixed, fresh in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(fixed, Tensor) and fixed.data_ptr() != fresh.data_ptr():
            fixed.copy_(fresh)
