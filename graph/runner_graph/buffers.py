"""A graph's own copy of its inputs: any tree of tensors in attrs records and tuples."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

import attrs
import torch
from torch import Tensor

from runner_graph.pages import map_pages
from runner_strategies import Lengths, Refusal

WIDE_TABLE = 2048  # columns
Tree = TypeVar("Tree")


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """Empty, unless it is an attrs class."""
    return tuple(attrs.fields_dict(kind)) if attrs.has(kind) else ()


def map_tensors(tree: Tree, change: Callable[[Tensor], Tensor | None]) -> Tree:
    if isinstance(tree, Tensor):
        return cast(Tree, change(tree))
    if isinstance(tree, tuple):
        return cast(Tree, tuple(map_tensors(item, change) for item in tree))
    if attrs.has(type(tree)):
        record: Any = tree
        changes = {f.alias: map_tensors(getattr(tree, f.name), change) for f in attrs.fields(type(record)) if f.init}
        return cast(Tree, attrs.evolve(record, **changes))
    return tree


def buffer_for(example: Tensor) -> Tensor:
    """A block table has room for the longest request. On the host, only the columns that get used take memory."""
    is_wide_table = example.dtype == torch.int32 and example.dim() == 2 and example.shape[1] >= WIDE_TABLE
    if example.is_cpu and is_wide_table and not example.count_nonzero():
        return torch.frombuffer(map_pages(example.nbytes, sparse=True), dtype=torch.int32).view(example.shape)
    return example.clone()


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor, `Lengths` or plain value, with the way to it."""
    if isinstance(tree, tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, f"{path}[{index}]")
    elif attrs.has(type(tree)) and not isinstance(tree, Lengths):
        for field in attrs.fields(type(tree)):
            yield from leaves(getattr(tree, field.name), f"{path}.{field.name}".lstrip("."))
    else:
        yield path, tree


def copy_into(fixed: Any, fresh: Any, name: str = "inputs") -> None:
    """A table may be narrower than its buffer, whose other columns then stay as they are."""
    if type(fixed) is not type(fresh):
        raise _stale(name, fixed, fresh)
    if isinstance(fixed, Tensor):
        if (room := fixed.shape) != (shape := fresh.shape):
            if room[0] != shape[0] or room[-1] < shape[-1]:
                raise _stale(name, room, shape)
            fixed = fixed.narrow(-1, 0, shape[-1])
        fixed.copy_(fresh)
    elif isinstance(fixed, Lengths):
        copy_into(fixed.device, fresh.device, name)
        fixed.known = fresh.known
    elif isinstance(fixed, tuple) and len(fixed) == len(fresh):
        for pair in zip(fixed, fresh, strict=True):
            copy_into(*pair, name)
    elif names := _field_names(cast(Hashable, type(fixed))):
        for field in names:
            copy_into(getattr(fixed, field), getattr(fresh, field), field)
    elif fixed != fresh:
        raise _stale(name, fixed, fresh)


def _stale(name: str, fixed: object, fresh: object) -> Refusal:
    return Refusal(f"a graph was captured with {name} = {fixed!r} and cannot replay it as {fresh!r}")
