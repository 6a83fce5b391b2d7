"""Which cache blocks each request has. The table stays on the host, and a pass uploads the part that it reads."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class BlockTable:
    """One cache group's blocks for each row, with -1 where none is allocated. It widens as requests grow."""

    def __init__(self, block_size: int, rows: int, parts: int = 1, stride: int = 1, holds_states: bool = False) -> None:
        """The scheduler's block `b` stands for `parts` blocks of this table, which count from `b * stride`."""
        self.block_size = block_size
        self.holds_states = holds_states
        self._parts, self._stride = parts, stride
        self._blocks = np.full((rows, 0), -1, dtype=np.int32)
        self._counts = [0] * rows
        self._by_row: list[memoryview] = []

    def columns(self, count: int) -> NDArray[np.int32]:
        """Returns a view of the first `count` columns, and widens the table first if it has fewer."""
        if (missing := count - self._blocks.shape[1]) > 0:
            self._blocks = np.pad(self._blocks, ((0, 0), (0, missing + count // 4)), constant_values=-1)
            self._by_row = []
        return self._blocks[:, :count]

    def by_row(self, count: int) -> list[memoryview]:
        """Returns each row for plain Python to read, with at least `count` columns. Valid until the table widens."""
        if not self._by_row or count > len(self._by_row[0]):
            self.columns(count)
            self._by_row = [row.data for row in self._blocks]
        return self._by_row

    def positions(self, row: int) -> int:
        """Returns how many tokens the row's blocks can hold."""
        return self._counts[row] * self.block_size

    def clear(self, row: int) -> None:
        self._blocks[row, : self._counts[row]] = -1
        self._counts[row] = 0

    def subdivided(self, blocks: Sequence[int]) -> Sequence[int]:
        """Returns this table's blocks for those of the scheduler."""
        if self._stride == 1:
            return blocks
        return [block * self._stride + part for block in blocks for part in range(self._parts)]

    def append(self, row: int, blocks: Sequence[int]) -> None:
        count, blocks = self._counts[row], self.subdivided(blocks)
        own = self.by_row(count + len(blocks))[row]
        for column, block in enumerate(blocks, count):
            own[column] = block
        self._counts[row] += len(blocks)
