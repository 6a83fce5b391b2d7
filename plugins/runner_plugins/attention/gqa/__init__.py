"""The `gqa` plugin and its layer. `chunks` splits requests for chunked attention."""

from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.nn.functional import pad

from runner_plugins.attention.gqa.chunks import Chunking
from runner_strategies import (
    Attention,
    Backend,
    CacheLayer,
    EngineTraits,
    HeadSite,
    Lengths,
    ModelTraits,
    Prepare,
    Sequences,
    hookimpl,
    skippable,
)


def _causal_lengths(sequences: Sequences, tokens: int) -> Tensor:
    """[T]: how many keys each token sees. Padding sees none."""
    ends = sequences.query_starts.device[1:]
    index = torch.arange(tokens, device=ends.device, dtype=ends.dtype)
    request = (index[:, None] >= ends).sum(1)
    cached_before = pad(sequences.kv_lens.device - ends, (0, 1), value=-tokens)
    return (cached_before[request] + index + 1).clamp(min=0)


@frozen(eq=False)
class ChunkedSequences:
    """The metadata of a model whose chunked layers attend to requests that are split at each chunk."""

    whole: Sequences
    split: tuple[Sequences, ...]  # for each of the plugin's chunkings


class GQA(Attention):
    """Multi-head, grouped-query and multi-query attention, with windows, chunks, soft cap, sinks and ALiBi."""

    vllm_adapter = "runner_plugins.attention.gqa.vllm_adapter"
    prefills_alike_in_graphs = True
    _has_sinks = False

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self._chunkings: list[Chunking] = []  # the layers add theirs once they know their block size

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        is_latent = model.config.get("kv_lora_rank") and not model.expands_latents
        return None if is_latent else f"{model.architecture} caches keys and values per head"

    @hookimpl
    @skippable
    def build_metadata(self, sequences: Sequences) -> Sequences | ChunkedSequences:
        if sequences.visible is not None or not (self._has_sinks or self._chunkings):
            return sequences
        tokens = len(sequences.slots) // self.engine.layout.prefill_context
        whole = self._for_sinks(sequences, tokens)
        split = tuple(self._for_sinks(chunking.split(sequences, tokens), tokens) for chunking in self._chunkings)
        return ChunkedSequences(whole, split) if split else whole

    def _for_sinks(self, sequences: Sequences, tokens: int) -> Sequences:
        """Sinks need the log-sum-exp, which a backend promises only with `visible`."""
        return evolve(sequences, visible=Lengths(_causal_lengths(sequences, tokens))) if self._has_sinks else sequences

    def make_layers(self, site: HeadSite, prepare: Prepare) -> list[CacheLayer]:
        self._has_sinks |= site.sinks is not None
        return [GQALayer(site, self.backend, self._chunkings)]


class GQALayer(CacheLayer):
    honours = "chunk", "alibi", "shared_kv", "non_causal", "given_context"

    def __init__(self, site: HeadSite, backend: Backend, chunkings: list[Chunking] | None = None) -> None:
        super().__init__(site.name)
        self._backend = backend
        self._site = site
        self._chunkings = chunkings
        self._within_chunk = evolve(site.scoring, chunk=0)
        self.cache_format, self.sinks = site.cache_format, site.sinks

    def bind(self, pages: Tensor) -> None:
        self._cache = self.lay_out(self._backend, pages, self._site.key_size, self._site.value_size)
        self._split_index = self._add_chunking(Chunking(self._site.scoring.chunk, self._cache.block_size))

    def _add_chunking(self, chunking: Chunking) -> int | None:
        """Its index in the metadata, if splitting the requests lets this layer use the backend's kernels."""
        backend, operation = self._backend, Backend.paged_attention
        gains = chunking.chunk and backend.has_kernel(operation) and not backend.honours(operation, "chunk")
        if not gains or self._chunkings is None or chunking.chunk % chunking.block_size:
            return None
        if chunking not in self._chunkings:
            self._chunkings.append(chunking)
        return self._chunkings.index(chunking)

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Caches the keys and values of the pass's tokens, for a site with a `given_context`."""
        metadata = self.slot.value
        sequences = metadata.whole if isinstance(metadata, ChunkedSequences) else metadata
        self.access.writer.write_kv(self._cache, keys, values, sequences.slots)

    def attend(self, query: Tensor, keys: Tensor | None, values: Tensor | None, out: Tensor) -> None:
        """All four are [T, heads, size]. A layer that shares another's cache gets no keys and values."""
        sequences, scoring = self.slot.value, self._site.scoring
        if isinstance(sequences, ChunkedSequences):
            if self._split_index is None:
                sequences = sequences.whole
            else:
                sequences, scoring = sequences.split[self._split_index], self._within_chunk
        if not scoring.causal and sequences.visible is not None:  # a causal mask, made for another model's sinks
            sequences = evolve(sequences, visible=None)
        if keys is not None:
            self.access.writer.write_kv(self._cache, keys, values, sequences.slots)
        attended = self.access.reader.paged_attention(query, self._cache, sequences, scoring, out=out)
        if self.sinks is not None:
            self._backend.add_sinks(attended, self.sinks, out)
