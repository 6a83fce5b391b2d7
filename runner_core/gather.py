"""From a batch, which the host describes, to the tensors that a model reads."""

import numpy as np
import torch
from torch import Tensor

from runner_core.state import BlockTable, RequestState
from runner_graph import Shape
from runner_strategies import Batch, CacheAccess, Ints, Lengths, Sequences, starts_of


def _padded(values: Ints, size: int, fill: int) -> Ints:
    if len(values) == size:
        return values
    padded = np.full(size, fill, dtype=np.int64)
    padded[: len(values)] = values
    return padded


class Gathered:
    """Padding reads the state's padding row, so it has valid ids and positions, no length and no slot."""

    def __init__(self, state: RequestState, batch: Batch, shape: Shape, longest: int, max_len: int) -> None:
        upload, lens = state.backend.upload, batch.query_lens
        starts = starts_of(lens)
        offsets = np.arange(starts[-1]) + (batch.offsets - starts[:-1]).repeat(lens)
        ends = batch.positions_bound + lens
        self._batch, self._shape = batch, shape
        self._longest = longest
        self._rows = upload(_padded(batch.rows, shape.requests, state.padding_row))
        self._token_rows = upload(_padded(batch.rows.repeat(lens), shape.tokens, state.padding_row))
        self._positions = batch.anchors[self._token_rows] + upload(_padded(offsets, shape.tokens, 0))

        source = self._positions + batch.token_shift if batch.token_shift else self._positions
        self.token_ids = state.tokens[self._token_rows, source].long()
        self.positions = self._positions
        if self._longest > max_len:  # only a drafter gets here, and no draft from these positions is used
            self.positions = self._positions.clamp(max=max_len - 1)

        starts = _padded(starts, shape.requests + 1, starts[-1])
        self._query_starts = Lengths(upload(starts), starts)
        if batch.exact:
            ends = _padded(ends, shape.requests, 0)
            self._kv_lens = Lengths(upload(ends), ends)
        else:
            self._kv_lens = Lengths(
                batch.anchors[self._rows] + upload(_padded(batch.offsets + lens, shape.requests, 0))
            )

    @property
    def hidden(self) -> Tensor | None:
        hidden = self._batch.hidden
        if hidden is None or len(hidden) == self._shape.tokens:
            return hidden
        return torch.nn.functional.pad(hidden, (0, 0, 0, self._shape.tokens - len(hidden)))

    def sequences(self, table: BlockTable, access: CacheAccess) -> Sequences:
        size = table.block_size
        blocks = table.blocks[self._token_rows, self._positions // size]
        slots = torch.add(self._positions % size, blocks, alpha=size)  # negative where the block is -1
        in_use = table.blocks[:, : -(-self._longest // size)].index_select(0, self._rows)
        sequences = Sequences(self._query_starts, self._kv_lens, in_use, slots)
        for place in access.placements:
            sequences = place(sequences, self._positions)
        return sequences
