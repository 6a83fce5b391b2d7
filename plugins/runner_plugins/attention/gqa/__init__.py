import torch
from attrs import evolve
from torch import Tensor
from torch.nn.functional import pad

from runner_strategies import (
    Attention,
    Backend,
    CacheLayer,
    HeadSite,
    Lengths,
    ModelTraits,
    Prepare,
    Sequences,
    hookimpl,
)


def _causal_lengths(sequences: Sequences, tokens: int) -> Tensor:
    """[T]: how many keys each token sees. Padding sees none."""
    ends = sequences.query_starts.device[1:]
    index = torch.arange(tokens, device=ends.device, dtype=ends.dtype)
    request = (index[:, None] >= ends).sum(1)
    cached_before = pad(sequences.kv_lens.device - ends, (0, 1), value=-tokens)
    return (cached_before[request] + index + 1).clamp(min=0)


class GQA(Attention):
    """Multi-head, grouped-query and multi-query attention, with sliding window, soft cap and sinks."""

    vllm_adapter = "runner_plugins.attention.gqa.vllm_adapter"
    prefills_alike_in_graphs = True
    _has_sinks = False

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        return None if model.config.get("kv_lora_rank") else f"{model.architecture} caches keys and values per head"

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> Sequences:
        if not self._has_sinks or sequences.visible is not None:
            return sequences
        # Sinks need the log-sum-exp, which a backend promises only with `visible`.
        tokens = len(sequences.slots) // self.engine.layout.prefill_context
        return evolve(sequences, visible=Lengths(_causal_lengths(sequences, tokens)))

    def make_layers(self, site: HeadSite, prepare: Prepare) -> list[CacheLayer]:
        self._has_sinks |= site.sinks is not None
        return [GQALayer(site, self.backend)]


class GQALayer(CacheLayer):
    def __init__(self, site: HeadSite, backend: Backend) -> None:
        super().__init__(site.name)
        self._backend = backend
        self._site = site
        self.cache_format, self.sinks = site.cache_format, site.sinks

    def bind(self, pages: Tensor) -> None:
        self._cache = self.lay_out(self._backend, pages, self._site.key_size, self._site.value_size)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """All four are [T, heads, size]."""
        sequences: Sequences = self.slot.value
        self.access.writer.write_kv(self._cache, keys, values, sequences.slots)
        attended = self.access.reader.paged_attention(query, self._cache, sequences, self._site.scoring, out=out)
        if self.sinks is not None:
            self._backend.add_sinks(attended, self.sinks, out)
