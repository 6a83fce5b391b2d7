"""The part of an attention plugin that a model's layers call, and how those reach their cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from attrs import define, frozen
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.operands import KVCache, LatentProlog, Partial, Scoring


class CacheWriter(Protocol):
    """The backend's operations that write a cache. A layer calls one of them once in a pass, for all its tokens."""

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None: ...

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class CacheReader(Protocol):
    """The backend's operations that read a cache. Positions count from a request's start, wherever they are stored."""

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor: ...

    def paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial: ...

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None: ...


@frozen(eq=False)
class CacheAccess:
    """How layers reach one cache group. On one rank, the writer and the reader are the backend itself."""

    writer: CacheWriter
    reader: CacheReader
    # Applied in turn before each pass: (sequences, each token's position) -> what writer and reader expect.
    placements: tuple[Callable[[Sequences, Tensor], Sequences], ...] = ()


@define(eq=False)
class MetadataSlot:
    """Where the runner leaves the step's metadata for all layers of one kind."""

    value: Any = None


class CacheLayer(ABC):
    """A layer that owns a part of the KV cache. It gets context parallelism by going through `access`."""

    slot: MetadataSlot  # set by the runner
    access: CacheAccess  # set by the runner

    def __init__(self, name: str) -> None:
        self.name = name  # as the scheduler's cache groups know it

    @abstractmethod
    def bind(self, pages: Tensor) -> None:
        """Takes its cache, [blocks, heads, block size, entry]. A later call replaces it."""

    def receive(self, blocks: Tensor) -> None:  # noqa: B027
        """A connector has filled these blocks, for a request that this node has just been given."""
