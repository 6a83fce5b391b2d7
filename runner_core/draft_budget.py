"""How many drafts pay. It counts and never times, so every rank reaches the same answer."""

import numpy as np

from runner_strategies import Ints

MEMORY = 0.95  # of the counts, from one step to the next
PRIOR_ACCEPTANCE = 0.9  # the chance of acceptance assumed without evidence, which makes an idle drafter try again
MARGIN = 1.05  # drafting must promise this gain


class DraftBudget:
    def __init__(self, most: int, free_tokens: int, draft_cost: float, *, adaptive: bool, rests: bool) -> None:
        self.drafted = np.zeros(most, dtype=np.int64)  # by position
        self.accepted = np.zeros(most, dtype=np.int64)
        self._adaptive = adaptive
        self._rests = rests
        self._free_tokens = free_tokens
        self._draft_cost = draft_cost
        self._counts = np.arange(most + 1)
        self._recently_reached = np.zeros(most)  # a draft whose predecessors were all accepted
        self._recently_accepted = np.zeros(most)

    def observe(self, drafted: Ints, accepted: Ints) -> None:
        positions = self._counts[:-1]
        offered, taken = drafted[:, None] > positions, accepted[:, None] > positions
        self.drafted += offered.sum(0)
        self.accepted += taken.sum(0)
        self._recently_reached += (offered & (accepted[:, None] >= positions)).sum(0)
        self._recently_accepted += taken.sum(0)

    def choose(self, requests: int) -> int:
        if not self._adaptive:
            return len(self.drafted)
        self._recently_reached *= MEMORY
        self._recently_accepted *= MEMORY
        overall = (self._recently_accepted.sum() + PRIOR_ACCEPTANCE) / (self._recently_reached.sum() + 1)
        chances = (self._recently_accepted + 2 * overall) / (self._recently_reached + 2)
        tokens = np.concatenate(([1], chances.cumprod())).cumsum()
        # A step takes as long as reading the weights, until arithmetic on its tokens takes longer.
        verifying = np.hypot(1, requests * (self._counts + 1) / self._free_tokens)
        drafting = self._draft_cost * (verifying + np.maximum(self._counts - 1, 0) * verifying[0])
        if self._rests:  # otherwise its first pass runs in any case, to keep its cache whole
            drafting[0] = 0
        speeds = tokens / (verifying + drafting)
        speeds[0] *= MARGIN
        return int(speeds.argmax())
