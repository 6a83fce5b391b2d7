from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from runner_plugins.proposers.proposers import FromCheckpoint
from runner_strategies import Backend, Batch, Drafts, EngineTraits, ModelTraits, Refusal, Verified, hookimpl

EVERYTHING = -1


class DraftModel(FromCheckpoint):
    """Drafts with a smaller model that has the same vocabulary."""

    drafter_kind = "model"
    extra_tokens = 1

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        # It needs only tokens, so it can catch up later; but not over blocks that a sliding window has given back.
        draft = self.speculation.model
        self.rests = options.adaptive and draft is not None and not draft.config.get("sliding_window")
        self._behind = np.zeros(engine.max_requests, dtype=np.int64)  # tokens that it has skipped, by row

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        if "MTP" in draft.architecture:
            raise Refusal(f"vLLM loads only the prediction layer of {draft.name} as a drafter; use the mtp proposer")

    @hookimpl
    def request_added(self, row: int) -> None:
        self._behind[row] = EVERYTHING  # a cached prefix may have been computed while the drafter rested

    @hookimpl
    def request_rewound(self, row: int) -> None:
        self._behind[row] = EVERYTHING

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        if self.rests:
            batch = verified.batch
            behind = np.where(self._behind[batch.rows] == EVERYTHING, batch.positions_bound, self._behind[batch.rows])
            if not count and not batch.draft_lens.any():
                self._behind[batch.rows] = behind + batch.query_lens
                return None
            self._behind[batch.rows] = 0
            for index in np.flatnonzero(behind):
                self._catch_up(batch.take(index[None]), int(behind[index]))
        return super().propose(verified, count)

    def _catch_up(self, request: Batch, tokens: int) -> None:
        assert self.drafter is not None
        for start in range(-tokens, 0, self.engine.max_tokens):
            length = np.array([min(-start, self.engine.max_tokens)])
            self.drafter.run(evolve(request.advanced(start), query_lens=length, draft_lens=0 * length))

    def first_pass(self, verified: Verified) -> tuple[Batch, Tensor]:
        """It reads each token at its own position, so it goes one further than the target did."""
        batch = verified.batch
        extras_so_far = self.backend.upload(np.flatnonzero(batch.samples) + 1)
        return evolve(batch, query_lens=batch.query_lens + 1), verified.last_kept + extras_so_far

    def next_pass(self, newest: Batch, features: Tensor) -> Batch:
        return newest.advanced(1)
