"""Every running request's tokens and drafts, on the device."""

import numpy as np
import torch
from torch import Tensor

from runner_strategies import Backend, Ints

FEWEST_CELLS = 1 << 18
SPARE_CELLS = 256  # a row that grows gets 1.5 times what it needs, plus this many

Index = tuple[int, slice] | tuple[Tensor, Tensor]


class TokenTable:
    """A table of token ids, indexed as [rows, positions], in which each row is only as long as its request needs.

    All rows lie in one flat tensor, `cells`. A row that outgrows its space moves to the end of the used part. Every
    cell holds a valid token id, so reading beyond a request's tokens is harmless.
    """

    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._starts = np.zeros(rows, dtype=np.int64)
        self._start_of = self._starts.data
        self._starts_on_device: Tensor | None = None
        self._lengths = [0] * rows
        self._end = 0  # where the used part of `cells` ends
        self._allocate(FEWEST_CELLS)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: Index) -> Tensor:
        return self.cells[self._flat_index(index)]

    def __setitem__(self, index: Index, tokens: Tensor) -> None:
        cells = self._flat_index(index)
        if isinstance(cells, slice):
            self.cells[cells] = tokens
        else:  # some devices are slow to assign integers through an index
            self.cells.scatter_(0, cells.flatten(), tokens.flatten())

    def cells_of(self, rows: Ints, positions: Ints | int) -> Ints:
        """Returns indices into `cells`. They are valid until the next `reserve`, which may move any row."""
        return self._starts[rows] + positions

    def id_at(self, row: int, position: int) -> int:
        """Reads one token without NumPy or torch. The backend must share the host's memory."""
        return self._ids[self._start_of[row] + position]

    def set_id(self, row: int, position: int, token: int) -> None:
        """Writes one token in the same way."""
        self._ids[self._start_of[row] + position] = token

    def reserve(self, row: int, length: int) -> None:
        """Grows a row to hold at least `length` tokens, and keeps its contents."""
        if length <= self._lengths[row]:
            return
        length += length // 2 + SPARE_CELLS
        with torch.inference_mode(self.cells.is_inference()):  # steady decoding runs outside that mode
            if self._end + length > len(self.cells):
                self._compact(extra=length)
            self._move_to_end(row, self[row, :], length)

    def release(self, row: int) -> None:
        self._lengths[row] = 0

    def _flat_index(self, index: Index) -> slice | Tensor:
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
        self._ids = memoryview(b"") if self.on_host is None else self.on_host.data

    def _move_to_end(self, row: int, tokens: Tensor, length: int) -> None:
        if len(tokens):
            self.cells[self._end : self._end + len(tokens)] = tokens
        self._starts[row], self._lengths[row], self._starts_on_device = self._end, length, None
        self._end += length

    def _compact(self, extra: int) -> None:
        """Copies the rows in use to a new tensor, with space for `extra` more cells.

        The new tensor is twice as large as needed, so this happens rarely.
        """
        runs = {row: self[row, :] for row, length in enumerate(self._lengths) if length}
        self._allocate(max(FEWEST_CELLS, 2 * (sum(self._lengths) + extra)))
        self._end = 0
        for row, tokens in runs.items():
            self._move_to_end(row, tokens, len(tokens))
