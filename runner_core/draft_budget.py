"""Choosing how many tokens to draft. It uses counts and never a clock, so every rank reaches the same answer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runner_strategies import Ints

DECAY = 0.95  # recent counts are multiplied by this in each step
PRIOR_ACCEPTANCE = 0.9  # assumed without evidence; it is high, so that an idle drafter is tried again
MIN_GAIN = 1.05  # drafting must promise this much more speed than not drafting


class DraftBudget:
    """Estimates tokens per unit of time for each number of drafts, and picks the best.

    `passes[n]` is how many drafter passes n drafts take. `draft_cost` is one such pass's time over the target's.
    `block_width` is as in `Proposer`.
    """

    def __init__(
        self, passes: Sequence[int], free_tokens: int, draft_cost: float, *, adaptive: bool, block_width: int = 0
    ) -> None:
        most = len(passes) - 1
        self.drafted = np.zeros(most, dtype=np.int64)  # by position
        self.accepted = np.zeros(most, dtype=np.int64)
        self._adaptive = adaptive
        self._first_passes = np.minimum(passes, 1)
        self._later_passes = np.array(passes) - self._first_passes
        self._free_tokens = free_tokens
        self._draft_cost = draft_cost
        self._counts = np.arange(most + 1)
        # The drafter's first pass has the same tokens as the target's, or a block. Later ones have one a request.
        self._first_pass_lens = block_width or self._counts + 1
        self._recently_reached = np.zeros(most)  # a draft is reached when all before it were accepted
        self._recently_accepted = np.zeros(most)
        self._rates: dict[int, NDArray[np.float64] | None] = {}  # by the number of requests

    def observe(self, drafted: Ints, accepted: Ints) -> None:
        """Takes one step's counts, with an entry for each request."""
        positions = self._counts[:-1]
        offered, taken = drafted[:, None] > positions, accepted[:, None] > positions
        self.drafted += offered.sum(0)
        self.accepted += taken.sum(0)
        self._recently_reached += (offered & (accepted[:, None] >= positions)).sum(0)
        self._recently_accepted += taken.sum(0)

    def choose(self, requests: int, most: int) -> int:
        if not self._adaptive:
            return most
        self._recently_reached *= DECAY
        self._recently_accepted *= DECAY
        if requests not in self._rates:
            self._rates[requests] = self._steps_per_time(requests)
        if (rates := self._rates[requests]) is None:
            return 0
        overall = (self._recently_accepted.sum() + PRIOR_ACCEPTANCE) / (self._recently_reached.sum() + 1)
        acceptance = (self._recently_accepted + 2 * overall) / (self._recently_reached + 2)
        expected_tokens = np.concatenate(([1], acceptance.cumprod())).cumsum()
        return int((expected_tokens * rates)[: most + 1].argmax())

    def _steps_per_time(self, requests: int) -> NDArray[np.float64] | None:
        """For each number of drafts. None if no number could pay, even if every draft were accepted."""
        # A pass over few tokens takes as long as reading the weights. Beyond `free_tokens`, arithmetic takes over.
        verify_time = np.hypot(1, requests * (self._counts + 1) / self._free_tokens)
        first_pass_time = np.hypot(1, requests * self._first_pass_lens / self._free_tokens)
        draft_time = self._draft_cost * (self._first_passes * first_pass_time + self._later_passes * verify_time[0])
        rates: NDArray[np.float64] = 1 / (verify_time + draft_time)
        rates[0] *= MIN_GAIN
        return rates if ((self._counts + 1) * rates).argmax() else None
