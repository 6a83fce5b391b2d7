"""The part of an attention plugin that a model's layers call, and how those reach their cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, Protocol

from attrs import define, frozen
from torch import Tensor

from runner_strategies.backend import Backend
from runner_strategies.batch import Sequences
from runner_strategies.cache_formats import CacheFormat
from runner_strategies.operands import KVCache, LatentProlog, Partial, Scoring


class CacheWriter(Protocol):
    """The backend's operations that write a cache. A layer calls one of them once in a pass, for all its tokens."""

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        """As `Backend.write_kv`."""

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Backend.latent_prolog`."""


class CacheReader(Protocol):
    """The backend's operations that read a cache. Positions count from a request's start, wherever they are stored."""

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """As `Backend.read_keys`."""

    def paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        """As `Backend.paged_attention`."""

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """As `Backend.select_tokens`."""


@frozen(eq=False)
class CacheAccess:
    """How layers reach one cache group. On one rank, the writer and the reader are the backend itself."""

    writer: CacheWriter
    """Under prefill context parallelism, it also sends this rank's keys to the others."""
    reader: CacheReader
    """Under decode context parallelism, it also merges the other ranks' results."""
    placements: tuple[Callable[[Sequences, Tensor], Sequences], ...] = ()
    """Before each pass, these turn the `Sequences` into what the writer and reader expect.

    They apply in order. Each takes the sequences and the position of each token.
    """


@define(eq=False)
class MetadataSlot:
    """Where the runner leaves a pass's metadata. One plugin's layers in one cache group share a slot."""

    value: Any = None
    """What the plugin's `build_metadata` returned."""


class CacheLayer(ABC):
    """A layer that owns a part of the KV cache. It gets context parallelism by going through `access`."""

    name: str
    """Its name in the scheduler's cache groups."""
    slot: MetadataSlot
    """Holds the metadata of the present pass. The runner sets it before `bind`."""
    access: CacheAccess
    """The operations on its cache. The runner sets it before `bind`."""
    cache_format: CacheFormat | None = None
    """Its site's `cache_format`, if it honours that. Its pages are then uint8, for `lay_out`."""
    honours: Collection[str] = ()
    """The `extensions` of a `HeadSite` that it implements. Start-up refuses it if its site has any other."""
    can_shard: bool = True
    """Whether decode-context ranks may each store a share of its cache. If not, each stores all of it."""

    @property
    def entry_bytes(self) -> int | None:
        """What one head takes for a token under `cache_format`, or None without one."""
        return self.cache_format.key_bytes + self.cache_format.value_bytes if self.cache_format else None

    def __init__(self, name: str) -> None:
        self.name = name

    def lay_out(
        self, backend: Backend, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None
    ) -> KVCache:
        """For `bind`: `Backend.kv_cache`, or `Backend.quantized_cache` if the layer has a `cache_format`."""
        if self.cache_format is None:
            return backend.kv_cache(pages, key_size, value_size, rope_pages)
        return backend.quantized_cache(pages, self.cache_format, rope_pages)

    @abstractmethod
    def bind(self, pages: Tensor) -> None:
        """Takes its cache, and drops any earlier one.

        Keys and values come as [blocks, heads, block size, entry]. A recurrent state comes as int8
        [blocks, 1, 1, bytes]. Another layer may have used a page before, so an unwritten one may hold anything.
        """

    def receive(self, blocks: Tensor) -> None:  # noqa: B027
        """On a decode server: a connector has filled these blocks for a request that has just arrived."""
