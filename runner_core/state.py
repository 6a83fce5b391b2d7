"""The state of requests that lasts between steps. A request keeps its row until it finishes or is preempted."""

from collections.abc import Iterable

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from runner_core.block_table import BlockTable
from runner_core.schedule import BlockIds, NewRequest, Progress, Schedule
from runner_core.token_table import TokenTable
from runner_strategies import Backend, Batch, Drafts, EngineTraits, Ints, Lengths


@frozen(eq=False)
class _Layout:
    """The arrays of a batch that stay the same while its requests decode."""

    request_ids: list[str]
    tokens: list[int]
    rows: Ints
    query_lens: Ints
    prefill_lens: Ints
    zeros: Ints


class RequestState:
    """Each running request's tokens, drafts, position and cache blocks, by row.

    Tokens, drafts and positions stay on the device, so a step never waits for the one before it. `computed[row]` is
    vLLM's `num_computed_tokens`, which is also the position of the request's newest token. Its drafts follow that
    token. `overlapped` means async scheduling.
    """

    def __init__(self, engine: EngineTraits, backend: Backend, *, overlapped: bool) -> None:
        self.backend = backend
        self.padding_row = engine.max_requests  # an extra row for padding, which reads position 0 and has no block
        self.rows: dict[str, int] = {}
        self.tables: list[BlockTable] = []  # one for each KV cache group
        self._free = list(reversed(range(engine.max_requests)))
        self.max_drafts = engine.max_drafts
        self.is_always_exact = not (overlapped and engine.max_drafts)  # whether the host knows every position
        self._margin = 2 * engine.max_drafts + 2  # a step writes tokens and drafts this far beyond what it computes
        self.longest = engine.max_model_len + self._margin  # the longest sequence that any pass can have

        size = engine.max_requests + 1
        self.tokens = TokenTable(backend, size)
        self.tokens.reserve(self.padding_row, self._margin)
        self._computed: Tensor | None = None
        # The host's bounds on `computed`. The upper one is the scheduler's count, which assumes that drafts in flight
        # are accepted. The lower one counts a draft only once the host has heard that it was accepted.
        self._computed_upper = np.zeros(size, dtype=np.int64)
        self._computed_lower = np.zeros(size, dtype=np.int64)
        self._unsettled_steps = np.zeros(size, dtype=np.int64)  # with drafts whose fate the host has not heard
        self._prefill_lens = np.zeros(size, dtype=np.int64)
        self._draft_lens = np.zeros(size, dtype=np.int64)
        # A decode step reads and writes these in plain Python, for the reason that `input_buffers.py` gives.
        self._upper, self._lower = self._computed_upper.data, self._computed_lower.data
        # Without drafts the scheduler's count is exact. A device that can read it in place needs no upload.
        is_shared = backend.shares_host_memory and not engine.max_drafts
        self._shared_anchors = torch.from_numpy(self._computed_upper) if is_shared else None
        self._layout: _Layout | None = None  # of the last batch

    @property
    def computed(self) -> Tensor:
        """[rows] Without drafts the host's lower bound is exact, so it is uploaded after each change."""
        if self._computed is None:
            self._computed = self.backend.upload(self._computed_lower.copy())
        return self._computed

    def _set_computed(self, row: int, position: int) -> None:
        self._computed_lower[row], self._unsettled_steps[row] = position, 0
        if not self.max_drafts:
            self._computed = None
        else:  # assigning a number to an element would copy it from the host, and wait for the device
            self.computed[row : row + 1].fill_(position)

    def add(self, request: NewRequest) -> int:
        """Stores a new or resumed request in a free row, and returns the row."""
        row = self.rows[request.request_id] = self._free.pop()
        self._layout = None
        self.tokens.reserve(row, len(request.tokens) + self._margin)
        self.tokens[row, : len(request.tokens)] = self.backend.upload(np.array(request.tokens, dtype=np.int32))
        self._computed_upper[row] = request.computed
        self._set_computed(row, request.computed)
        self._prefill_lens[row] = len(request.tokens)
        self._draft_lens[row] = 0
        for table in self.tables:
            table.clear(row)
        self._append_blocks(row, request.blocks)
        return row

    def remove(self, request_id: str) -> int | None:
        """Frees the request's row and returns it. Returns None if the request had no row."""
        if (row := self.rows.pop(request_id, None)) is not None:
            self._free.append(row)
            self.tokens.release(row)
        return row

    def update(self, progress: Progress) -> list[int]:
        """Applies the scheduler's positions and new blocks to the running requests.

        Returns the indices, in `progress`, of the requests that were rewound. A request is rewound when the scheduler's
        position is below the lower bound, so that rejected drafts cannot explain it.
        """
        rewound = []
        for index, request_id in enumerate(progress.request_ids):
            row = self.rows[request_id]
            self._upper[row] = computed = progress.computed[index]
            if (blocks := progress.new_blocks[index]) is not None:
                self._append_blocks(row, blocks)
            if computed < self._lower[row]:
                self._set_computed(row, computed)
                self._draft_lens[row] = 0
                rewound.append(index)
        return rewound

    def _rows_of(self, request_ids: Iterable[str]) -> Ints:
        return np.fromiter(map(self.rows.__getitem__, request_ids), np.int64)

    def _append_blocks(self, row: int, groups: BlockIds) -> None:
        for table, blocks in zip(self.tables, groups, strict=True):
            table.append(row, blocks)
        # No step computes beyond its blocks. One state's block may stand for the longest text, so it counts last.
        bounding = [table for table in self.tables if not table.holds_states] or self.tables
        room = max((table.positions(row) for table in bounding), default=0)
        self.tokens.reserve(row, min(room + self._margin, self.longest + self._margin))

    def batch(self, schedule: Schedule, num_decodes: int = 0) -> Batch:
        """Describes the scheduled tokens as a batch, in the scheduler's order.

        The scheduler may reserve more draft tokens than the proposer gave. The query is then shortened.
        """
        ids, tokens, layout = [*schedule.tokens], [*schedule.tokens.values()], self._layout
        if layout is None or layout.request_ids != ids or layout.tokens != tokens:
            rows, lens = self._rows_of(ids), np.array(tokens, dtype=np.int64)
            self._layout = layout = _Layout(ids[:], tokens, rows, lens, self._prefill_lens[rows], np.zeros_like(rows))
        rows, query_lens, draft_lens = layout.rows, layout.query_lens, layout.zeros
        if schedule.draft_room:
            scheduled_drafts = np.array([schedule.draft_room.get(request_id, 0) for request_id in ids], dtype=np.int64)
            draft_lens = np.minimum(scheduled_drafts, self._draft_lens[rows])
            query_lens = query_lens + draft_lens - scheduled_drafts
        # While a proposer is idle, the lower bound is the position itself. That spares the step work on the device.
        is_settled = not self.is_always_exact and len(rows) > 0 and not self._unsettled_steps[rows].any()
        return Batch(
            request_ids=ids,
            rows=rows,
            query_lens=query_lens,
            draft_lens=draft_lens,
            prefill_lens=layout.prefill_lens,
            anchors=self.computed if self._shared_anchors is None else self._shared_anchors,
            offsets=layout.zeros,
            positions_bound=(self._computed_lower if is_settled else self._computed_upper)[rows],
            exact=self.is_always_exact or is_settled,
            num_decodes=num_decodes,
        )

    def cells(self, rows: Ints, positions: Lengths, shift: int = 0) -> Tensor:
        """Returns the token table's flat indices of `positions + shift` in `rows`, for `read` and `write`."""
        if positions.known is None:
            return self.backend.upload(self.tokens.cells_of(rows, shift)) + positions.device
        return self.backend.upload(self.tokens.cells_of(rows, positions.known + shift))

    def ids_at(self, rows: Ints, positions: Lengths, shift: int) -> Tensor:
        """Returns the token ids at `positions + shift` in `rows`, as int64 on the device."""
        if (on_host := self.tokens.on_host) is None or positions.known is None:
            return self.read(self.cells(rows, positions, shift)).long()
        return self.backend.upload(on_host[self.tokens.cells_of(rows, positions.known + shift)].astype(np.int64))

    def read(self, cells: Tensor) -> Tensor:
        return self.tokens.cells.index_select(0, cells)

    def write(self, cells: Tensor, tokens: Tensor) -> None:
        self.tokens.cells.scatter_(0, cells, tokens.int())

    def advance(self, batch: Batch, rejected: Tensor | None) -> None:
        """Moves each request past its query, less its `rejected` drafts.

        `computed` is replaced and not changed in place, because the batch still uses the old tensor as its anchors.
        """
        if not self.max_drafts:
            lens, self._computed = batch.query_lens.tolist(), None
            for index, row in enumerate(batch.rows.tolist()):
                self._lower[row] += lens[index]
            return
        before = self.computed
        self._computed_lower[batch.rows] += batch.query_lens - batch.draft_lens
        rows, steps = self.backend.upload_all(batch.rows, batch.query_lens)
        # Not `index_add`, which some devices run slowly for int64.
        after = before.index_select(0, rows) + (steps if rejected is None else steps - rejected)
        self._computed = before.index_copy(0, rows, after)
        self._draft_lens[batch.rows] = 0
        self._unsettled_steps[batch.rows] += batch.draft_lens > 0

    def settle(self, batch: Batch, accepted: Ints) -> None:
        """Takes the number of drafts that each request accepted in the step before the latest.

        It skips a row that has been reset since, as the latest step cannot have had drafts for that.
        """
        is_awaited = (batch.draft_lens > 0) & (self._unsettled_steps[batch.rows] > 0)
        self._computed_lower[batch.rows] += accepted * is_awaited
        self._unsettled_steps[batch.rows] -= is_awaited

    def store_drafts(self, rows: Ints, drafts: Drafts) -> None:
        """Writes each row's drafts after its newest token."""
        width = drafts.tokens.shape[1]
        self.tokens[self._draft_index(rows, width)] = drafts.tokens.to(torch.int32)
        self._draft_lens[rows] = width if drafts.lengths is None else drafts.lengths

    def pending_drafts(self) -> dict[str, list[int]]:
        """Returns the drafts that each request would verify next. Waits for the device."""
        rows = self._rows_of(self.rows)
        drafts = self.tokens[self._draft_index(rows, self.max_drafts)].tolist()
        return {
            key: tokens[: self._draft_lens[row]] for (key, row), tokens in zip(self.rows.items(), drafts, strict=True)
        }

    def empty_newest(self, count: int) -> Tensor:
        """Returns a buffer that can receive the result of `export_newest` for `count` rows."""
        return torch.empty(count, 2 * self.max_drafts + 3, dtype=torch.int64)

    def export_newest(self, rows: Ints) -> Tensor:
        """Packs what a step has changed into one host tensor, for the earlier pipeline stages.

        Each row holds the request's position, its number of drafts, and the tokens around that position.
        """
        index = self.backend.upload(rows[:, None])
        drafts = self.backend.upload(self._draft_lens[rows, None])
        tokens = self.tokens[index, self._positions_around_newest(index)]
        return torch.cat([self.computed[index], drafts, tokens], dim=1).cpu()

    def import_newest(self, rows: Ints, newest: Tensor) -> None:
        """Applies what the last pipeline stage packed with `export_newest`."""
        index, data = self.backend.upload(rows[:, None]), self.backend.upload(newest.numpy())
        self.computed.index_copy_(0, index[:, 0], data[:, 0])
        self._draft_lens[rows] = newest[:, 1].numpy()
        self.tokens[index, self._positions_around_newest(index)] = data[:, 2:].int()

    def _positions_around_newest(self, index: Tensor) -> Tensor:
        """Returns the positions that a step may write: accepted drafts, the newest token, and the next drafts."""
        distances = self.backend.upload(np.arange(-self.max_drafts, self.max_drafts + 1))
        return (self.computed[index] + distances).clamp(min=0)

    def _draft_index(self, rows: Ints, width: int) -> tuple[Tensor, Tensor]:
        """Returns the token table's index of the `width` positions after each row's newest token."""
        index, distances = self.backend.upload_all(rows[:, None], np.arange(1, width + 1))
        return index, self.computed[index] + distances
