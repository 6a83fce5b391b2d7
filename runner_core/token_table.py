"""Every running request's tokens and drafts, on the device."""

import numpy as np
import torch
from torch import Tensor

from runner_strategies import Backend, Ints

FEWEST_CELLS = 1 << 18
SPARE_CELLS = 256  # of a row, beyond half as many again as it needs

Index = tuple[int, slice] | tuple[Tensor, Tensor]


class TokenTable:
    """Indexed as [rows, positions], but each row is only as long as its request needs.

    A row is a run of `cells`, and moves to the end when it outgrows that. Every cell holds a valid id.
    """

    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._starts = np.zeros(rows, dtype=np.int64)
        self._starts_on_device: Tensor | None = None
        self._lengths = [0] * rows
        self._end = 0  # of the last run
        self._allocate(FEWEST_CELLS)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: Index) -> Tensor:
        return self.cells[self._where(index)]

    def __setitem__(self, index: Index, tokens: Tensor) -> None:
        self.cells[self._where(index)] = tokens

    def cells_of(self, rows: Ints, positions: Ints | int) -> Ints:
        """Indices into `cells`, which last until the next `reserve`."""
        return self._starts[rows] + positions

    def reserve(self, row: int, length: int) -> None:
        if length <= self._lengths[row]:
            return
        length += length // 2 + SPARE_CELLS
        if self._end + length > len(self.cells):
            self._repack(room=length)
        self._place(row, self[row, :], length)

    def release(self, row: int) -> None:
        self._lengths[row] = 0

    def _where(self, index: Index) -> slice | Tensor:
        rows, positions = index
        if isinstance(positions, slice):
            first, last, _ = positions.indices(self._lengths[rows])
            return slice(self._starts[rows] + first, self._starts[rows] + last)
        if self._starts_on_device is None:
            self._starts_on_device = self._backend.upload(self._starts.copy())
        return self._starts_on_device[rows] + positions

    def _allocate(self, cells: int) -> None:
        self.cells = self._backend.allocate(4 * cells).view(torch.int32)
        self.on_host = self.cells.numpy() if self._backend.shares_host_memory else None

    def _place(self, row: int, tokens: Tensor, length: int) -> None:
        if len(tokens):
            self.cells[self._end : self._end + len(tokens)] = tokens
        self._starts[row], self._lengths[row], self._starts_on_device = self._end, length, None
        self._end += length

    def _repack(self, room: int) -> None:
        """Leaves out the runs that no row uses. As much again stays free, so this is rare."""
        runs = {row: self[row, :] for row, length in enumerate(self._lengths) if length}
        self._allocate(max(FEWEST_CELLS, 2 * (sum(self._lengths) + room)))
        self._end = 0
        for row, tokens in runs.items():
            self._place(row, tokens, len(tokens))
