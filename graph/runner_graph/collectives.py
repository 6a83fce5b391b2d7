"""Collectives that a graph can replay. Every rank of the group passes a tensor of the same shape."""

import torch
import torch.distributed as dist
from torch import Tensor

from runner_graph.host import call_on_host
from runner_strategies import Group

# torch has renamed these since the oldest version that we run on.
all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

SUMMED_BY_TRANSPORTS = torch.float32, torch.bfloat16, torch.float16
LARGE_SUM_BYTES = 64 << 10


def all_gather(x: Tensor, group: Group) -> Tensor:
    """Returns every rank's `x`, stacked in the order of the ranks: [...] -> [ranks, ...]."""
    if group.size == 1:
        return x[None]
    if group.communicator and not group.transport:
        return group.communicator.all_gather(x[None].contiguous(), 0)
    out = x.new_empty((group.size, *x.shape))
    if group.transport:
        group.transport.exchange(out, x.contiguous()[None])()
    else:
        call_on_host(all_gather_into, out.view(-1), x.contiguous().view(-1), group.device)
    return out


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Returns the sum of every rank's `x`. It may overwrite `x`."""
    if group.size == 1:
        return x
    x = x.contiguous()
    if group.transport and x.dtype in SUMMED_BY_TRANSPORTS:
        # In one step, each rank reads the whole tensor from every other. In two, it reads twice its size in all.
        if group.size > 2 and x.nbytes > LARGE_SUM_BYTES and x.numel() % group.size == 0:
            return all_gather(reduce_scatter(x.view(group.size, -1), group), group).view(x.shape)
        group.transport.exchange(x[None], x[None], summed=True)()
    elif group.communicator:
        return group.communicator.all_reduce(x)
    else:
        call_on_host(dist.all_reduce, x, dist.ReduceOp.SUM, group.device)
    return x


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """Returns, on rank `r`, the sum of every rank's `x[r]`: [ranks, ...] -> [...]."""
    if group.size == 1:
        return x[0]
    if group.communicator and not group.transport:
        return group.communicator.reduce_scatter(x, 0)[0]
    out = x.new_empty(x.shape[1:])
    if group.transport and x.dtype in SUMMED_BY_TRANSPORTS:
        group.transport.exchange(out[None], x.contiguous(), summed=True)()
    else:
        call_on_host(reduce_scatter_into, out.view(-1), x.contiguous().view(-1), dist.ReduceOp.SUM, group.device)
    return out


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Sends `x[r]` to rank `r`. Row `r` of the result is what rank `r` sent here: [ranks, ...] -> [ranks, ...]."""
    if group.size == 1:
        return x
    out = x.new_empty(x.shape)
    if group.transport:
        group.transport.exchange(out, x.contiguous())()
    else:
        call_on_host(dist.all_to_all_single, out, x.contiguous(), None, None, group.device)
    return out
