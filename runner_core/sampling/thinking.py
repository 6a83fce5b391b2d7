"""The budget for a reasoning section."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner_core.sampling.options import ThinkingMarkers
from runner_core.sampling.positions import NO_TOKEN
from runner_core.sampling.rules import NEVER, Rule, Step, as_ints, forbidding, matches, padded_left
from runner_core.sampling.transfers import Arrays
from runner_core.schedule import NewRequest
from runner_core.state import RequestState
from runner_strategies import Ints


class ThinkingBudget(Rule[int]):
    """Forces the end marker once an open reasoning section has spent its budget, which is a request's setting.

    The rule remembers where each marker last ended, so a step searches only the request's last tokens.
    """

    def __init__(self, state: RequestState, vocab_size: int, markers: ThinkingMarkers) -> None:
        super().__init__(state, vocab_size)
        all_markers, forced_end = (markers.start, markers.natural_end, markers.forced_end), markers.forced_end
        self._width = max(map(len, all_markers))
        self._markers, self._beginnings, self._forced_end = self._backend.upload_all(
            padded_left(all_markers, self._width),
            padded_left([forced_end[:count] for count in range(len(forced_end))], self._width),
            as_ints(forced_end),
        )
        # [requests, 3] The position after each marker's last occurrence, or 0, as of the request's last step.
        self._ends = torch.zeros(state.padding_row, 3, dtype=torch.int64, device=self._backend.device)
        # Since then the request may have accepted all its drafts and one more token, and it may have new drafts.
        self._unsearched = 2 * state.max_drafts + 1

    def add(self, row: int, request: NewRequest) -> None:
        if (budget := request.sampling.thinking_budget) is not None:
            self.settings[row] = min(budget, NEVER)
            self.rewind(row, self._state.tokens[row, : len(request.tokens)])

    def rewind(self, row: int, tokens: Tensor) -> None:
        padded = F.pad(tokens, (self._width - 1, 0), value=NO_TOKEN)
        self._ends[row].copy_(self._search(padded[None], len(tokens))[0])

    def _search(self, tokens: Tensor, positions: Tensor | int) -> Tensor:
        """[N, 3] Where each marker last ends in [N, count] tokens, which come just before the [N, 1, 1] positions."""
        found = matches(tokens.unfold(1, self._width, 1)[:, None], self._markers[:, None])
        ends = positions + torch.arange(1 - found.shape[2], 1, device=tokens.device)
        return (ends * found).amax(2)

    def operands(self, step: Step, indices: Ints, settings: list[int]) -> Arrays:
        rows = step.sampled.rows[indices]
        firsts = np.flatnonzero(step.sampled.drafts_before[indices] == 0)  # these rows follow no draft
        return indices, rows, as_ints(settings), indices * self._vocab_size, firsts, rows[firsts]

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        indices, rows, budgets, starts, firsts, first_rows = operands
        positions = step.sampled.positions.device.index_select(0, indices)
        recent = step.sampled.preceding(indices, self._unsearched + self._width - 1)
        ends = torch.maximum(self._search(recent, positions[:, None, None]), self._ends.index_select(0, rows))
        self._ends.index_copy_(0, first_rows, ends.index_select(0, firsts))
        opened, closed = ends[:, 0], ends[:, 1:].amax(1)
        over_budget = (opened > closed) & (positions - opened >= budgets)

        # The output may end with the beginning of the forced end marker already.
        begun = matches(recent[:, None, -self._width :], self._beginnings)
        written = (torch.arange(len(self._beginnings), device=logits.device) * begun).amax(1)
        flat, entries = logits.view(-1), starts + self._forced_end.index_select(0, written)
        kept = flat.index_select(0, entries).masked_fill_(over_budget, 0)
        logits.index_add_(0, indices, forbidding(over_budget)[:, None].expand(-1, logits.shape[1]))
        flat.index_copy_(0, entries, kept)
