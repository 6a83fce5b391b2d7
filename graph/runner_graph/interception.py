"""Records torch calls as nodes of a host graph, without running them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runner_graph.arena import Arena
from runner_strategies import Refusal

NativeOperators = Callable[[Any, Any, Sequence[Any]], bool]

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These return views, although their schemas do not say so.
UNDECLARED_VIEWS = {aten._unsafe_view, aten.lift_fresh}
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__bool__}


def _cannot_replay(what: str, why: str) -> Refusal:
    return Refusal(f'graph capture stopped at {what}: {why}. Set mode = "none" under [graph], or --enforce-eager')


class NoHostReads(TorchFunctionMode):
    """Refuses calls such as `tolist` that read a tensor's values. Some never reach torch's dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            raise _cannot_replay(f"Tensor.{func.__name__}", "it reads a tensor's value on the host")
        return func(*args, **(kwargs or {}))


class RecordOperations(TorchDispatchMode):
    """Turns each torch operation into a callback node, and allocates its result in the arena.

    Views are made at once, because they compute nothing.
    """

    def __init__(self, arena: Arena, add_callback: Callable[..., None], native: NativeOperators | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arena = arena
        self._add_callback = add_callback
        self._native = native

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            # A composite such as `reshape` or `to` may or may not copy, so decompose it and handle its parts.
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if func.is_view or func.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Infers the result's shapes on meta tensors, allocates it, and adds the node that will fill it."""
        if func.overloadpacket is aten.empty:  # the commonest call by far, and its shape needs no inference
            return self._arena.empty_like(func(*args, **{**kwargs, "device": "meta"}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        metas = {id(tensor): _meta_like(tensor) for tensor in tensors}
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: metas[id(tensor)], (args, kwargs))
        meta_result = _result_shapes(func, meta_args, meta_kwargs)
        # An in-place operation returns one of its inputs, which needs no new memory.
        inputs = {id(metas[id(tensor)]): tensor for tensor in tensors}
        result = tree_map_only(
            Tensor, lambda meta: inputs[id(meta)] if id(meta) in inputs else self._arena.empty_like(meta), meta_result
        )
        is_native = self._native is not None and not kwargs and self._native(func, result, args)
        if not is_native and func.overloadpacket not in ALLOCATIONS:
            self._add_callback(_call_into, result, func, args, kwargs)
        return result


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _result_shapes(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation on meta tensors, which gives the shapes of its result and computes nothing."""
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = {**kwargs, "device": "meta"}
    try:
        return func(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        raise _cannot_replay(str(func), "its result or the shape of it depends on a tensor's values") from error


def _call_into(result: Any, func: Any, args: Any, kwargs: Any) -> None:
    """Runs an operation during a replay, and copies its output into the `result` allocated at capture."""
    for buffer, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(buffer, Tensor) and buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)
