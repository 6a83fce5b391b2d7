from torch import Tensor

from runner_strategies import (
    Attention,
    Backend,
    CacheLayer,
    HeadSite,
    ModelTraits,
    Prepare,
    Sequences,
    hookimpl,
)


class GQA(Attention):
    """Multi-head, grouped-query and multi-query attention, with sliding window and soft cap."""

    vllm_adapter = "runner_plugins.attention.gqa.vllm_adapter"
    prefills_alike_in_graphs = True

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        return None if model.config.get("kv_lora_rank") else f"{model.architecture} caches keys and values per head"

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> Sequences:
        return sequences

    def make_layers(self, site: HeadSite, prepare: Prepare) -> list[CacheLayer]:
        return [GQALayer(site, self.backend)]


class GQALayer(CacheLayer):
    def __init__(self, site: HeadSite, backend: Backend) -> None:
        super().__init__(site.name)
        self._backend = backend
        self._site = site

    def bind(self, pages: Tensor) -> None:
        self._cache = self._backend.kv_cache(pages, self._site.key_size, self._site.value_size)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """All four are [T, heads, size]."""
        sequences: Sequences = self.slot.value
        self.access.writer.write_kv(self._cache, keys, values, sequences.slots)
        self.access.reader.paged_attention(query, self._cache, sequences, self._site.scoring, out=out)
