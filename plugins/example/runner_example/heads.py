from pathlib import Path
from typing import Any

import torch
from attrs import frozen

from runner_strategies import (
    Drafts,
    ModelTraits,
    Prepare,
    Proposer,
    ProposerOptions,
    Refusal,
    Verified,
    Weight,
    hookimpl,
)


@frozen
class HeadOptions(ProposerOptions):
    weights: Path | None = None  # a tensor of [heads, vocabulary, hidden size], saved by torch.save


class LinearHeads(Proposer):
    """Drafts all tokens at once from the target's last hidden state, with one matrix for each, as Medusa does."""

    Options = HeadOptions
    max_drafts = 16

    @hookimpl
    def load_weights(self, prepare: Prepare) -> None:
        model, path, count = self.engine.model, self.options.weights, self.speculation.tokens
        if path is None:
            raise Refusal("linear_heads needs a file: set weights under [plugins.linear_heads]")
        matrices = torch.load(path, map_location=self.backend.device, weights_only=True)
        needed = [count, model.vocab_size, model.hidden_size]
        if list(matrices[:count].shape) != needed:
            raise Refusal(f"{path} holds heads of shape {list(matrices.shape)}, but {needed} is needed")
        self._heads = [prepare(Weight(matrix[None].to(model.dtype, copy=True))) for matrix in matrices[:count]]

    @classmethod
    def toy_options(cls, model: ModelTraits, folder: Path) -> dict[str, Any]:
        shape, seeded = (cls.max_drafts, model.vocab_size, model.hidden_size), torch.Generator().manual_seed(0)
        torch.save(torch.randn(shape, generator=seeded), path := folder / "heads.pt")
        return {"weights": path}

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        if not count:
            return None
        hidden = verified.features[verified.last_kept]
        logits = [self.backend.linear(hidden, head, dtype=torch.float32) for head in self._heads[:count]]
        return Drafts(torch.stack([verified.draft(row, index) for index, row in enumerate(logits)], dim=1))
