"""Turns a `Batch` into the tensors that a model reads: token ids, positions, slots and block tables."""

import numpy as np
import torch

from runner_core.state import RequestState
from runner_graph import Shape
from runner_strategies import Backend, Batch, Ints, Lengths, Sequences, starts_of


def padded(values: Ints, size: int, fill: int) -> Ints:
    if len(values) == size:
        return values
    longer = np.full(size, fill, dtype=np.int64)
    longer[: len(values)] = values
    return longer


def first_positions_on_host(batch: Batch) -> Ints:
    """Returns what the host knows of each query's first position.

    That is the position itself if the batch is exact, and otherwise its offset from the anchor. Callers add distances
    to it on the host, and then call `resolve_positions`.
    """
    return batch.positions_bound if batch.exact else batch.offsets


def resolve_positions(batch: Batch, rows: Ints, values: Ints, backend: Backend) -> Lengths:
    """Turns `values`, which count from `first_positions_on_host`, into positions. `rows` has the row of each value."""
    if batch.exact:
        return Lengths(backend.upload(values), values)
    return Lengths(batch.anchors[backend.upload(rows)] + backend.upload(values))


class GatheredInputs:
    """The input tensors of one pass, padded to `shape`.

    `longest` bounds the length of every sequence in the pass. Padding reads the state's padding row, so it has valid
    ids and positions, a length of 0 and a negative slot.

    `max_query_len` bounds the length of every query. For a graph, it must be the same at capture and at each replay.
    """

    def __init__(
        self, state: RequestState, batch: Batch, shape: Shape, longest: int, max_query_len: int | None = None
    ) -> None:
        backend, lens, firsts = state.backend, batch.query_lens, first_positions_on_host(batch)
        self._upload, self._tables, self._longest = backend.upload, state.tables, longest
        self._rows = padded(batch.rows, shape.requests, state.padding_row)
        self._token_rows = padded(batch.rows.repeat(lens), shape.tokens, state.padding_row)
        starts, tokens = starts_of(lens), batch.num_tokens
        assert max_query_len is None or max(lens.tolist(), default=0) <= max_query_len
        # A token's position is its query's first position, plus its distance from the query's start.
        by_token = np.arange(tokens) + (firsts - starts[:-1]).repeat(lens)
        self._positions = resolve_positions(batch, self._token_rows, padded(by_token, shape.tokens, 0), backend)

        self.token_ids = state.ids_at(self._token_rows, self._positions, batch.token_shift)
        self.positions = self._positions.device

        starts = padded(starts, shape.requests + 1, tokens)
        self._query_starts = backend.upload_lengths(starts, max_query_len)
        ends = padded(firsts + lens, shape.requests, 0)
        if batch.exact:
            self._kv_lens = backend.upload_lengths(ends)
        else:
            kv_lens = resolve_positions(batch, self._rows, ends, backend)
            self._kv_lens = Lengths(kv_lens.device.int()) if backend.int32_lengths else kv_lens

    def sequences(self, group: int, capacity: int = 0) -> Sequences:
        """Returns the slots and the block table for one KV cache group.

        A capture passes `capacity`, a number of positions. The block table is then all zeros and wide enough for
        that many, which sets the size of the graph's buffer.
        """
        table, upload, positions = self._tables[group], self._upload, self._positions
        size = table.block_size
        in_use = table.columns(-(-self._longest // size))
        # A slot is negative where its block is -1.
        if positions.known is None:
            rows, indices = np.unique(self._token_rows, return_inverse=True)
            device_columns = positions.device.int() // size  # some devices divide int64 slowly
            blocks = upload(in_use[rows])[upload(indices), device_columns]
            slots = torch.add(positions.device, blocks - device_columns, alpha=size)
        else:
            columns, offsets = np.divmod(positions.known, size)
            slots = upload(offsets + in_use[self._token_rows, columns] * size)
        block_table = (
            np.zeros((len(self._rows), -(-capacity // size)), dtype=np.int32) if capacity else in_use[self._rows]
        )
        return Sequences(self._query_starts, self._kv_lens, upload(block_table), slots)
