"""Which cache blocks each request has. The table stays on the host, and a pass uploads the part that it reads."""

from collections.abc import Sequence

import numpy as np


class BlockTable:
    def __init__(self, block_size: int, rows: int, max_len: int) -> None:
        self.block_size = block_size
        self.blocks = np.full((rows, max_len // block_size + 1), -1, dtype=np.int32)  # -1 where nothing is allocated
        self._counts = [0] * rows

    def clear(self, row: int) -> None:
        self.blocks[row, : self._counts[row]] = -1
        self._counts[row] = 0

    def append(self, row: int, blocks: Sequence[int]) -> None:
        self.blocks[row, self._counts[row] : self._counts[row] + len(blocks)] = blocks
        self._counts[row] += len(blocks)
