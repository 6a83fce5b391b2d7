"""Intercepts plain torch: to record it as nodes of a host graph, or to run it with a backend's kernels."""

from collections.abc import Callable, Container
from contextlib import suppress
from functools import cache, lru_cache
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from runner_graph.arena import Arena
from runner_strategies import Refusal

NativeOperators = Callable[..., bool]  # see `HostGraphPool`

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


# Asking an operator takes longer than making a view, and an eager pass asks hundreds of times.
@cache
def _is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


@cache
def _is_view(func: Any) -> bool:
    return bool(func.is_view or func.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags)


class _Operations(TorchDispatchMode):
    """Hands each torch operation that computes something to `handle`. Views are made at once."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            # A composite such as `reshape` or `to` may or may not copy, so decompose it and handle its parts.
            if _is_composite(func):
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if _is_view(func):
                return func(*args, **kwargs)
            return self.handle(func, args, kwargs)

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class RecordOperations(_Operations):
    """Allocates each operation's result in the arena, and adds native launches or a callback that will fill it."""

    def __init__(self, arena: Arena, add_callback: Callable[..., None], native: NativeOperators | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arena = arena
        self._add_callback = add_callback
        self._native = native
        self._offers_keywords = native is not None and _takes_keywords(native)

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket is aten.empty:  # the commonest call by far, and its shape needs no inference
            return self._arena.empty_like(func(*args, **{**kwargs, "device": "meta"}))
        try:
            result = _empty_result(func, args, kwargs, self._arena.empty_like)
        except _NoShape as error:
            raise _cannot_replay(str(func), "its result or the shape of it depends on a tensor's values") from error
        native = self._native if self._offers_keywords or not kwargs else None
        if not (native and native(func, result, args, **kwargs)) and func.overloadpacket not in ALLOCATIONS:
            self._add_callback(_call_into, result, func, args, kwargs)
        return result


class RunNatively(_Operations):
    """Runs these operators at once, with the kernels that a graph would record for them. Torch runs all others."""

    def __init__(self, native: NativeOperators, operators: Container[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._native = native
        self._operators = operators

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in self._operators and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            with suppress(_NoShape):  # as for indexing with a mask
                result = _empty_result(func, args, kwargs, _empty_on_host)
                if self._native(func, result, args, **kwargs):
                    return result
        return func(*args, **kwargs)


def _takes_keywords(function: Callable[..., object]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature(function).parameters.values())


class _NoShape(Exception):
    """An operation cannot run on meta tensors."""


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def _empty_on_host(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _empty_result(func: Any, args: Any, kwargs: Any, allocate: Callable[[Tensor], Tensor]) -> Any:
    """What the operation would return, with unwritten tensors in place of new ones."""
    leaves, structure = tree_flatten((args, kwargs))
    layouts = (_Layout(leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    call = func, structure, torch.get_default_dtype(), *layouts
    try:
        metas, result = _run_on_meta(*call)
    except TypeError:  # a custom operator's argument need not be hashable
        metas, result = _run_on_meta.__wrapped__(*call)
    # An in-place operation returns one of its inputs, which needs no new memory.
    inputs = dict(zip(map(id, metas), leaves, strict=True))
    return tree_map_only(Tensor, lambda meta: inputs[id(meta)] if id(meta) in inputs else allocate(meta), result)


@lru_cache(maxsize=1024, typed=True)
def _run_on_meta(func: Any, structure: TreeSpec, default_dtype: torch.dtype, *leaves: Any) -> tuple[list[Any], Any]:
    """The arguments as meta tensors, and the result for them. That is slow, and each layer asks for the same.

    The result's type may follow `default_dtype`, which is here to be part of the cache's key.
    """
    metas = [
        torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="meta")
        if isinstance(leaf, _Layout)
        else leaf
        for leaf in leaves
    ]
    args, kwargs = tree_unflatten(metas, structure)
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs["device"] = "meta"
    try:
        return metas, func(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        raise _NoShape from error


def _call_into(result: Any, func: Any, args: Any, kwargs: Any) -> None:
    """Runs an operation during a replay, and copies its output into the `result` allocated at capture."""
    for buffer, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(buffer, Tensor) and buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)
