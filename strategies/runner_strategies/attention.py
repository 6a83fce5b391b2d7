"""The part of an attention plugin that a model's layers call."""

from abc import ABC, abstractmethod
from typing import Any

from attrs import define
from torch import Tensor


@define(eq=False)
class MetadataSlot:
    """Where the runner leaves the step's metadata for all layers of one kind."""

    value: Any = None


class CacheLayer(ABC):
    """A layer that owns a part of the KV cache."""

    slot: MetadataSlot  # set by the runner

    def __init__(self, name: str) -> None:
        self.name = name  # as the scheduler's cache groups know it

    @abstractmethod
    def bind(self, pages: Tensor) -> None:
        """Takes its cache, [blocks, heads, block size, entry]. A later call replaces it."""
