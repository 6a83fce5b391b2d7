"""From a batch, which the host describes, to the tensors that a model reads."""

import numpy as np
import torch
from torch import Tensor

from runner_core.block_table import BlockTable
from runner_core.state import RequestState
from runner_graph import Shape
from runner_strategies import Backend, Batch, CacheAccess, Ints, Lengths, Sequences, starts_of


def _padded(values: Ints, size: int, fill: int) -> Ints:
    if len(values) == size:
        return values
    padded = np.full(size, fill, dtype=np.int64)
    padded[: len(values)] = values
    return padded


def origins_of(batch: Batch) -> Ints:
    """Each query's first position if the host knows it, and otherwise its distance from the anchor."""
    return batch.positions_bound if batch.exact else batch.offsets


def positions_of(batch: Batch, rows: Ints, values: Ints, backend: Backend) -> Lengths:
    """From `origins_of` plus any distances, one for each of `rows`, to positions."""
    if batch.exact:
        return Lengths(backend.upload(values), values)
    return Lengths(batch.anchors[backend.upload(rows)] + backend.upload(values))


class Gathered:
    """Padding reads the state's padding row, so it has valid ids and positions, no length and no slot."""

    def __init__(self, state: RequestState, batch: Batch, shape: Shape, longest: int, max_len: int) -> None:
        backend, lens, origins = state.backend, batch.query_lens, origins_of(batch)
        self._upload, self._batch, self._shape, self._longest = backend.upload, batch, shape, longest
        self._rows = _padded(batch.rows, shape.requests, state.padding_row)
        self._token_rows = _padded(batch.rows.repeat(lens), shape.tokens, state.padding_row)
        starts, tokens = starts_of(lens), batch.num_tokens
        by_token = _padded(np.arange(tokens) + (origins - starts[:-1]).repeat(lens), shape.tokens, 0)
        self._positions = positions_of(batch, self._token_rows, by_token, backend)

        self.token_ids = state.ids_at(self._token_rows, self._positions, batch.token_shift)
        self.positions = self._positions.device
        if longest > max_len:  # only a drafter gets here, and no draft from these positions is used
            self.positions = self.positions.clamp(max=max_len - 1)

        starts = _padded(starts, shape.requests + 1, tokens)
        self._query_starts = Lengths(backend.upload(starts), starts)
        self._kv_lens = positions_of(batch, self._rows, _padded(origins + lens, shape.requests, 0), backend)

    @property
    def hidden(self) -> Tensor | None:
        hidden = self._batch.hidden
        if hidden is None or len(hidden) == self._shape.tokens:
            return hidden
        return torch.nn.functional.pad(hidden, (0, 0, 0, self._shape.tokens - len(hidden)))

    def sequences(self, table: BlockTable, access: CacheAccess, room: int = 0) -> Sequences:
        """With `room`, the block table is a blank one for that many positions, which a graph takes as its size."""
        size, upload, positions = table.block_size, self._upload, self._positions
        in_use = table.columns(-(-self._longest // size))
        # A slot is negative where its block is -1.
        if positions.known is None:
            rows, indices = np.unique(self._token_rows, return_inverse=True)
            blocks = upload(in_use[rows])[upload(indices), positions.device // size]
            slots = torch.add(positions.device % size, blocks, alpha=size)
        else:
            columns, offsets = np.divmod(positions.known, size)
            slots = upload(offsets + in_use[self._token_rows, columns] * size)
        block_table = np.zeros((len(self._rows), -(-room // size)), dtype=np.int32) if room else in_use[self._rows]
        sequences = Sequences(self._query_starts, self._kv_lens, upload(block_table), slots)
        for place in access.placements:
            sequences = place(sequences, positions.device)
        return sequences
