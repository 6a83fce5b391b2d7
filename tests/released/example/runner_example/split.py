import numpy as np
from attrs import evolve

from runner_strategies import Batch, Plugin, Share, hookimpl


class LongestFirst(Plugin):
    """Keeps the whole batch, with the longest contexts first, so that attention's threads finish together."""

    role = "context_parallel"

    @hookimpl
    def split(self, batch: Batch) -> Share:
        requests = np.arange(len(batch.rows))
        order = np.lexsort((-batch.positions_bound, requests >= batch.num_decodes))  # decoding ones stay in front
        tokens = np.argsort(np.argsort(order).repeat(batch.query_lens), kind="stable")
        hidden = None if batch.hidden is None else batch.hidden[self.backend.upload(tokens)]
        back = self.backend.upload(np.argsort(tokens))
        return Share(evolve(batch.take(order), num_decodes=batch.num_decodes, hidden=hidden), lambda rows: rows[back])
