"""Attention and token selection over a KV cache that is sharded across ranks."""

from collections.abc import Callable
from functools import reduce

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.nn.functional import pad

from runner_graph import all_gather, all_to_all
from runner_plugins.parallel.dcp.shard import Shard, best_of
from runner_strategies import Backend, CacheReader, Group, KVCache, Lengths, Partial, Refusal, Scoring, Sequences


def _in_int32(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Some devices divide int64 slowly."""
    return function(values.int()).to(values.dtype)


@frozen(eq=False)
class ShardedReader:
    """A `CacheReader` that runs each read on every rank's shard, and combines the results.

    `group` is the ranks that share the cache. They have different query heads (tensor parallelism), different query
    tokens (prefill context parallelism), or both. `token_group` is the ranks with different tokens.
    """

    inner: CacheReader
    backend: Backend
    shard: Shard
    group: Group
    token_group: Group

    def place(self, sequences: Sequences, positions: Tensor) -> Sequences:
        """Rewrites a step's lengths and slots so that they refer to this rank's shard."""
        if self.token_group.size > 1:
            sequences, positions = self._pooled(sequences, len(positions)), self._gather_tokens(positions)
        count_local, lengths = self.shard.num_local_before, sequences.kv_lens
        known = None if lengths.known is None else count_local(lengths.known)
        return evolve(
            sequences,
            kv_lens=Lengths(_in_int32(count_local, lengths.device), known),
            slots=_in_int32(self.shard.to_local, sequences.slots),
            visible=Lengths(_in_int32(count_local, positions + 1)),
        )

    def _gather_tokens(self, x: Tensor) -> Tensor:
        return all_gather(x, self.token_group).flatten(0, 1)

    def _pooled(self, local: Sequences, tokens: int) -> Sequences:
        """Joins the requests of all ranks in `token_group`. Each rank's padding becomes a request without keys."""
        starts = self._gather_tokens(local.query_starts.device + self.token_group.rank * tokens)
        return evolve(
            local,
            query_starts=Lengths(pad(starts, (0, 1), value=self.token_group.size * tokens)),
            kv_lens=Lengths(self._gather_tokens(pad(local.kv_lens.device, (0, 1)))),
            block_table=self._gather_tokens(pad(local.block_table, (0, 0, 0, 1), value=-1)),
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
        """Gathers all ranks' queries, attends to the local shard, and sends each result back to its query's rank.

        That rank merges the partial results by their log-sum-exp.
        """
        if scoring.extensions:  # they depend on positions, which a shard numbers anew
            raise Refusal(f"dcp cannot shard the cache of attention with {', '.join(sorted(scoring.extensions))}")
        token_ranks = self.token_group.size
        tokens, heads, _ = query.shape
        # [token ranks, tokens, head ranks, heads, head size]
        queries = all_gather(query, self.group).unflatten(0, (token_ranks, -1)).transpose(1, 2)
        if selected is not None:
            selected = self.shard.local_selection(self._gather_tokens(selected))
        local = self.inner.paged_attention(
            queries.flatten(2, 3).flatten(0, 1), cache, sequences, scoring, selected=selected
        )

        def send_back(x: Tensor) -> Tensor:
            by_rank = x.view(token_ranks, tokens, -1, heads, *x.shape[2:]).transpose(1, 2).flatten(0, 1)
            return all_to_all(by_rank, self.group)

        merged = reduce(self.backend.merge, map(Partial, send_back(local.out), send_back(local.lse)))
        return Partial(merged.out.to(query.dtype) if out is None else out.copy_(merged.out), merged.lse)

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """Selects the top k in each shard, and then the top k of those.

        Tensor-parallel ranks have the same indexer queries, so queries are gathered over `token_group` only.
        """
        query, weights = self._gather_tokens(query), self._gather_tokens(weights)
        local = out.new_empty(len(query), out.shape[1])
        local_scores = torch.empty_like(local, dtype=torch.float32)
        self.inner.select_tokens(query, weights, cache, sequences, local, local_scores)

        def send_back(x: Tensor) -> Tensor:
            by_rank = x.view(self.token_group.size, 1, *out.shape)
            return all_to_all(by_rank.expand(-1, self.group.size // len(by_rank), -1, -1).flatten(0, 1), self.group)

        best, best_scores = best_of(send_back(self.shard.to_global(local)), send_back(local_scores))
        out.copy_(best)
        if scores is not None:
            scores.copy_(best_scores)

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """Gathers the keys of positions `start` to `end` from all shards.

        All ranks must ask for the same range. They cannot if the sequences are pooled, as their requests then differ.
        """
        interleave = self.shard.interleave
        period = self.shard.ranks * interleave
        first, last = start // period, -(-end // period)
        local = self.inner.read_keys(cache, blocks, first * interleave, last * interleave)
        by_period: Tensor = all_gather(local, self.group).unflatten(1, (-1, interleave)).transpose(0, 1)
        return by_period.flatten(0, 2)[start - first * period : end - first * period]
