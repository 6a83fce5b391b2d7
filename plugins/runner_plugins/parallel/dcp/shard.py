"""Maps between a request's positions and the local positions of one rank's KV cache shard.

The same mapping works for slots, because the scheduler's block size is a multiple of `ranks * interleave`.
"""

from typing import TypeVar

import torch
from attrs import frozen
from torch import Tensor

from runner_strategies import Ints

Numbers = TypeVar("Numbers", Tensor, Ints)


def _rising_order(positions: Tensor) -> Tensor:
    """The indices that sort each row of [T, k] positions, with negative ones last.

    Some devices sort integers slowly, so it compares them in float32. That is exact up to 16 million.
    """
    return positions.float().masked_fill(positions < 0, torch.inf).argsort(dim=1)


@frozen
class Shard:
    """The positions that one rank stores. Ranks take turns, `interleave` positions at a time.

    With 2 ranks and an interleave of 2, rank 1 stores positions 2, 3, 6 and 7 at local positions 0, 1, 2 and 3.
    """

    rank: int
    ranks: int
    interleave: int

    def num_local_before(self, end: Numbers) -> Numbers:
        """Returns how many of the positions before `end` this rank stores."""
        period = self.ranks * self.interleave
        in_last_period: Numbers = (end % period - self.rank * self.interleave).clip(0, self.interleave)
        return end // period * self.interleave + in_last_period

    def owner(self, position: Tensor) -> Tensor:
        """Returns the rank that stores each position."""
        return position // self.interleave % self.ranks

    def to_local(self, position: Tensor) -> Tensor:
        """Returns the local position, or -1 if the position is negative or another rank stores it."""
        return torch.where((position >= 0) & (self.owner(position) == self.rank), self.num_local_before(position), -1)

    def to_global(self, local: Tensor) -> Tensor:
        """The inverse of `to_local`. A negative position gives -1."""
        position = (local // self.interleave * self.ranks + self.rank) * self.interleave + local % self.interleave
        return torch.where(local >= 0, position, -1)

    def local_selection(self, selected: Tensor) -> Tensor:
        """Maps [T, k] selected positions to the local ones that this rank stores, sorted and padded with -1."""
        local = self.to_local(selected)
        return local.gather(1, _rising_order(local))


def best_of(positions: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Merges each rank's top k, [ranks, T, k], into the overall top k, [T, k]. The earlier position wins a tie."""
    count = positions.shape[2]
    positions, scores = (each.transpose(0, 1).flatten(1) for each in (positions, scores))
    by_position = _rising_order(positions)
    positions, scores = positions.gather(1, by_position), scores.gather(1, by_position)
    scores, by_score = scores.sort(dim=1, descending=True, stable=True)
    return positions.gather(1, by_score[:, :count]), scores[:, :count]
