"""The `pcp` plugin. `shares` divides a batch's tokens, and `writer` gives every rank all the new keys."""

from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor
from torch.nn.functional import pad

from runner_graph import all_gather
from runner_plugins.parallel.pcp.shares import gathered_order, share_of, zigzag_pieces
from runner_plugins.parallel.pcp.writer import SharingWriter
from runner_strategies import Backend, Batch, CacheAccess, EngineTraits, Plugin, Share, hookimpl


class PCP(Plugin):
    """Prefill context parallelism: ranks compute equal shares of each batch's tokens."""

    role = "context_parallel"
    axis = "prefill_context"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self._tokens = 0
        self._attention_pairs = 0

    @hookimpl
    def split(self, batch: Batch) -> Share | None:
        if not batch.num_tokens:
            return None
        group, upload = self.ranks.prefill_context, self.backend.upload
        pieces = zigzag_pieces(batch.query_lens, batch.num_decodes, group.size)
        part = share_of(batch, pieces, group.rank)
        owners = pieces.rank_of_each_token()
        if batch.hidden is not None:
            part = evolve(part, hidden=batch.hidden[upload(np.flatnonzero(owners == group.rank))])
        order, longest = gathered_order(owners)

        def restore(local: Tensor) -> Tensor:
            padded = pad(local, (0, 0, 0, longest - len(local)))
            return all_gather(padded, group).flatten(0, 1)[upload(order)]

        self._tokens += part.num_tokens
        # Count the (query, key) pairs under the causal mask, which show how evenly the ranks are loaded.
        self._attention_pairs += int(part.query_lens @ (2 * part.positions_bound + part.query_lens + 1)) // 2
        return Share(part, restore)

    @hookimpl
    def split_cache(self, access: CacheAccess) -> CacheAccess:
        writer = SharingWriter(access.writer, self.backend, self.ranks.prefill_context)
        # The slots must be gathered before `dcp` maps them to its shard, so this placement goes first.
        return CacheAccess(writer, access.reader, (writer.place, *access.placements))

    def stats(self) -> dict[str, int]:
        return {"tokens": self._tokens, "attention_pairs": self._attention_pairs}
