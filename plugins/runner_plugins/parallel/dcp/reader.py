"""Reading a cache of which each rank holds a share."""

from functools import reduce

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.nn.functional import pad

from runner_graph import all_gather, all_to_all
from runner_plugins.parallel.dcp.shard import Shard, best_of
from runner_strategies import Backend, CacheReader, Group, KVCache, Lengths, Partial, Scoring, Sequences


@frozen(eq=False)
class ShardedReader:
    """The ranks of `group` differ in their heads, in their tokens (those of `token_group`), or in both."""

    inner: CacheReader
    backend: Backend
    shard: Shard
    group: Group
    token_group: Group

    def place(self, sequences: Sequences, positions: Tensor) -> Sequences:
        if self.token_group.size > 1:
            sequences, positions = self._pooled(sequences, len(positions)), self._all_tokens(positions)
        held, lengths = self.shard.held_below, sequences.kv_lens
        return evolve(
            sequences,
            kv_lens=Lengths(held(lengths.device), None if lengths.known is None else held(lengths.known)),
            slots=self.shard.to_local(sequences.slots),
            visible=Lengths(held(positions + 1)),
        )

    def _all_tokens(self, x: Tensor) -> Tensor:
        return all_gather(x, self.token_group).flatten(0, 1)

    def _pooled(self, own: Sequences, tokens: int) -> Sequences:
        """All ranks' requests. Each rank's padding becomes one more request, which has no keys."""
        starts = self._all_tokens(own.query_starts.device + self.token_group.rank * tokens)
        return evolve(
            own,
            query_starts=Lengths(pad(starts, (0, 1), value=self.token_group.size * tokens)),
            kv_lens=Lengths(self._all_tokens(pad(own.kv_lens.device, (0, 1)))),
            block_table=self._all_tokens(pad(own.block_table, (0, 0, 0, 1), value=-1)),
            pooled=True,
        )

    def paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        """Every rank attends to its share for all queries, and sends each result to the rank that asked."""
        token_ranks, (tokens, heads, _) = self.token_group.size, query.shape
        queries = all_gather(query, self.group).unflatten(0, (token_ranks, -1)).transpose(1, 2)
        if selected is not None:
            selected = self.shard.own_selection(self._all_tokens(selected))
        own = self.inner.paged_attention(
            queries.flatten(2, 3).flatten(0, 1), cache, sequences, scoring, selected=selected
        )

        def returned(x: Tensor) -> Tensor:
            by_rank = x.view(token_ranks, tokens, -1, heads, *x.shape[2:]).transpose(1, 2).flatten(0, 1)
            return all_to_all(by_rank, self.group)

        whole = reduce(self.backend.merge, map(Partial, returned(own.out), returned(own.lse)))
        return Partial(whole.out.to(query.dtype) if out is None else out.copy_(whole.out), whole.lse)

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """The best k of all are among the best k of each share. Tensor ranks have the same index queries."""
        query, weights = self._all_tokens(query), self._all_tokens(weights)
        local = out.new_empty(len(query), out.shape[1])
        local_scores = torch.empty_like(local, dtype=torch.float32)
        self.inner.select_tokens(query, weights, cache, sequences, local, local_scores)

        def returned(x: Tensor) -> Tensor:
            by_rank = x.view(self.token_group.size, 1, *out.shape)
            return all_to_all(by_rank.expand(-1, self.group.size // len(by_rank), -1, -1).flatten(0, 1), self.group)

        best, best_scores = best_of(returned(self.shard.to_global(local)), returned(local_scores))
        out.copy_(best)
        if scores is not None:
            scores.copy_(best_scores)

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """All ranks must ask for the same run, as they do unless the sequences are pooled."""
        interleave, turn = self.shard.interleave, self.shard.ranks * self.shard.interleave
        first, last = start // turn, -(-end // turn)
        own = self.inner.read_keys(cache, blocks, first * interleave, last * interleave)
        turns: Tensor = all_gather(own, self.group).unflatten(1, (-1, interleave)).transpose(0, 1)
        return turns.flatten(0, 2)[start - first * turn : end - first * turn]
