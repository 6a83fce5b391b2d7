"""Which positions of a batch are sampled."""

import numpy as np

from runner_core.gather import first_positions_on_host, resolve_positions
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, starts_of


class SampledPositions:
    """The L positions at which a step samples, which are the rows of its logits.

    A request has one for each draft, and one more. A request with an unfinished prefill has none.
    """

    def __init__(self, batch: Batch, state: RequestState) -> None:
        self._batch = batch
        self.counts = (batch.draft_lens + 1) * batch.samples  # [R] positions of each request
        self.starts = starts_of(self.counts)  # [R + 1] vLLM's `cu_num_logits`
        self.rows = batch.rows.repeat(self.counts)  # [L] each position's row in the request state
        self.size = len(self.rows)
        after_query = first_positions_on_host(batch) + batch.query_lens
        positions = resolve_positions(batch, self.rows, self._ending_at(after_query), state.backend)
        self.positions = positions.device  # [L] of the tokens that will be sampled
        self.cells = state.cells(self.rows, positions)  # [L] where those tokens go in the token table

    def _ending_at(self, lasts: Ints) -> Ints:
        """[R] -> [L]: consecutive numbers up to each request's last.

        Counts [1, 3] and lasts [5, 9] give [5, 7, 8, 9].
        """
        return np.arange(1, self.size + 1) + (lasts - self.starts[1:]).repeat(self.counts)

    def logits_indices(self) -> Ints:
        """[L] The indices of the batch's tokens whose hidden states give the logits."""
        return self._ending_at(self._batch.query_lens.cumsum() - 1)

    def slice_of(self, index: int) -> slice:
        """Returns the rows of the logits that belong to the batch's request `index`."""
        return slice(self.starts[index], self.starts[index + 1])
