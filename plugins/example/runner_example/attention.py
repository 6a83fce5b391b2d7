from torch import Tensor

from runner_strategies import (
    Attention,
    Backend,
    Batch,
    CacheLayer,
    HeadSite,
    ModelTraits,
    Prepare,
    Sequences,
    hookimpl,
)


class Layer(CacheLayer):
    def __init__(self, site: HeadSite, backend: Backend) -> None:
        super().__init__(site.name)
        self.site, self.backend = site, backend

    def bind(self, pages: Tensor) -> None:
        self.cache = self.backend.kv_cache(pages, self.site.key_size, self.site.value_size)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """This may be captured, so all that changes from step to step must come from the slot."""
        sequences: Sequences = self.slot.value
        self.access.writer.write_kv(self.cache, keys, values, sequences.slots)
        self.access.reader.paged_attention(query, self.cache, sequences, self.site.scoring, out=out)


class MeteredGQA(Attention):
    """Grouped-query attention that counts the cached tokens it reads, for `runner_stats` and `/metrics`."""

    vllm_adapter = "runner_plugins.attention.gqa.vllm_adapter"  # finds each HeadSite in vLLM's model
    tokens_read = 0

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        return None if model.config.get("kv_lora_rank") else "it caches keys and values per head"

    def make_layers(self, site: HeadSite, prepare: Prepare) -> list[CacheLayer]:
        return [Layer(site, self.backend)]

    @hookimpl
    def build_metadata(self, batch: Batch, sequences: Sequences) -> Sequences:
        self.tokens_read += int((batch.positions_bound + batch.query_lens).sum())
        return sequences

    def stats(self) -> dict[str, int]:
        return {"tokens_read": self.tokens_read}
