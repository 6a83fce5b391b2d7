"""Tensors that all layers of a pass derive alike from the step's inputs, such as slots and block tables."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from torch.utils.weak import WeakIdKeyDictionary

Value = TypeVar("Value")


class PassMemo:
    """The first layer of a pass computes a value, and the later ones reuse it.

    A value lives no longer than the input that it came from. It must be cleared when a capture begins and when it
    ends, as a graph computes its own values and shares them with nothing outside.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forgets all values."""
        self._by_source = WeakIdKeyDictionary()

    def get(self, layer: object, source: object, key: Hashable, make: Callable[[], Value]) -> Value:
        """`make()`, which must depend only on `source` and `key`, and must not hold `source`.

        A layer that asks again has begun a new pass, in which `source` may have other contents.
        """
        entries: dict[Hashable, tuple[set[int], object]] = self._by_source.setdefault(source, {})
        if key not in entries or id(layer) in entries[key][0]:
            entries[key] = set(), make()
        layers, value = entries[key]
        layers.add(id(layer))
        return cast(Value, value)
