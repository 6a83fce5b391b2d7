"""M-RoPE: a token has a position in time, height and width, and each pair of lanes rotates by one of the three.

Before each pass, the angles of its tokens are gathered into a small table. The layers then apply ordinary rope with
that table and the tokens' indices, so they need no kernel of their own, and cache positions stay as they are.
"""

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_plugins.layers.modules import BackendRotary
from runner_strategies import Backend, Batch, EngineTraits, Ints, Rotary, starts_of

AXES = 3


def axis_of_each_pair(sections: list[int], interleaved: bool) -> Ints:
    """`sections` counts the pairs of each axis. Interleaved, the axes take turns, and time also gets what is left."""
    if not interleaved:
        return np.arange(AXES).repeat(sections)
    turn, axis = np.divmod(np.arange(sum(sections)), AXES)
    axes: Ints = np.where(turn < np.array(sections)[axis], axis, 0)
    return axes


@frozen(eq=False)
class _Table:
    by_position: Tensor
    axes: Tensor  # of each column
    by_token: Tensor  # graphs read it at its address


class PassRotary(BackendRotary):
    """Rope with a table that has a row for each token of the pass."""

    def __init__(self, backend: Backend, rotary: Rotary, head_size: int) -> None:
        super().__init__(backend, rotary, head_size)
        self._indices = torch.arange(len(rotary.table), device=backend.device)

    def forward(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return super().forward(self._indices[: positions.shape[-1]], query, key)


class RopePositions:
    def __init__(self, engine: EngineTraits, backend: Backend) -> None:
        # By request id, [tokens + 1, 3]: each rope position less the cache position. The last row holds from there on.
        self.shifts: dict[str, Ints] = {}
        self.tables: list[_Table] = []
        self._backend, self._most_tokens = backend, engine.most_pass_tokens

    def add_request(self, request_id: str, positions: Ints, later_shift: int) -> None:
        """`positions` is [3, tokens]."""
        shifts = positions.T - np.arange(positions.shape[1])[:, None]
        self.shifts[request_id] = np.append(shifts, [[later_shift] * AXES], axis=0)

    def layer(self, rotary: Rotary, head_size: int, pair_axes: Ints) -> PassRotary:
        by_token = torch.zeros(
            self._most_tokens, rotary.table.shape[1], dtype=rotary.table.dtype, device=self._backend.device
        )
        self.tables.append(_Table(rotary.table, self._backend.upload(np.tile(pair_axes, 2)), by_token))
        return PassRotary(self._backend, evolve(rotary, table=by_token), head_size)

    def begin_pass(self, batch: Batch, positions: Tensor) -> None:
        """The host may overestimate a position while drafts are in flight, but after the prompt all shift alike."""
        if not (self.tables and batch.request_ids):
            return
        shifts, starts = np.zeros((len(positions), AXES), dtype=np.int64), starts_of(batch.query_lens)
        for index, request_id in enumerate(batch.request_ids):
            if (own := self.shifts.get(request_id)) is not None:
                wanted = batch.positions_bound[index] + np.arange(batch.query_lens[index])
                shifts[starts[index] : starts[index + 1]] = own.take(wanted, axis=0, mode="clip")
        by_axis = positions[:, None] + self._backend.upload(shifts)
        for table in self.tables:
            rows = by_axis.index_select(1, table.axes).clamp_(0, len(table.by_position) - 1)
            torch.gather(table.by_position, 0, rows, out=table.by_token[: len(rows)])
