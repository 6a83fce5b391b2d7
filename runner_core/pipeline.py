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
class _PendingTokens:
    """One step's new tokens, which the last stage has yet to deliver into `tensor`."""

    work: Any
    tensor: Tensor
    request_ids: Collection[str]
    rows: Ints


class Pipeline:
    """One stage's communication with the other stages. With a single stage it does nothing.

    A stage waits for a step's tokens only when one of that step's requests comes up again, so the stages overlap.
    """

    def __init__(self, group: Group, state: RequestState, hidden_input: Tensor | None) -> None:
        self.is_last = group.is_last
        self._group = group
        self._state = state
        self._hidden_input = hidden_input
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._expected: deque[_PendingTokens] = deque()

    def receive_hidden(self, batch: Batch) -> Batch:
        """Waits for the previous stage's hidden states, and returns the batch with them."""
        if self._hidden_input is None:
            return batch
        hidden = self._hidden_input.new_empty(batch.num_tokens, self._hidden_input.shape[1])
        dist.recv(hidden, group=self._group.device, group_src=self._group.rank - 1)
        return evolve(batch, hidden=hidden)

    def send_hidden(self, hidden: Tensor) -> None:
        hidden = hidden.clone()  # the next pass reuses a graph's memory
        self._keep_until_sent(dist.isend(hidden, group=self._group.device, group_dst=self._group.rank + 1), hidden)

    def send_tokens(self, batch: Batch) -> None:
        """Broadcasts the new tokens and drafts to the earlier stages. The last stage calls it after drafting."""
        if self._group.size > 1 and batch.samples.any():
            newest = self._state.export_newest(batch.rows[batch.samples])
            self._keep_until_sent(self._broadcast(newest), newest)

    def expect_tokens(self, batch: Batch) -> None:
        """Starts to receive what `send_tokens` will broadcast for this batch, without waiting."""
        sampling = batch.take(batch.samples.nonzero()[0])
        if len(sampling.rows):
            newest = self._state.empty_newest(len(sampling.rows))
            work = self._broadcast(newest)
            self._expected.append(_PendingTokens(work, newest, set(sampling.request_ids), sampling.rows))

    def catch_up(self, request_ids: Collection[str]) -> None:
        """Waits for and applies pending tokens, oldest step first, until none are pending for these requests."""
        while any(request_id in transfer.request_ids for transfer in self._expected for request_id in request_ids):
            transfer = self._expected.popleft()
            transfer.work.wait()
            self._state.import_newest(transfer.rows, transfer.tensor)

    def _broadcast(self, newest: Tensor) -> Any:
        return dist.broadcast(newest, group=self._group.host, async_op=True, group_src=self._group.size - 1)

    def _keep_until_sent(self, work: Any, tensor: Tensor) -> None:
        """Keeps a tensor alive while it is sent. Waits for the oldest send once too many are in flight."""
        self._sending.append((work, tensor))
        if len(self._sending) > self._group.size:
            self._sending.popleft()[0].wait()
