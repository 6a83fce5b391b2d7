"""The `draft_model` proposer. The adapter loads the second model."""

from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from runner_strategies import (
    Backend,
    Batch,
    Drafts,
    EngineTraits,
    ModelProposer,
    ModelTraits,
    Refusal,
    Verified,
    hookimpl,
)

ALL_TOKENS = -1


class DraftModel(ModelProposer):
    """Drafts with a smaller model that has the same vocabulary."""

    vllm_method = "draft_model"
    vllm_adapter = "runner_plugins.proposers.draft_model.vllm_adapter"
    drafter_kind = "model"
    extra_tokens = 1

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        # It reads only tokens, so it can skip steps without drafts and catch up later.
        # A sliding window rules that out, since the skipped tokens' blocks may have been freed.
        draft = self.speculation.model
        self._skips_idle_steps = options.adaptive and draft is not None and not draft.config.get("sliding_window")
        self._skipped = np.zeros(engine.max_requests, dtype=np.int64)  # tokens that it has skipped, by row

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        if "MTP" in draft.architecture:
            raise Refusal(f"vLLM loads only the prediction layer of {draft.name} as a drafter; use the mtp proposer")

    def draft_passes(self, count: int) -> int:
        return count if self._skips_idle_steps else max(count, 1)

    @hookimpl
    def request_added(self, row: int) -> None:
        self._skipped[row] = ALL_TOKENS  # a cached prefix may have been computed in steps that the drafter skipped

    @hookimpl
    def request_rewound(self, row: int) -> None:
        self._skipped[row] = ALL_TOKENS

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        if self._skips_idle_steps:
            batch = verified.batch
            skipped = np.where(
                self._skipped[batch.rows] == ALL_TOKENS, batch.positions_bound, self._skipped[batch.rows]
            )
            if not count:
                # Only the device knows how many drafts were kept, so a request that had any cannot be skipped yet.
                had_drafts = np.flatnonzero(batch.draft_lens)
                self._skipped[batch.rows] = np.where(batch.draft_lens, 0, skipped + batch.query_lens)
                if len(had_drafts):
                    assert self.drafter is not None
                    decodes = int(np.count_nonzero(had_drafts < batch.num_decodes))
                    self.drafter.run(evolve(batch.take(had_drafts), num_decodes=decodes))
                return None
            self._skipped[batch.rows] = 0
            for index in np.flatnonzero(skipped):
                self._catch_up(batch.take(index[None]), int(skipped[index]))
        return super().propose(verified, count)

    def _catch_up(self, request: Batch, tokens: int) -> None:
        assert self.drafter is not None
        for start in range(-tokens, 0, self.engine.max_tokens):
            length = np.array([min(-start, self.engine.max_tokens)])
            self.drafter.run(evolve(request.advanced(start), query_lens=length, draft_lens=0 * length))

    def first_pass(self, verified: Verified) -> tuple[Batch, Tensor]:
        """Unlike a head, it reads each token at that token's position. So it also reads the one just sampled."""
        batch = verified.batch
        extras_so_far = self.backend.upload(np.flatnonzero(batch.samples) + 1)
        return evolve(batch, query_lens=batch.query_lens + 1), verified.last_kept + extras_so_far

    def next_pass(self, newest: Batch, features: Tensor) -> Batch:
        return newest.advanced(1)
