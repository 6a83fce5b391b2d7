from torch import Tensor

from runner_strategies import Backend, CacheLayer, ModelTraits, Plugin, Scoring, Sequences, hookimpl


class GQA(Plugin):
    """Multi-head, grouped-query and multi-query attention, with sliding window and soft cap."""

    role = "attention"
    vllm_adapter = "runner_plugins.gqa.vllm_adapter"

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        return None if model.config.get("kv_lora_rank") else f"{model.architecture} caches keys and values per head"

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> Sequences:
        return sequences


class GQALayer(CacheLayer):
    def __init__(self, name: str, backend: Backend, key_size: int, value_size: int, scoring: Scoring) -> None:
        super().__init__(name)
        self._backend = backend
        self._sizes = key_size, value_size
        self._scoring = scoring

    def bind(self, pages: Tensor) -> None:
        self._cache = self._backend.kv_cache(pages, *self._sizes)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """All four are [T, heads, size]."""
        sequences: Sequences = self.slot.value
        self.access.writer.write_kv(self._cache, keys, values, sequences.slots)
        self.access.reader.paged_attention(query, self._cache, sequences, self._scoring, out=out)
