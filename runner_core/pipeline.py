"""What passes between pipeline stages: hidden states forward, and new tokens back from the last stage."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from attrs import evolve, frozen
from torch import Tensor

from runner_core.state import RequestState
from runner_strategies import Batch, Group, Ints


@frozen(eq=False)
class _Transfer:
    work: Any
    tensor: Tensor
    request_ids: Collection[str]
    rows: Ints


class Pipeline:
    """A stage waits for a step's tokens only when one of its requests comes up again, so the stages overlap."""

    def __init__(self, group: Group, state: RequestState, hidden_input: Tensor | None) -> None:
        self.is_last = group.is_last
        self._group = group
        self._state = state
        self._hidden_input = hidden_input
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._expected: deque[_Transfer] = deque()

    def receive_hidden(self, batch: Batch) -> Batch:
        if self._hidden_input is None:
            return batch
        hidden = self._hidden_input.new_empty(batch.num_tokens, self._hidden_input.shape[1])
        dist.recv(hidden, group=self._group.device, group_src=self._group.rank - 1)
        return evolve(batch, hidden=hidden)

    def send_hidden(self, hidden: Tensor) -> None:
        hidden = hidden.clone()  # the next pass reuses a graph's memory
        self._keep(dist.isend(hidden, group=self._group.device, group_dst=self._group.rank + 1), hidden)

    def send_tokens(self, batch: Batch) -> None:
        """On the last stage, after drafting."""
        if self._group.size > 1 and batch.samples.any():
            newest = self._state.export_newest(batch.rows[batch.samples])
            self._keep(self._broadcast(newest), newest)

    def expect_tokens(self, batch: Batch) -> None:
        if len((sampling := batch.take(batch.samples.nonzero()[0])).rows):
            newest = self._state.room_for_newest(len(sampling.rows))
            self._expected.append(_Transfer(self._broadcast(newest), newest, set(sampling.request_ids), sampling.rows))

    def catch_up(self, request_ids: Collection[str]) -> None:
        """Takes in the last stage's tokens for these requests, and for all steps before theirs."""
        while any(request_id in transfer.request_ids for transfer in self._expected for request_id in request_ids):
            transfer = self._expected.popleft()
            transfer.work.wait()
            self._state.import_newest(transfer.rows, transfer.tensor)

    def _broadcast(self, newest: Tensor) -> Any:
        return dist.broadcast(newest, group=self._group.host, async_op=True, group_src=self._group.size - 1)

    def _keep(self, work: Any, tensor: Tensor) -> None:
        """A tensor must outlive its sending."""
        self._sending.append((work, tensor))
        if len(self._sending) > self._group.size:
            self._sending.popleft()[0].wait()
