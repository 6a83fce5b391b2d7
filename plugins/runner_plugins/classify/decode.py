"""The default classifier."""

import numpy as np

from runner_strategies import Batch, Ints, Phase, Plugin, hookimpl


class Decode(Plugin):
    """Classifies a request as decode once its whole prompt is cached, even if drafts make its query longer than 1."""

    role = "classify"

    @hookimpl
    def classify(self, batch: Batch) -> Ints:
        return np.where(batch.positions_bound >= batch.prefill_lens, int(Phase.DECODE), int(Phase.UNDECIDED))
