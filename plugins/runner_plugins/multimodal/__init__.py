"""The `multimodal` plugin. `positions` has M-RoPE, `spans` attention within an image, and the adapter the encoders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_plugins.multimodal.positions import RopePositions
from runner_plugins.multimodal.spans import Span, SpanReader, spans_in
from runner_strategies import Backend, Batch, CacheAccess, EngineTraits, Plugin, hookimpl


class Multimodal(Plugin):
    """Prompts with images or embeddings: the model's first layer gets embeddings, and not token ids."""

    role = "feature"
    vllm_adapter = "runner_plugins.multimodal.vllm_adapter"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        # The adapter sets these.
        self.embed: Callable[[Batch, Tensor], Tensor] | None = None  # a pass's token ids -> its embeddings
        self.forget_encodings: Callable[[], None] = lambda: None
        self.rope = RopePositions(engine, backend)
        self.attends_within_images = False
        self.images: dict[str, Sequence[tuple[int, int]]] = {}  # by request id: where each begins and ends
        self.encoder_bytes = 0
        self.counts = {"encoded": 0, "cached_encodings": 0}
        self._spans: list[Span] = []  # of the present pass; the readers share this list

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature in ("multimodal", "prompt_embeds")

    @hookimpl
    def begin_pass(self, batch: Batch, is_draft: bool) -> None:
        self._spans[:] = [] if is_draft or not self.images else spans_in(batch, self.images)

    @hookimpl
    def model_inputs(
        self, batch: Batch, token_ids: Tensor, positions: Tensor, is_draft: bool
    ) -> dict[str, Tensor] | None:
        """A drafter gets the placeholder tokens. A head also sees an image through the target's hidden states."""
        self.rope.begin_pass(batch, positions)
        if not batch.request_ids:  # a capture or a pass over padding, for which `begin_pass` may not have fired
            self._spans.clear()
        if is_draft or self.ranks.pipeline.rank:
            return None
        if self.embed is None or not batch.request_ids:
            model = self.engine.model
            zeros = torch.zeros(len(token_ids), model.hidden_size, dtype=model.dtype, device=self.backend.device)
            return {"inputs_embeds": zeros}
        return {"inputs_embeds": self.embed(batch, token_ids)}

    @hookimpl
    def avoid_graph(self) -> str | None:
        return "an image" if self._spans else None

    @hookimpl
    def split_cache(self, access: CacheAccess) -> CacheAccess | None:
        if not self.attends_within_images:
            return None
        return evolve(access, reader=SpanReader(access.reader, self.backend, self._spans))

    @hookimpl
    def weights_replaced(self) -> None:
        self.forget_encodings()

    def scratch_bytes(self) -> int:
        return self.encoder_bytes

    def stats(self) -> dict[str, int]:
        return dict(self.counts)
