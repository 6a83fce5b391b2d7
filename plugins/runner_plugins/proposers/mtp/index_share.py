"""`index_share_for_mtp_iteration`: later drafts attend to the tokens that were selected for the first.

The selection travels as further columns of the features. It so reaches the right request in a graph and on any rank.
"""

from typing import Any

import torch
from torch import Tensor

from runner_strategies import DraftPass


class IndexShare:
    """The two passes of a prediction layer with sparse attention. `attention` is the layer's `LatentAttention`."""

    def __init__(self, head: Any, attention: Any, hidden_input: Tensor) -> None:
        self._head = head
        self._attention = attention
        self._hidden_input = hidden_input

    def passes(self) -> list[DraftPass]:
        width = self._hidden_input.shape[1] + self._attention.selection.shape[1]
        with_selection = self._hidden_input.new_zeros(0, width, dtype=torch.float32)
        return [DraftPass(self._selecting, self._hidden_input), DraftPass(self._reusing, with_selection, query_len=1)]

    def _run(
        self, token_ids: Tensor, positions: Tensor, features: Tensor, columns: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        result = self._head(token_ids, positions, features)
        hidden, features = result if isinstance(result, tuple) else (result, result)
        if columns is None:
            # float32 holds positions exactly up to 16 million. Adding 1 makes the zeros of padding mean "none".
            columns = self._attention.selection[: len(token_ids)].float() + 1
        return hidden, torch.cat([features.float(), columns], dim=1)

    def _selecting(self, token_ids: Tensor, positions: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(token_ids, positions, hidden, None)

    def _reusing(self, token_ids: Tensor, positions: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features, columns = hidden.tensor_split([self._hidden_input.shape[1]], dim=1)
        self._attention.given_selection = (columns - 1).int()
        try:
            return self._run(token_ids, positions, features.to(self._hidden_input.dtype).contiguous(), columns)
        finally:
            self._attention.given_selection = None
