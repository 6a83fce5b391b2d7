"""The classifier for the decode server of a disaggregated prefill/decode (PD) deployment."""

from typing import Any

import numpy as np

from runner_strategies import Backend, Batch, EngineTraits, Ints, Phase, Plugin, hookimpl, skippable


class PDRecompute(Plugin):
    """Classifies a request's first step after a KV transfer as decode.

    vLLM computes the last prompt token again after a transfer. As prefill, that one token would keep the whole batch
    out of its decode graph.
    """

    role = "classify"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self._received: set[str] = set()  # requests whose transfer has begun, until their first step
        self._recomputed = 0

    @hookimpl
    def request_receiving(self, request_id: str) -> None:
        self._received.add(request_id)

    @hookimpl
    @skippable
    def classify(self, batch: Batch) -> Ints | None:
        if self._received.isdisjoint(batch.request_ids):
            return None
        first_step = np.array([request_id in self._received for request_id in batch.request_ids])
        self._received.difference_update(batch.request_ids)
        recomputes = first_step & (batch.positions_bound == batch.prefill_lens - 1)
        self._recomputed += int(recomputes.sum())
        return np.where(recomputes, Phase.DECODE.value, Phase.UNDECIDED.value)

    @hookimpl
    def request_finished(self, request_id: str) -> None:
        self._received.discard(request_id)

    @hookimpl
    def request_preempted(self, request_id: str) -> None:
        self._received.discard(request_id)

    def stats(self) -> dict[str, int]:
        return {"waiting": len(self._received), "recomputed": self._recomputed}
