import numpy as np

from runner_strategies import Drafts, Proposer, Verified, hookimpl


class Bigram(Proposer):
    """Guesses that each token is followed by whatever followed it last time."""

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        if not count:
            return None
        histories = verified.histories()
        drafts = np.zeros((len(histories), count), dtype=np.int64)
        lengths = np.zeros(len(histories), dtype=np.int64)
        for row, history in enumerate(histories):
            token = history[-1]
            while lengths[row] < count and len(earlier := np.flatnonzero(history[:-1] == token)):
                token = drafts[row, lengths[row]] = history[earlier[-1] + 1]
                lengths[row] += 1
        return Drafts(self.backend.upload(drafts), lengths)
