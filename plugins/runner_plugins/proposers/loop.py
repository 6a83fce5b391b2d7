"""The drafting loop."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from runner_strategies import Backend, Batch, Drafts, EngineTraits, ModelTraits, Proposer, Refusal, Verified, hookimpl


class ModelProposer(Proposer):
    """By default the model is a head: at each position it reads a hidden state and the token after it."""

    vllm_adapter = "runner_plugins.proposers.vllm_adapter"
    drafter_kind: ClassVar[Literal["head", "model"]] = "head"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        if (draft := self.speculation.model) is None:
            raise Refusal(f"the {self.speculation.method} proposer needs a draft model")
        self.check_fit(draft, engine.model)

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        self.require_equal("vocabulary size", draft.vocab_size, target.vocab_size)

    def require_equal(self, what: str, draft: int, target: int) -> None:
        if draft != target:
            raise Refusal(f"the drafter does not fit its target: its {what} is {draft}, and the target's is {target}")

    def first_pass(self, verified: Verified) -> tuple[Batch, Tensor]:
        """The pass that catches up with the target, and each request's token in it from which to draft.

        It covers rejected drafts too, as the host does not know of them yet. The next pass overwrites those.
        """
        return evolve(verified.batch, token_shift=1, hidden=verified.features), verified.last_kept

    def next_pass(self, newest: Batch, features: Tensor) -> Batch:
        """The pass that reads the draft after the position of `newest`."""
        return evolve(newest, token_shift=1, hidden=features)

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        assert self.drafter is not None
        batch, last = self.first_pass(verified)
        output = self.drafter.run(batch)
        if not count:
            return None
        hidden, features = output.hidden[last], output.features[last]
        drafts = [verified.draft(self.drafter.logits(hidden), 0)]
        for step in range(1, count):
            output = self.drafter.run(self.next_pass(verified.following.advanced(step - 1), features))
            features = output.features
            drafts.append(verified.draft(self.drafter.logits(output.hidden), step))
        room = self.drafter.max_len - verified.following.positions_bound  # the drafter's context may be the shorter
        return Drafts(torch.stack(drafts, dim=1), np.clip(room, 0, count))
