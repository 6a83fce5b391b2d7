"""The `dflash` proposer, on which `dspark` builds. The adapter makes its two passes."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from runner_strategies import Backend, Drafts, EngineTraits, ModelProposer, ModelTraits, Refusal, Verified, hookimpl

MASK_TOKEN_KEYS = "mask_token_id", "dspark_noise_token_id"


def _setting(draft: ModelTraits, key: str) -> Any:
    """Checkpoints keep a head's own settings in `dflash_config`, or beside the others."""
    return (draft.config.get("dflash_config") or {}).get(key, draft.config.get(key))


class DFlash(ModelProposer):
    """Drafts a whole block in one pass, with a head whose keys and values come from the target's hidden states.

    The block is the newest token, called the anchor, and then mask tokens.
    """

    vllm_method = "dflash"
    vllm_adapter = "runner_plugins.proposers.dflash.vllm_adapter"
    drafter_kind = "block_head"
    max_drafts = 16
    samples_from_anchor_by_default: ClassVar[bool] = False

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        draft = self.speculation.model
        assert draft is not None
        mask = next((found for key in MASK_TOKEN_KEYS if (found := _setting(draft, key)) is not None), None)
        if not isinstance(mask, int) or not 0 <= mask < draft.vocab_size:
            raise Refusal(f"the config.json of {draft.name} needs a mask_token_id below {draft.vocab_size}, not {mask}")
        self._mask_token = mask
        # Either each token of the block predicts the next, or each mask predicts the token in its own place.
        if (from_anchor := _setting(draft, "sample_from_anchor")) is None:
            from_anchor = self.samples_from_anchor_by_default
        self._first_draft = 0 if from_anchor else 1
        self.block_width = self._first_draft + engine.max_drafts

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "speculative_config.parallel_drafting"

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """No number of drafts is a safe guess, since a head is trained for one size of block."""
        return settings

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        width = draft.config.get("target_hidden_size") or draft.hidden_size
        self.require_equal("input's hidden size", width, target.hidden_size)
        # vLLM keeps some bfloat16 heads as they are, and converts the others.
        if draft.dtype != target.dtype or (draft.dtype == torch.float16 and draft.config.get("dtype") == "bfloat16"):
            raise Refusal(f"{draft.name} would overflow in the target's {target.dtype}; pass --dtype bfloat16")

    def draft_passes(self, count: int) -> int:
        return min(count, 1)

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        """The first pass caches the context. It overwrites what masks and rejected drafts have left there."""
        context, block = self.drafters
        context.run(evolve(verified.batch, hidden=verified.features))
        if not count:
            return None
        # The block is always whole, since each of its tokens may attend to all the others.
        newest, width = verified.following, self.block_width
        verified.fill(self._mask_token, width - 1)
        hidden = block.run(evolve(newest, query_lens=newest.query_lens * width)).hidden
        by_draft = hidden.unflatten(0, (-1, width))[:, self._first_draft : self._first_draft + count].transpose(0, 1)
        logits = block.logits(by_draft.flatten(0, 1).contiguous()).unflatten(0, (count, -1))
        tokens = torch.stack(list(self.pick(verified, logits)), dim=1)
        return Drafts(tokens, np.where(newest.positions_bound + width <= block.max_len, count, 0))

    def pick(self, verified: Verified, logits: Tensor) -> Iterator[Tensor]:
        """Yields each draft, [S], from logits of [drafts, S, vocabulary]."""
        for index, each in enumerate(logits):
            yield verified.draft(each, index)
