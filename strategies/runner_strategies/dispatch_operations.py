"""The operations with which tokens find experts on other ranks. Each body here is the portable default."""

import torch
from torch import Tensor

from runner_strategies.dispatch import KernelTable, operation
from runner_strategies.portable import dispatch
from runner_strategies.runtime import Runtime


class DispatchOperations(Runtime, KernelTable):
    """The part of a `Backend` that sorts tokens for experts. `ids` is [T, top_k], as `route` gives it, or with -1."""

    @operation
    def drop_padding(self, ids: Tensor, counts: Tensor, first: int = 0) -> Tensor:
        """`ids` with -1 for padding. Its rows form equal parts, one for each of `counts`.

        Within a part, rows are numbered from `first`. Those from the part's count on are padding.
        """
        out = self.empty(*ids.shape, dtype=ids.dtype)
        self.launch(dispatch.drop_padding, out, ids, counts, first)
        return out

    @operation
    def map_experts(self, ids: Tensor, table: Tensor) -> Tensor:
        """Looks ids up in an int32 table of [ids + 1, columns], whose last row is -1. Tokens take turns at columns."""
        out = self.empty(*ids.shape, dtype=ids.dtype)
        self.launch(dispatch.map_experts, out, ids, table)
        return out

    @operation
    def count_choices(self, load: Tensor, ids: Tensor) -> None:
        """Adds how often each id occurs to its entry in `load`, which is int32."""
        self.launch(dispatch.count_choices, load, ids)

    @operation
    def pack_tokens(
        self, x: Tensor, weights: Tensor, ids: Tensor, destinations: Tensor, ranks: int
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor, Tensor]:
        """Gives each rank the tokens that chose one of its ids. The default needs a backend that `reads_on_host`.

        `destinations` has each id's rank, or -1. It returns three things:

        - `x`, `weights` and `ids` as [ranks, T, width], in which other ranks' ids are -1;
        - [ranks], how many of each rank's rows are in use;
        - [T, ranks], each token's row among those, or -1.
        """
        first, second, third = (self.empty(ranks, *rows.shape, dtype=rows.dtype) for rows in (x, weights, ids))
        counts, places = self.empty(ranks, dtype=torch.int64), self.empty(len(x), ranks, dtype=torch.int64)
        self.launch(dispatch.pack_tokens, (first, second, third), counts, places, (x, weights, ids), destinations)
        return (first, second, third), counts, places

    @operation
    def sum_returned(self, returned: Tensor, places: Tensor) -> Tensor:
        """[ranks, T, size] -> [T, size]: the sum of each token's rows, which are where `pack_tokens` put the token."""
        out = self.empty(*returned.shape[1:], dtype=returned.dtype)
        self.launch(dispatch.sum_returned, out, returned, places)
        return out
