import numpy as np
from attrs import field, frozen, validators

from runner_strategies import Batch, Ints, Phase, Plugin, hookimpl


@frozen
class TailOptions:
    tokens: int = field(default=2, validator=validators.ge(1))


class ShortTails(Plugin):
    """Counts the last few tokens of a cached prompt as decode, so that their step still replays a graph."""

    role = "classify"
    Options = TailOptions

    @hookimpl
    def classify(self, batch: Batch) -> Ints:
        short = (batch.positions_bound > 0) & (batch.prefill_lens - batch.positions_bound <= self.options.tokens)
        return np.where(short, Phase.DECODE, Phase.UNDECIDED)
