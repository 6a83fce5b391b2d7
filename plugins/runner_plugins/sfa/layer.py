"""The indexer, and latent attention over what it selects."""

from attrs import frozen
from torch import Tensor

from runner_plugins.mla.layer import MLALayer
from runner_strategies import AnyWeight, Backend, CacheLayer, Norm, Rotary, Sequences


@frozen(eq=False, kw_only=True)
class IndexerWeights:
    query: AnyWeight
    key_and_gains: AnyWeight  # one key for all heads, then a gain for each
    key_norm: Norm
    rotary: Rotary


class Indexer(CacheLayer):
    def __init__(self, name: str, backend: Backend, weights: IndexerWeights) -> None:
        super().__init__(name)
        self._backend = backend
        self._weights = weights
        self._size = len(weights.key_norm.gain)

    def bind(self, pages: Tensor) -> None:
        self._cache = self._backend.kv_cache(pages, self._size, self._size)

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor, out: Tensor) -> None:
        """The model also scales the scores, which cannot change their order."""
        backend, weights = self._backend, self._weights
        sequences: Sequences = self.slot.value.sequences
        key, gains = backend.linear(hidden, weights.key_and_gains).tensor_split([self._size], dim=1)
        key = backend.normalize(key, weights.key_norm)[:, None]
        query = backend.linear(query_source, weights.query).unflatten(1, (-1, self._size))
        backend.rotate(key, positions, weights.rotary)
        backend.rotate(query, positions, weights.rotary)
        self.access.writer.write_kv(self._cache, key, None, sequences.slots)
        self.access.reader.select_tokens(query, gains, self._cache, sequences, out)


class SFALayer(MLALayer):
    indexer: Indexer | None  # None in a layer that shares the index of one before it
    selection: Tensor  # [most tokens, k] int32, one buffer for all of a model's layers

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor) -> Tensor:
        selected = self.selection[: len(hidden)]
        if self.indexer is not None:
            self.indexer.select(hidden, query_source, positions, selected)
        return selected
