"""Collectives that are started now and waited for later, so that other work can lie between.

On an accelerator they are queued on the current stream at once. What is to overlap goes on a second stream there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner_graph.collectives import all_gather, all_gather_into, all_to_all
from runner_graph.host import call_on_host
from runner_strategies import Group, Pending

Wait = Callable[[], object]


def _in_background(start: Callable[..., Wait], *arguments: Any) -> Wait:
    """For torch's collectives on the host. In a graph, the start and the wait are two nodes."""
    started: list[Wait] = []
    call_on_host(lambda *given: started.append(start(*given)), *arguments)
    # The result holds the arguments, or a graph would reuse their memory while they travel.
    return partial(lambda _: call_on_host(lambda: started.pop()()), arguments)


def _after(waits: Sequence[Wait], result: Callable[[], Any]) -> Pending[Any]:
    def finish() -> Any:
        for wait in waits:
            wait()
        return result()

    return Pending(finish)


def _start_gather(out: Tensor, x: Tensor, group: Group) -> Wait:
    work: Any = all_gather_into(out.view(-1), x, group.device, async_op=True)
    return partial(work.wait)


def _unjoined(gathered: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Splits [ranks, bytes] into a [ranks, ...] for each of the tensors that travelled together."""
    parts = gathered.split([x.nbytes for x in tensors], dim=1)
    return [part.contiguous().view(-1).view(x.dtype).view(-1, *x.shape) for part, x in zip(parts, tensors, strict=True)]


def start_all_gather(tensors: Sequence[Tensor], group: Group) -> Pending[list[Tensor]]:
    """Starts an `all_gather` of each tensor. Without a transport they travel as one, since collectives are costly."""
    if group.size == 1:
        return Pending(lambda: [x[None] for x in tensors])
    if transport := group.transport:
        outs = [x.new_empty(group.size, *x.shape) for x in tensors]
        waits = [transport.exchange(out, x.contiguous()[None]) for out, x in zip(outs, tensors, strict=True)]
        return _after(waits, lambda: outs)
    joined = torch.cat([x.reshape(-1).contiguous().view(torch.int8) for x in tensors])
    if not joined.is_cpu:
        return _after([], partial(_unjoined, all_gather(joined, group), tensors))
    gathered = joined.new_empty(group.size, len(joined))
    return _after([_in_background(_start_gather, gathered, joined, group)], partial(_unjoined, gathered, tensors))


def _start_rows(out: Tensor, x: Tensor, counts: Tensor, arriving: Tensor, group: Group) -> Wait:
    sizes, arriving_sizes = counts.tolist(), arriving.tolist()
    sent = torch.cat([part[:size] for part, size in zip(x, sizes, strict=True)])
    received = x.new_empty(sum(arriving_sizes), *x.shape[2:])
    work: Any = dist.all_to_all_single(received, sent, arriving_sizes, sizes, group.device, async_op=True)

    def wait() -> None:
        work.wait()
        for part, rows in zip(out, received.split(arriving_sizes), strict=True):
            part[: len(rows)] = rows

    return wait


def start_all_to_all_rows(
    tensors: Sequence[Tensor], counts: Tensor, group: Group, arriving: Tensor | None = None
) -> Pending[tuple[list[Tensor], Tensor]]:
    """Starts an `all_to_all` of each [ranks, capacity, width] tensor, in which rank `r` gets only `counts[r]` rows.

    The result is the tensors that arrived, and how many rows came from each rank. The other rows hold anything.
    Pass those numbers as `arriving` if they are known. Without a transport, the tensors must be the host's.
    """
    if group.size == 1:
        return Pending(lambda: (list(tensors), counts))
    outs = [torch.empty_like(x) for x in tensors]
    pairs = zip(outs, tensors, strict=True)
    if transport := group.transport:
        waits: list[Wait] = []
        if arriving is None:
            waits.append(transport.exchange(arriving := torch.empty_like(counts), counts))
        waits += [transport.exchange(out, x, counts=(counts, arriving)) for out, x in pairs]
    else:
        arriving = all_to_all(counts, group) if arriving is None else arriving
        waits = [_in_background(_start_rows, out, x, counts, arriving, group) for out, x in pairs]
    return _after(waits, lambda: (outs, arriving))
