"""The indexer, and latent attention over what it selects."""

from torch import Tensor

from runner_plugins.attention.mla.layer import MLALayer
from runner_strategies import Backend, CacheLayer, IndexerSite, Prepare, Sequences


class Indexer(CacheLayer):
    """Scores the cached tokens with small keys of its own, and selects the best for each query."""

    def __init__(self, site: IndexerSite, backend: Backend, prepare: Prepare) -> None:
        super().__init__(site.name)
        self._backend = backend
        self._query, self._key_and_gains = prepare(site.query), prepare(site.key_and_gains)
        self._key_norm, self._rotary = site.key_norm, site.rotary
        self._query_bias, self._key_and_gains_bias = site.query_bias, site.key_and_gains_bias
        self.cache_format = site.cache_format
        self._size = len(site.key_norm.gain)

    def bind(self, pages: Tensor) -> None:
        """Takes its cache, whose entry is one key."""
        self._cache = self.lay_out(self._backend, pages, self._size, self._size)

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor, out: Tensor) -> None:
        """Caches the tokens' index keys, and fills `out` with the positions that each token attends to.

        The model also scales the scores. That cannot change their order, so it is left out.
        """
        backend = self._backend
        sequences: Sequences = self.slot.value.sequences
        both = backend.linear(hidden, self._key_and_gains, self._key_and_gains_bias)
        key, gains = both.tensor_split([self._size], dim=1)
        key = backend.normalize(key, self._key_norm)[:, None]
        query = backend.linear(query_source, self._query, self._query_bias).unflatten(1, (-1, self._size))
        backend.rotate_pair(query, key, positions, self._rotary)
        self.access.writer.write_kv(self._cache, key, None, sequences.slots)
        self.access.reader.select_tokens(query, gains, self._cache, sequences, out)


class SFALayer(MLALayer):
    """Latent attention in which each token attends only to the positions that an indexer selects."""

    indexer: Indexer | None
    """None in a layer that reuses the selection of an earlier layer."""
    selection: Tensor
    """[most tokens, k] in int32: one buffer for all of a model's layers."""

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor) -> Tensor:
        """[T, k]: this layer's own selection, or else the one that is still in the buffer."""
        selected = self.selection[: len(hidden)]
        if self.indexer is not None:
            self.indexer.select(hidden, query_source, positions, selected)
        return selected
