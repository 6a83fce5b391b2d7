"""Which positions of a batch are sampled."""

from collections.abc import Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from runner_core.gather import first_positions_on_host
from runner_core.sampling.transfers import Inputs
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, Lengths, starts_of

Value = TypeVar("Value")
NO_TOKEN = -1


class SampledPositions:
    """The L positions at which a step samples, which are the rows of its logits.

    A request has one for each draft, and one more. A request with an unfinished prefill has none. The tensors can be
    used once `inputs` is uploaded.
    """

    def __init__(self, batch: Batch, state: RequestState, inputs: Inputs) -> None:
        self.batch = batch
        self._state = state
        self.counts = (batch.draft_lens + 1) * batch.samples  # [R] positions of each request
        self.starts = starts_of(self.counts)  # [R + 1] vLLM's `cu_num_logits`
        self.rows = batch.rows.repeat(self.counts)  # [L] each position's row in the request state
        self.size = len(self.rows)
        self.most_drafts = int(batch.draft_lens.max(initial=0))
        self._offsets = offsets = self._ending_at(first_positions_on_host(batch) + batch.query_lens)
        self._staged = inputs.stage(np.array([offsets, state.tokens.cells_of(self.rows, offsets)]))
        self._staged_rows = [] if batch.exact else inputs.stage(self.rows)

    def _ending_at(self, lasts: Ints) -> Ints:
        """[R] -> [L]: consecutive numbers up to each request's last.

        Counts [1, 3] and lasts [5, 9] give [5, 7, 8, 9].
        """
        return np.arange(1, self.size + 1) + (lasts - self.starts[1:]).repeat(self.counts)

    @cached_property
    def _positions_and_cells(self) -> tuple[Tensor, ...]:
        (both,) = self._staged
        return (both if self.batch.exact else both + self.batch.anchors.index_select(0, *self._staged_rows)).unbind()

    @property
    def positions(self) -> Lengths:
        """[L] The positions of the tokens that will be sampled."""
        return Lengths(self._positions_and_cells[0], self._offsets if self.batch.exact else None)

    @property
    def cells(self) -> Tensor:
        """[L] Where those tokens go in the token table."""
        return self._positions_and_cells[1]

    @cached_property
    def bounds(self) -> Ints:
        """[L] An upper bound on each position."""
        return self._ending_at(self.batch.positions_bound + self.batch.query_lens)

    @cached_property
    def requests(self) -> Ints:
        """[L] The index of each position's request in the batch."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def drafts_before(self) -> Ints:
        """[L] How many of its request's drafts come before each position."""
        return self._ending_at(self.batch.draft_lens)

    def logits_indices(self) -> Ints:
        """[L] The indices of the batch's tokens whose hidden states give the logits."""
        return self._ending_at(self.batch.query_lens.cumsum() - 1)

    def draft_checks(self) -> np.ndarray:
        """Returns the `checks` of `Backend.verify_drafts`. A draft that differs is rejected with all after it."""
        columns = np.arange(self.most_drafts)
        remaining = np.maximum((self.counts - 1)[:, None] - columns, 0)
        return np.array([np.where(remaining, self.starts[:-1, None] + columns, 0), remaining], dtype=np.int32)

    def of_rows(self, by_row: Mapping[int, Value]) -> tuple[Ints, list[Value]]:
        """Returns the indices into L whose row of the request state is in `by_row`, and the value for each."""
        rows = self.rows.tolist()
        indices = [index for index, row in enumerate(rows) if row in by_row]
        return np.array(indices, dtype=np.int64), [by_row[rows[index]] for index in indices]

    def preceding(self, indices: Tensor, count: int, floors: Tensor | int = 0) -> Tensor:
        """[indices, count] The tokens just before these positions, with `NO_TOKEN` for those below the row's floor."""
        distances = torch.arange(-count, 0, device=indices.device)
        positions, cells = (both.index_select(0, indices)[:, None] + distances for both in self._positions_and_cells)
        tokens = self._state.read(cells.clamp_(min=0).flatten()).view_as(cells)
        return tokens.masked_fill_(positions < floors, NO_TOKEN)
