from typing import Any

import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_example.attention import Layer
from runner_strategies import (
    Attention,
    Backend,
    CacheLayer,
    EngineTraits,
    HeadSite,
    ModelTraits,
    Prepare,
    Refusal,
    Sequences,
    hookimpl,
    operation,
)


@frozen
class StreamingOptions:
    sinks: int = field(default=4, validator=validators.ge(0))
    window: int = field(default=8, validator=validators.ge(1))
    first_layer: int = field(default=1, validator=validators.ge(0))  # earlier layers keep their full attention


@frozen(eq=False)
class StreamingMetadata:
    sequences: Sequences
    selected: Tensor  # [T, sinks + window]


@operation
def visible_positions(backend: Backend, sequences: Sequences, sinks: int, window: int) -> Tensor:
    """The positions that each token attends to, then -1. As an operation, it may have a kernel in a backend."""
    tokens, ends = torch.arange(len(sequences.slots), device=backend.device), sequences.query_starts.device[1:]
    request = (tokens[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)
    lengths = sequences.kv_lens.device[request] - (ends[request] - 1 - tokens)  # of the text up to each token
    lengths = lengths.masked_fill(tokens >= ends[-1], 0)[:, None]  # padding sees nothing
    columns = torch.arange(sinks + window, device=backend.device)
    positions = columns + (columns >= sinks) * (lengths - sinks - window).clamp(min=0)
    return positions.masked_fill(positions >= lengths, -1).int()


class StreamingLayer(Layer):
    def attend(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        sequences, selected = self.slot.value.sequences, self.slot.value.selected
        self.access.writer.write_kv(self.cache, keys, values, sequences.slots)
        self.access.reader.paged_attention(query, self.cache, sequences, self.site.scoring, selected=selected, out=out)


class Streaming(Attention):
    """In the later layers, a token sees only the text's first few tokens and its latest, as in StreamingLLM."""

    Options = StreamingOptions
    vllm_adapter = "runner_plugins.attention.gqa.vllm_adapter"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        if engine.layout.prefill_context > 1 or engine.layout.decode_context > 1:
            raise Refusal("the streaming plugin does not work with context parallelism")

    @hookimpl
    def claim_layers(self, model: ModelTraits) -> range | None:
        is_latent = model.config.get("kv_lora_rank")
        return None if is_latent else range(self.options.first_layer, model.config["num_hidden_layers"])

    def make_layers(self, site: HeadSite, prepare: Prepare) -> list[CacheLayer]:
        if site.scoring.window:
            raise Refusal(f"{site.name} has a sliding window of its own, whose first blocks are freed")
        return [StreamingLayer(site, self.backend)]

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> StreamingMetadata:
        selected = visible_positions(self.backend, sequences, self.options.sinks, self.options.window)
        return StreamingMetadata(sequences, selected)

    def reference_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor) -> Tensor:
        positions = torch.arange(len(query))
        kept = (positions < self.options.sinks) | (positions > positions[:, None] - self.options.window)
        return super().reference_attention(query, keys, values, scale, visible & kept)
