"""Which block holds each request's recurrent state, and where a pass leaves the next ones.

The scheduler gives a request a column of blocks for every `block_size` positions, and one more for each draft. It
expects the state after position `p` in column `p // block_size`, and may cache it there if `p` ends a block.

A step with drafts cannot know yet which token will be the last that is kept. So it stores the state after its newest
token and after each draft, in that column and the next ones. We call those tokens its *window*. The next step starts
from the state of the last accepted one, and no state is ever copied.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from runner_core.gather import padded
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, Sequences, StateSlots

Numbers = Any  # a NumPy array if the host knows the positions, and otherwise a tensor of int32


def column_of(start: Numbers, drafts: Numbers, index: Numbers, block_size: int) -> Numbers:
    """The column for token `index` of a window that begins at position `start`.

    The tokens are rotated over the window's columns, so that one that ends a block gets that block's own column.
    """
    first, width = start // block_size, drafts + 1
    block_end = (first + 1) * block_size - 1 - start
    return first + (index + width - block_end * (block_end < width)) % width


class StatePlanner:
    """Makes the `StateSlots` of a model's passes. It remembers each row's last window, so it must see a step once."""

    def __init__(self, state: RequestState, pages: Mapping[int, Mapping[str, Tensor]]) -> None:
        """`pages` has each layer's, for each cache group that holds states."""
        self._state = state
        self._pages = pages
        self._tables = {group: state.tables[group] for group in pages}
        self._planned: dict[int, StateSlots] = {}
        self._last_drafts = np.zeros(state.padding_row + 1, dtype=np.int64)
        self._last_starts = np.zeros(state.padding_row + 1, dtype=np.int64)
        self._last_starts_on_device = self._upload(self._last_starts)

    def with_slots(
        self, batch: Batch, by_group: Mapping[int, Sequences], captured: bool, longest: int
    ) -> dict[int, Sequences]:
        """The sequences of the groups that hold states, with their `states`. No request is longer than `longest`."""
        self._planned = self._plan(batch, by_group[min(self._tables)], captured, longest)
        return {group: evolve(by_group[group], states=slots) for group, slots in self._planned.items()}

    def snapshot(self) -> Callable[[], None]:
        """Copies the states that the planned pass starts from. The result puts them back, to run that pass again."""
        sources = {group: slots.sources.clamp(min=0).long() for group, slots in self._planned.items()}
        saved = [(pages, ids, pages[ids]) for group, ids in sources.items() for pages in self._pages[group].values()]

        def restore() -> None:
            for pages, ids, states in saved:
                pages[ids] = states

        return restore

    def _plan(self, batch: Batch, sequences: Sequences, captured: bool, longest: int) -> dict[int, StateSlots]:
        requests, tokens = len(sequences.block_table), len(sequences.slots)
        rows = padded(batch.rows, requests, self._state.padding_row)
        lens, drafts = padded(batch.query_lens, requests, 0), padded(batch.draft_lens, requests, 0)
        # A request that is still in its prompt has had no drafts, whatever its row's last user had.
        last_drafts = padded(self._last_drafts[batch.rows] * (batch.positions_bound >= batch.prefill_lens), requests, 0)
        self._last_drafts[rows] = drafts

        # Not `batch.exact`, which may change between steps: the last window's start must be where this step looks.
        on_host = self._state.is_always_exact
        put: Any = np.asarray if on_host else self._upload
        ends: Numbers = sequences.kv_lens.known if on_host else sequences.kv_lens.device.int()
        starts, before = ends - put(drafts + 1), ends - put(lens + 1)
        accepted = (before - self._replace_last_starts(rows, starts)) * put(np.sign(last_drafts))
        source = before - accepted, put(last_drafts), accepted

        owners = padded(np.arange(requests).repeat(lens), tokens, 0)
        index = padded(np.arange(batch.num_tokens) - (lens.cumsum() - drafts - 1).repeat(lens), tokens, -1)
        target = starts[put(owners)], put(drafts[owners]), put(index.clip(0))

        forms = _forms(batch, sequences, captured)
        found, has_source, has_target = {}, before >= 0, put((index >= 0).astype(np.int64))
        sizes = {table.block_size for table in self._tables.values()}
        columns = {size: (column_of(*source, size), column_of(*target, size)) for size in sizes}
        for group, table in self._tables.items():
            width = -(-longest // table.block_size) + self._state.max_drafts
            cells = put(np.append(np.int32(-1), table.columns(width)[rows]))  # cell 0 stands for no block
            read, written = columns[table.block_size]
            sources = cells[(put(1 + np.arange(requests) * width) + read) * has_source]
            targets = cells[(put(1 + owners * width) + written) * has_target]
            if on_host:
                sources, targets = self._state.backend.upload_all(sources, targets)
            found[group] = StateSlots(sequences.query_starts, sources, targets, *forms)
        return found

    def _upload(self, values: Ints) -> Numbers:
        return self._state.backend.upload(values.astype(np.int32))  # some devices divide int64 slowly

    def _replace_last_starts(self, rows: Ints, starts: Numbers) -> Numbers:
        """Notes where each row's window starts, and returns where its last one did."""
        on_host = isinstance(starts, np.ndarray)
        table: Numbers = self._last_starts if on_host else self._last_starts_on_device
        index: Numbers = rows if on_host else self._state.backend.upload(rows)
        last, table[index] = table[index], starts
        return last


def starts_a_prompt(batch: Batch, requests: int | None = None) -> bool:
    """Whether one of the first `requests` requests has no state yet."""
    return not batch.positions_bound[:requests].all()


def _forms(batch: Batch, sequences: Sequences, captured: bool) -> tuple[range, bool]:
    """`StateSlots.prefills` and `may_be_fresh`. In a graph they must hold for every batch that it replays."""
    if captured:
        return range(0), sequences.max_query_len is None
    stepwise = max(batch.num_decodes, np.flatnonzero(batch.draft_lens).max(initial=-1) + 1)
    return range(stepwise, len(batch.rows)), starts_a_prompt(batch, stepwise)
