"""The drafting loop that all proposers with a draft model share."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from attrs import evolve, field, frozen
from torch import Tensor

from runner_strategies.backend import Backend
from runner_strategies.batch import Batch
from runner_strategies.engine import EngineTraits, ModelTraits
from runner_strategies.errors import Refusal
from runner_strategies.hooks import hookimpl
from runner_strategies.speculation import Drafts, Proposer, ProposerOptions, Verified


@frozen
class ModelProposerOptions(ProposerOptions):
    """The options of a proposer whose draft model has a checkpoint of its own."""

    model: str = ""
    """The draft model's folder or Hugging Face name. Empty leaves it to `--speculative-config`."""
    quantize: str = field(default="", kw_only=True)
    """A format into which a 16-bit draft model is quantised while it loads, such as `int8`."""


class ModelProposer(Proposer):
    """A proposer that drafts one token for each pass of a draft model. A subclass holds only what differs.

    By default the model is a head: at each position it reads a hidden state and the token after that position.
    A subclass sets `vllm_method`, and a `vllm_adapter` with `load_draft`.
    """

    Options: ClassVar[type[Any]] = ModelProposerOptions
    drafter_kind: ClassVar[Literal["head", "block_head", "model"]] = "head"
    later_pass: int = 0
    """Which of `drafters` makes the drafts after the first."""
    idle_pass: int = 0
    """If not 0, one of `drafters` that only fills the cache. It serves steps of single tokens that draft nothing."""

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        if (draft := self.speculation.model) is None:
            raise Refusal(f"the {self.speculation.method} proposer needs a draft model")
        self.check_fit(draft, engine.model)

    @classmethod
    def vllm_settings(cls, options: Any) -> dict[str, Any]:
        """Adds `model` and `quantization`, if the options name them."""
        own = {"model": getattr(options, "model", ""), "quantization": getattr(options, "quantize", "")}
        return super().vllm_settings(options) | {key: value for key, value in own.items() if value}

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        """Raises `Refusal` if the draft model cannot serve this target."""
        self.require_equal("vocabulary size", draft.vocab_size, target.vocab_size)

    def require_equal(self, what: str, draft: int, target: int) -> None:
        """For `check_fit`: refuses two sizes that differ."""
        if draft != target:
            raise Refusal(f"the drafter does not fit its target: its {what} is {draft}, and the target's is {target}")

    def draft_passes(self, count: int) -> int:
        """An `idle_pass` counts as none."""
        return count if self.idle_pass else super().draft_passes(count)

    def first_pass(self, verified: Verified) -> tuple[Batch, Tensor]:
        """The pass that catches up with the target, and the index in it from which each request's first draft comes.

        The pass includes rejected drafts, since the host does not know of them yet. The next pass overwrites those.
        """
        return evolve(verified.batch, token_shift=1, hidden=verified.features), verified.last_kept

    def next_pass(self, newest: Batch, features: Tensor) -> Batch:
        """The pass that reads the latest draft. `newest` is at the position before that draft."""
        return evolve(newest, token_shift=1, hidden=features)

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        """Runs `first_pass`, and then `next_pass` for each further draft."""
        assert self.drafter is not None
        batch, last = self.first_pass(verified)
        if self.idle_pass and not count and batch.num_decodes == len(batch.rows) == batch.num_tokens:
            self.drafters[self.idle_pass].run(batch)
            return None
        output = self.drafter.run(batch)
        if not count:
            return None
        hidden, features = output.hidden[last], output.features[last]
        drafts = [verified.draft(self.drafter.logits(hidden), 0)]
        later = self.drafters[self.later_pass] if self.later_pass else self.drafter
        for step in range(1, count):
            output = later.run(self.next_pass(verified.following.advanced(step - 1), features))
            features = output.features
            drafts.append(verified.draft(later.logits(output.hidden), step))
        # The drafter's context may be shorter than the target's.
        positions_left = self.drafter.max_len - verified.following.positions_bound
        return Drafts(torch.stack(drafts, dim=1), np.clip(positions_left, 0, count))
