"""The L positions that a step samples: for each request that samples, one more than it has drafts."""

import numpy as np

from runner_core.gather import origins_of, positions_of
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, starts_of


class Places:
    def __init__(self, batch: Batch, state: RequestState) -> None:
        self._batch = batch
        self.counts = (batch.draft_lens + 1) * batch.samples  # [R]
        self.starts = starts_of(self.counts)  # [R + 1]
        self.rows = batch.rows.repeat(self.counts)  # [L]
        self.size = len(self.rows)
        positions = positions_of(batch, self.rows, self._up_to(origins_of(batch) + batch.query_lens), state.backend)
        self.positions = positions.device  # [L] of the tokens that will be sampled
        self.cells = state.cells(self.rows, positions)

    def _up_to(self, lasts: Ints) -> Ints:
        """[R] -> [L]: consecutive numbers for each request, which end with its own."""
        return np.arange(1, self.size + 1) + (lasts - self.starts[1:]).repeat(self.counts)

    def token_indices(self) -> Ints:
        """[L] the tokens of the batch whose hidden states are sampled from."""
        return self._up_to(self._batch.query_lens.cumsum() - 1)

    def of(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])
