"""The `dspark` proposer. It differs from `dflash` in how it picks drafts from the logits."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runner_plugins.proposers.dflash import DFlash
from runner_strategies import ModelTraits, Refusal, Verified


class DSpark(DFlash):
    """Drafts as DFlash does, and then lets each draft bias the next through a low-rank table."""

    vllm_method = "dspark"
    vllm_adapter = "runner_plugins.proposers.dspark.vllm_adapter"
    samples_from_anchor_by_default = True
    add_bias: Callable[[Tensor, Tensor], Tensor] | None = None  # of logits and previous tokens; the adapter sets it

    @classmethod
    def supports(cls, feature: str) -> bool:
        return super().supports(feature) or feature == "speculative_config.dspark_draft_topk"

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        if (kind := draft.config.get("markov_head_type", "vanilla")) != "vanilla":
            raise Refusal(f"{draft.name} has markov_head_type = {kind!r}, and vLLM's model has only 'vanilla'")

    def pick(self, verified: Verified, logits: Tensor) -> Iterator[Tensor]:
        assert self.speculation.model is not None
        if candidates := self.speculation.model.config.get("dspark_draft_topk"):
            best = logits.topk(candidates)
            logits = torch.full_like(logits, -torch.inf).scatter_(2, best.indices, best.values)
        previous = verified.newest_tokens()
        for index, each in enumerate(logits):
            previous = verified.draft(self.add_bias(each, previous) if self.add_bias else each, index)
            yield previous
