"""Which positions a rank stores. Slots follow the same pattern, since a block holds whole rounds of it."""

from typing import TypeVar

import torch
from attrs import frozen
from torch import Tensor

from runner_strategies import Ints

Numbers = TypeVar("Numbers", Tensor, Ints)
NOWHERE = 2**31 - 1


@frozen
class Shard:
    """Ranks take turns, `interleave` positions at a time."""

    rank: int
    ranks: int
    interleave: int

    def held_below(self, end: Numbers) -> Numbers:
        """How many of the positions before `end` are stored here."""
        turn = self.ranks * self.interleave
        of_last_turn: Numbers = (end % turn - self.rank * self.interleave).clip(0, self.interleave)
        return end // turn * self.interleave + of_last_turn

    def owner(self, position: Tensor) -> Tensor:
        return position // self.interleave % self.ranks

    def to_local(self, position: Tensor) -> Tensor:
        """-1 for a negative position, and for one that is stored elsewhere."""
        return torch.where((position >= 0) & (self.owner(position) == self.rank), self.held_below(position), -1)

    def to_global(self, local: Tensor) -> Tensor:
        position = (local // self.interleave * self.ranks + self.rank) * self.interleave + local % self.interleave
        return torch.where(local >= 0, position, -1)

    def own_selection(self, selected: Tensor) -> Tensor:
        """Of [T, k] positions, those stored here as local ones, then -1."""
        local = self.to_local(selected)
        local = local.masked_fill(local < 0, NOWHERE).sort(dim=1).values
        return local.masked_fill(local == NOWHERE, -1)


def best_of(positions: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each rank's best [ranks, T, k] -> the best [T, k] of all. Among equal scores the earlier position wins."""
    count = positions.shape[2]
    positions, by_position = positions.transpose(0, 1).flatten(1).sort(dim=1)
    scores = scores.transpose(0, 1).flatten(1).gather(1, by_position)
    scores, by_score = scores.sort(dim=1, descending=True, stable=True)
    return positions.gather(1, by_score[:, :count]), scores[:, :count]
