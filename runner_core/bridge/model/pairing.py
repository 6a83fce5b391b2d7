"""Finds the tensors that correspond in two loads of one model, wherever its layers and their plugins keep them."""

from collections.abc import Iterator, Mapping
from functools import partial
from inspect import getclosurevars
from types import FunctionType, MethodType, ModuleType
from typing import Any

import attrs
import torch
from torch import Tensor

from runner_strategies import Backend, CacheFormat, Group, LayerAdapters, Plugin, Refusal

# These hold nothing that comes from the checkpoint.
NOT_ENTERED = Backend, Plugin, Group, LayerAdapters, type, ModuleType, str
CONFIGURATION = "vllm.config", "transformers.configuration_utils", "tokenizers"


def _parts(value: Any) -> Mapping[Any, Any]:
    """What an object refers to, by name or index."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):
        return getclosurevars(value).nonlocals
    if attrs.has(type(value)):
        return {field.name: getattr(value, field.name, None) for field in attrs.fields(type(value))}
    return {} if type(value).__module__.startswith(CONFIGURATION) else getattr(value, "__dict__", {})


def _cannot_replace(where: str, why: str) -> Refusal:
    return Refusal(f"the new weights cannot replace the old ones in place: {where} {why}; start a new engine")


class Pairing:
    """Walks the serving models and their fresh twins side by side. Where two paths meet, the first one counts."""

    def __init__(self) -> None:
        self.reached: dict[int, object] = {}  # the serving models' objects, by id

    def tensors(self, old: Any, new: Any, where: str, *, is_fixed: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor under `old`, with its counterpart. Raises `Refusal` for a change that a copy cannot make."""
        if isinstance(new, NOT_ENTERED) or id(old) in self.reached:
            return
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            self.reached[id(old)] = old
            if not new.numel():  # a weight that was taken, or a layer's cache, which a twin never gets
                return
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise _cannot_replace(where, f"was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}")
            if is_fixed and not torch.equal(old, new):
                raise _cannot_replace(where, "has changed, and the KV cache's scales must not")
            if old is not new and not is_fixed and not old.is_meta:
                yield old, new
        elif old is not new and (new_parts := _parts(new)):
            self.reached[id(old)] = old
            old_parts, is_fixed = _parts(old), is_fixed or isinstance(new, CacheFormat)
            for name, part in new_parts.items():
                own = where if name in ("_modules", "_parameters", "_buffers") else f"{where}.{name}"
                if attrs.has(type(new)):
                    self._refuse_changed_field(old_parts.get(name), part, own)
                if name in old_parts:
                    yield from self.tensors(old_parts[name], part, own, is_fixed=is_fixed)

    @staticmethod
    def _refuse_changed_field(old: Any, new: Any, where: str) -> None:
        """Graphs have captured an operand's numbers, and which tensors it has."""
        if isinstance(old, Tensor) != isinstance(new, Tensor):
            raise _cannot_replace(where, "is in only one of the two")
        if isinstance(new, float) and old != new:
            raise _cannot_replace(where, f"was {old}, and is {new}")
