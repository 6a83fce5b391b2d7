"""The default classifier."""

from operator import ge

import numpy as np

from runner_strategies import Batch, Ints, Plugin, hookimpl, skippable


class Decode(Plugin):
    """Classifies a request as decode once its whole prompt is cached, even if drafts make its query longer than 1."""

    role = "classify"

    @hookimpl
    @skippable
    def classify(self, batch: Batch) -> Ints:
        # True is `Phase.DECODE` and False is `Phase.UNDECIDED`. Just after a pass, lists are faster than `np.where`.
        return np.array([*map(ge, batch.positions_bound.tolist(), batch.prefill_lens.tolist())], np.int64)
