"""Gathers a decode pass's inputs straight into its graph's buffers, on a backend that shares the host's memory.

A pass streams the weights through the processor's caches, so each step begins with no code in them. The first call of
a NumPy or torch function then takes 10 to 50 microseconds, which is more than plain Python needs for a few tokens.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from runner_core.state import RequestState
from runner_graph import Shape
from runner_graph.buffers import buffer_for, first_columns, leaves
from runner_strategies import Batch, Lengths, ModelInputs, Sequences


def _zeros(count: int) -> tuple[Tensor, memoryview]:
    """A tensor of int64, and the view through which Python writes it."""
    tensor = torch.zeros(count, dtype=torch.int64)
    return tensor, tensor.numpy().data


class _GroupBuffers:
    """The slots and the block table of one KV cache group."""

    def __init__(self, shape: Shape, columns: int, query_starts: Lengths, kv_lens: Lengths) -> None:
        slots, self.slots = _zeros(shape.tokens)
        table = buffer_for(torch.zeros(1, 1, dtype=torch.int32).expand(shape.requests, columns))
        self.blocks = [row.data for row in table.numpy()]
        self.whole = self.in_use = Sequences(query_starts, kv_lens, table, slots)
        self.columns = columns  # of `in_use`

    def narrow(self, columns: int) -> None:
        whole, self.columns = self.whole, columns
        table = first_columns(whole.block_table, columns)
        self.in_use = Sequences(whole.query_starts, whole.kv_lens, table, whole.slots)


class InputBuffers:
    """Gives the values of `GatheredInputs` for an exact batch, in the same tensors each time."""

    def __init__(self, state: RequestState, shape: Shape, groups: Iterable[int], max_query_len: int | None) -> None:
        self._state = state
        self._shape = shape
        self.token_ids, self._token_ids = _zeros(shape.tokens)
        self.positions, self._positions = _zeros(shape.tokens)
        starts, self._starts = _zeros(shape.requests + 1)
        kv_lens, self._kv_lens = _zeros(shape.requests)
        lengths = Lengths(starts, starts.numpy(), max_query_len), Lengths(kv_lens, kv_lens.numpy())
        self._groups = {
            group: _GroupBuffers(shape, -(-state.longest // state.tables[group].block_size), *lengths)
            for group in groups
        }
        self._rows: list[int] = []
        self._token_rows = [0] * shape.tokens
        self._longest = 0
        tables = [(group.whole.block_table, group.whole.slots) for group in self._groups.values()]
        self.tensors = [self.token_ids, self.positions, starts, kv_lens, *(each for pair in tables for each in pair)]

    def gather(self, batch: Batch, longest: int) -> "InputBuffers":
        """Writes the ids, positions and lengths, and returns this object. `longest` bounds every sequence's length."""
        state, shape, shift = self._state, self._shape, batch.token_shift
        ids, positions, token_rows, id_at = self._token_ids, self._positions, self._token_rows, state.tokens.id_at
        rows, token = batch.rows.tolist(), 0
        queries = zip(rows, batch.positions_bound.tolist(), batch.query_lens.tolist(), strict=True)
        for request, (row, first, count) in enumerate(queries):
            for position in range(first, first + count):
                ids[token], positions[token], token_rows[token] = id_at(row, position + shift), position, row
                token += 1
            self._starts[request + 1], self._kv_lens[request] = token, first + count
        while len(rows) < shape.requests:
            self._starts[len(rows) + 1], self._kv_lens[len(rows)] = token, 0
            rows.append(state.padding_row)
        for index in range(token, shape.tokens):
            ids[index], positions[index], token_rows[index] = id_at(state.padding_row, shift), 0, state.padding_row
        self._rows, self._longest = rows, longest
        return self

    def are_all_of(self, inputs: ModelInputs) -> bool:
        """Whether a graph's inputs have no tensor but these, so that `advance` alone brings it up to date."""
        found = (leaf.device if isinstance(leaf, Lengths) else leaf for _, leaf in leaves(inputs))
        return {id(each) for each in found if isinstance(each, Tensor)} <= set(map(id, self.tensors))

    def advance(self, positions: list[int]) -> None:
        """Moves the last batch to these positions. Each of its requests must have had one token."""
        rows, id_at = self._rows, self._state.tokens.id_at
        for index, position in enumerate(positions):
            self._token_ids[index] = id_at(rows[index], position)
            self._positions[index], self._kv_lens[index] = position, position + 1
        for group, own in self._groups.items():
            table = self._state.tables[group]
            size = table.block_size
            blocks = table.by_row(max(positions) // size + 1)
            for index, position in enumerate(positions):
                own.blocks[index][position // size] = block = blocks[rows[index]][position // size]
                own.slots[index] = block * size + position % size

    def sequences(self, group: int, capacity: int = 0) -> Sequences:
        """Writes one KV cache group's slots and block table. A capture passes `capacity`, and gets all columns."""
        own, table = self._groups[group], self._state.tables[group]
        size, slots, positions = table.block_size, own.slots, self._positions
        blocks = table.by_row(columns := -(-self._longest // size))
        for token, row in enumerate(self._token_rows):
            position = positions[token]
            slots[token] = blocks[row][position // size] * size + position % size
        if capacity:
            return own.whole
        for request, row in enumerate(self._rows):
            own.blocks[request][:columns] = blocks[row][:columns]
        if columns != own.columns:
            own.narrow(columns)
        return own.in_use
