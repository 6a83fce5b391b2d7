"""A graph's static input buffers. Inputs are trees: tensors nested in attrs records and tuples."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

import attrs
import torch
from torch import Tensor

from runner_graph.pages import map_pages
from runner_strategies import Lengths, Refusal

WIDE_TABLE_COLUMNS = 2048
Tree = TypeVar("Tree")


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """Returns the field names of an attrs class, and () for any other class."""
    return tuple(attrs.fields_dict(kind)) if attrs.has(kind) else ()


def map_tensors(tree: Tree, change: Callable[[Tensor], Tensor | None]) -> Tree:
    """Returns a copy of the tree with `change` applied to each tensor."""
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
    """Returns a static buffer that starts as a copy of `example`.

    A block table is sized for the longest possible request, and is mostly unused. On the host it is mapped lazily, so
    that only the columns in use take memory.
    """
    is_wide_table = example.dtype == torch.int32 and example.dim() == 2 and example.shape[1] >= WIDE_TABLE_COLUMNS
    if example.is_cpu and is_wide_table and not example.count_nonzero():
        return torch.frombuffer(map_pages(example.nbytes, sparse=True), dtype=torch.int32).view(example.shape)
    return example.clone()


def first_columns(buffer: Tensor, count: int) -> Tensor:
    """Returns a view of a static buffer, which `copy_into` knows to be in place already."""
    view = buffer.narrow(-1, 0, count)
    vars(view)["view_of"] = buffer
    return view


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each tensor, `Lengths` and plain value with its path, such as "metadata[0].slots"."""
    if isinstance(tree, tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, f"{path}[{index}]")
    elif attrs.has(type(tree)) and not isinstance(tree, Lengths):
        for field in attrs.fields(type(tree)):
            yield from leaves(getattr(tree, field.name), f"{path}.{field.name}".lstrip("."))
    else:
        yield path, tree


def copy_into(buffer: Any, value: Any, name: str = "inputs") -> None:
    """Copies the tree `value` into the tree `buffer`, or raises `Refusal` if they do not match.

    A table may be narrower than its buffer. The buffer's other columns then keep their old contents. Plain values must
    be equal, because the capture has frozen them. A tensor that is its own buffer is not copied.
    """
    if (kind := type(buffer)) is not type(value):
        raise _cannot_replay(name, buffer, value)
    if kind is Lengths:
        if buffer.device is not value.device:
            copy_into(buffer.device, value.device, name)
        buffer.known = value.known
    elif isinstance(buffer, tuple) and len(buffer) == len(value):
        for index, item in enumerate(value):
            copy_into(buffer[index], item, name)
    elif names := _field_names(cast(Hashable, kind)):
        for field in names:
            if (own := getattr(buffer, field)) is not (given := getattr(value, field)):
                copy_into(own, given, field)
    elif isinstance(buffer, Tensor):
        if buffer is value or buffer is getattr(value, "view_of", None):
            return
        if (capacity := buffer.shape) != (shape := value.shape):
            if len(shape) < 2 or capacity[:-1] != shape[:-1] or capacity[-1] < shape[-1]:
                raise _cannot_replay(name, capacity, shape)
            buffer = buffer.narrow(-1, 0, shape[-1])
        buffer.copy_(value)
    elif buffer != value:
        raise _cannot_replay(name, buffer, value)


def _cannot_replay(name: str, buffer: object, value: object) -> Refusal:
    return Refusal(f"a graph was captured with {name} = {buffer!r} and cannot replay it as {value!r}")
