"""The `mtp` proposer. `overlap` serves several prediction layers, and `index_share` one with sparse attention."""

from typing import Any

import numpy as np
import torch
from attrs import evolve

from runner_plugins.proposers.mtp.overlap import Overlap
from runner_strategies import (
    Backend,
    Drafts,
    EngineTraits,
    ModelProposer,
    ModelTraits,
    ProposerOptions,
    Refusal,
    Verified,
    hookimpl,
)

LAYER_COUNTS = "n_predict", "num_nextn_predict_layers", "mtp_num_hidden_layers"
INDEX_SHARE = "index_share_for_mtp_iteration"


def _stored_layers(draft: ModelTraits) -> int:
    """Qwen3-Next's config.json has none of the keys, and its checkpoints have one layer."""
    return next((int(draft.config[key]) for key in LAYER_COUNTS if draft.config.get(key) is not None), 1)


class MTP(ModelProposer):
    """Drafts with the multi-token prediction layers that a checkpoint carries, as DeepSeek's and Qwen3.5's do."""

    Options = ProposerOptions
    vllm_method = "mtp"
    vllm_adapter = "runner_plugins.proposers.mtp.vllm_adapter"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        draft, asked = self.speculation.model, self.speculation.settings.get(INDEX_SHARE)
        assert draft is not None
        shares = bool(draft.config.get(INDEX_SHARE) if asked is None else asked)
        self.shares_index = shares and bool(draft.config.get("index_topk")) and engine.max_drafts > 1
        # With that setting, vLLM's scheduler plans for the first layer alone.
        self.layers = 1 if shares else min(_stored_layers(draft), engine.max_drafts)
        self.later_pass = int(self.shares_index)
        self.extra_tokens = self.layers - 1
        self._overlap = Overlap(self.layers - 1, engine, backend)

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)
        if _stored_layers(draft) < 1:
            raise Refusal(f"mtp needs a prediction layer, but {draft.name} has num_nextn_predict_layers = 0")

    def draft_passes(self, count: int) -> int:
        """Every layer runs in every step, which reads the drafter's weights once."""
        return 1 + max(count - self.layers, 0)

    @hookimpl
    def request_added(self, row: int) -> None:
        self._overlap.forget(row)

    @hookimpl
    def request_rewound(self, row: int) -> None:
        self._overlap.forget(row)

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        """Layer k makes draft k. At each position it reads the layer before it, and the token k + 1 further on.

        The last layer makes any further drafts, one position at a time, as a single layer does.
        """
        if self.layers == 1:
            drafts: Drafts | None = super().propose(verified, count)
            return drafts
        batch, last = self._overlap.widen(verified)
        tokens = []
        for index, layer in enumerate(self.drafters):
            output = layer.run(evolve(batch, token_shift=index + 1))
            batch = evolve(batch, hidden=output.features)
            if index < count:
                tokens.append(verified.draft(layer.logits(output.hidden[last]), index))
        features = output.features[last]
        for index in range(self.layers, count):
            newest = verified.following.advanced(index - self.layers)
            output = layer.run(evolve(newest, token_shift=self.layers, hidden=features))
            features = output.features
            tokens.append(verified.draft(layer.logits(output.hidden), index))
        if not tokens:
            return None
        lengths = np.clip(layer.max_len - verified.following.positions_bound, 0, count)
        return Drafts(torch.stack(tokens, dim=1), lengths * self._overlap.is_full(verified.following.rows))
