"""The indexer, and latent attention over what it selects."""

from torch import Tensor

from runner_plugins.attention.mla.layer import MLALayer
from runner_strategies import Backend, CacheLayer, IndexerSite, Prepare, Sequences


class Indexer(CacheLayer):
    def __init__(self, site: IndexerSite, backend: Backend, prepare: Prepare) -> None:
        super().__init__(site.name)
        self._backend = backend
        self._query, self._key_and_gains = prepare(site.query), prepare(site.key_and_gains)
        self._key_norm, self._rotary = site.key_norm, site.rotary
        self._size = len(site.key_norm.gain)

    def bind(self, pages: Tensor) -> None:
        self._cache = self._backend.kv_cache(pages, self._size, self._size)

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor, out: Tensor) -> None:
        """The model also scales the scores, which cannot change their order."""
        backend = self._backend
        sequences: Sequences = self.slot.value.sequences
        key, gains = backend.linear(hidden, self._key_and_gains).tensor_split([self._size], dim=1)
        key = backend.normalize(key, self._key_norm)[:, None]
        query = backend.linear(query_source, self._query).unflatten(1, (-1, self._size))
        backend.rotate(key, positions, self._rotary)
        backend.rotate(query, positions, self._rotary)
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
