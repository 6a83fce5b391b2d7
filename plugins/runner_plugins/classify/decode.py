import numpy as np

from runner_strategies import Batch, Ints, Phase, Plugin, hookimpl


class Decode(Plugin):
    """A request decodes once everything it arrived with is cached, whatever the length of its query."""

    role = "classify"

    @hookimpl
    def classify(self, batch: Batch) -> Ints:
        return np.where(batch.positions_bound >= batch.prefill_lens, int(Phase.DECODE), int(Phase.UNDECIDED))
