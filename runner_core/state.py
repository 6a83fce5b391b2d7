"""What lasts between steps. A request keeps its row until it finishes or is preempted."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from runner_core.block_table import BlockTable
from runner_core.schedule import BlockIds, NewRequest, Progress, Schedule
from runner_core.token_table import TokenTable
from runner_strategies import Backend, Batch, Drafts, EngineTraits, Ints, Lengths


class RequestState:
    """Tokens, drafts and positions stay on the device, so a step never waits for the one before it."""

    def __init__(self, engine: EngineTraits, backend: Backend, *, overlapped: bool) -> None:
        self.backend = backend
        self.padding_row = engine.max_requests  # has one token, at position 0, and no block
        self.rows: dict[str, int] = {}
        self.tables: list[BlockTable] = []
        self._free = list(reversed(range(engine.max_requests)))
        self._max_drafts = engine.max_drafts
        self._exact = not (overlapped and engine.max_drafts)
        self._margin = 2 * engine.max_drafts + 2  # a step writes tokens and drafts this far beyond what it computes
        self.longest = engine.max_model_len + self._margin  # that a pass can ask for

        size = engine.max_requests + 1
        self.tokens = TokenTable(backend, size)
        self.tokens.reserve(self.padding_row, self._margin)
        self.computed = torch.zeros(size, dtype=torch.int64, device=backend.device)
        self._at_most = np.zeros(size, dtype=np.int64)  # the host's bounds on `computed`
        self._at_least = np.zeros(size, dtype=np.int64)
        self._prefill_lens = np.zeros(size, dtype=np.int64)
        self._draft_lens = np.zeros(size, dtype=np.int64)

    def make_tables(self, block_sizes: Sequence[int]) -> None:
        self.tables = [BlockTable(size, len(self.tokens)) for size in block_sizes]

    def add(self, request: NewRequest) -> int:
        row = self.rows[request.request_id] = self._free.pop()
        self.tokens.reserve(row, len(request.tokens) + self._margin)
        self.tokens[row, : len(request.tokens)] = self.backend.upload(np.array(request.tokens, dtype=np.int32))
        self.computed[row] = self._at_most[row] = self._at_least[row] = request.computed
        self._prefill_lens[row] = len(request.tokens)
        self._draft_lens[row] = 0
        for table in self.tables:
            table.clear(row)
        self._append_blocks(row, request.blocks)
        return row

    def remove(self, request_id: str) -> int | None:
        if (row := self.rows.pop(request_id, None)) is not None:
            self._free.append(row)
            self.tokens.release(row)
        return row

    def update(self, progress: Progress) -> list[int]:
        """Returns the indices of the requests in which the scheduler went back behind what was surely computed."""
        rows, computed = self._rows_of(progress.request_ids), np.array(progress.computed, dtype=np.int64)
        self._at_most[rows] = computed
        for index, blocks in enumerate(progress.new_blocks):
            if blocks is not None:
                self._append_blocks(rows[index], blocks)
        rewound: list[int] = (computed < self._at_least[rows]).nonzero()[0].tolist()
        for index in rewound:
            self.computed[rows[index]] = self._at_least[rows[index]] = progress.computed[index]
            self._draft_lens[rows[index]] = 0
        return rewound

    def _rows_of(self, request_ids: Iterable[str]) -> Ints:
        return np.fromiter(map(self.rows.__getitem__, request_ids), np.int64)

    def _append_blocks(self, row: int, groups: BlockIds) -> None:
        for table, blocks in zip(self.tables, groups, strict=True):
            table.append(row, blocks)
            self.tokens.reserve(row, table.positions(row) + self._margin)  # no step computes beyond its blocks

    def batch(self, schedule: Schedule) -> Batch:
        """Room for drafts that the proposer did not fill is left unused."""
        ids = list(schedule.tokens)
        rows = self._rows_of(ids)
        query_lens = np.array(list(schedule.tokens.values()), dtype=np.int64)
        draft_lens = np.zeros(len(ids), dtype=np.int64)
        if schedule.draft_room:
            room = np.array([schedule.draft_room.get(request_id, 0) for request_id in ids], dtype=np.int64)
            draft_lens = np.minimum(room, self._draft_lens[rows])
            query_lens += draft_lens - room
        return Batch(
            request_ids=ids,
            rows=rows,
            query_lens=query_lens,
            draft_lens=draft_lens,
            prefill_lens=self._prefill_lens[rows],
            anchors=self.computed,
            offsets=np.zeros(len(ids), dtype=np.int64),
            positions_bound=self._at_most[rows],
            exact=self._exact,
        )

    def cells(self, rows: Ints, positions: Lengths, shift: int = 0) -> Tensor:
        """Indices for `read` and `write`."""
        if positions.known is None:
            return self.backend.upload(self.tokens.cells_of(rows, shift)) + positions.device
        return self.backend.upload(self.tokens.cells_of(rows, positions.known + shift))

    def ids_at(self, rows: Ints, positions: Lengths, shift: int) -> Tensor:
        if (on_host := self.tokens.on_host) is None or positions.known is None:
            return self.read(self.cells(rows, positions, shift)).long()
        return self.backend.upload(on_host[self.tokens.cells_of(rows, positions.known + shift)].astype(np.int64))

    def read(self, cells: Tensor) -> Tensor:
        return self.tokens.cells.index_select(0, cells)

    def write(self, cells: Tensor, tokens: Tensor) -> None:
        self.tokens.cells.scatter_(0, cells, tokens.int())

    def write_on_host(self, cells: Ints, tokens: list[int]) -> None:
        assert self.tokens.on_host is not None
        self.tokens.on_host[cells] = tokens

    def advance(self, batch: Batch, rejected: Tensor | None) -> None:
        """Makes a new `computed`, since the batch's anchors must keep their meaning."""
        upload = self.backend.upload
        self._at_least[batch.rows] += batch.query_lens - batch.draft_lens
        if not self._max_drafts:  # then the bound is the position
            self.computed = upload(self._at_least.copy())
            return
        steps = upload(batch.query_lens)
        self.computed = self.computed.index_add(0, upload(batch.rows), steps if rejected is None else steps - rejected)
        self._draft_lens[batch.rows] = 0

    def store_drafts(self, rows: Ints, drafts: Drafts) -> None:
        width = drafts.tokens.shape[1]
        self.tokens[self._draft_places(rows, width)] = drafts.tokens.to(torch.int32)
        self._draft_lens[rows] = width if drafts.lengths is None else drafts.lengths

    def pending_drafts(self) -> dict[str, list[int]]:
        """The drafts that each request would verify next. Waits for the device."""
        rows = self._rows_of(self.rows)
        drafts = self.tokens[self._draft_places(rows, self._max_drafts)].tolist()
        return {
            key: tokens[: self._draft_lens[row]] for (key, row), tokens in zip(self.rows.items(), drafts, strict=True)
        }

    def room_for_newest(self, count: int) -> Tensor:
        return torch.empty(count, 2 * self._max_drafts + 3, dtype=torch.int64)

    def export_newest(self, rows: Ints) -> Tensor:
        """For each row, on the host: its position, its number of drafts, and the tokens that a step may change."""
        index = self.backend.upload(rows[:, None])
        drafts = self.backend.upload(self._draft_lens[rows, None])
        return torch.cat([self.computed[index], drafts, self.tokens[index, self._around_newest(index)]], dim=1).cpu()

    def import_newest(self, rows: Ints, newest: Tensor) -> None:
        index, data = self.backend.upload(rows[:, None]), self.backend.upload(newest.numpy())
        self.computed[index] = data[:, :1]
        self._draft_lens[rows] = newest[:, 1].numpy()
        self.tokens[index, self._around_newest(index)] = data[:, 2:].int()

    def _around_newest(self, index: Tensor) -> Tensor:
        reach = self.backend.upload(np.arange(-self._max_drafts, self._max_drafts + 1))
        return (self.computed[index] + reach).clamp(min=0)

    def _draft_places(self, rows: Ints, width: int) -> tuple[Tensor, Tensor]:
        index = self.backend.upload(rows[:, None])
        return index, self.computed[index] + self.backend.upload(np.arange(1, width + 1))
