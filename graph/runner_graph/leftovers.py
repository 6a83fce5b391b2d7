"""Guards against tensors that are first made inside a capture, and then used outside it.

A capture records work without doing it. So a value that a layer computes and caches there, such as a converted weight,
holds garbage until that very graph is replayed. Without this guard, the result would be wrong output and no error.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner_strategies import Refusal


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


class Leftovers(TorchFunctionMode):
    """While it is entered, it notes the tensors that torch makes on `device`. `seal` then guards those still alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.are_usable = False
        """True while their own graph runs."""
        self._device_type = device.type
        self._makers: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self._made: list[tuple[weakref.ref[Tensor], str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list):
            with torch._C.DisableTorchFunction():
                for tensor in _tensors([result]):
                    self._note(tensor, func, [args, [*(kwargs or {}).values()]])
        return result

    def _note(self, tensor: Tensor, func: Any, arguments: list[Any]) -> None:
        if tensor.device.type != self._device_type:
            return
        storage = tensor.untyped_storage()
        if storage not in self._makers:
            if any(storage is argument.untyped_storage() for argument in _tensors(arguments)):
                return  # a view of an older tensor, or the result of an operation in place
            self._makers[storage] = getattr(func, "__name__", str(func))
        self._made.append((weakref.ref(tensor), self._makers[storage]))

    def seal(self, outputs: Collection[Tensor]) -> None:
        """From now on, any use of a noted tensor other than the graph's `outputs` raises `Refusal`."""
        made, self._made = self._made, []
        for reference, maker in made:
            if type(tensor := reference()) is Tensor and not any(tensor is output for output in outputs):
                vars(tensor).update(leftovers=self, maker=maker)
                tensor.__class__ = _Leftover


class _Leftover(Tensor):
    """The class that a guarded tensor is given."""

    leftovers: Leftovers
    maker: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in _tensors([args, [*(kwargs or {}).values()]]):
                if isinstance(tensor, cls) and not tensor.leftovers.are_usable:
                    raise Refusal(
                        f"a tensor of shape {list(tensor.shape)} was first made inside a graph's capture, by "
                        f"`{tensor.maker}`, and is now used outside that graph, where it holds no value. "
                        "Make it while the model loads, or anew in each pass"
                    )
            return func(*args, **(kwargs or {}))
