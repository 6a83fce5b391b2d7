"""Collectives that a graph can replay. Every rank of the group passes a tensor of the same shape."""

import torch
import torch.distributed as dist
from torch import Tensor

from runner_graph.host import call_on_host
from runner_strategies import Group

# torch has renamed these since the oldest version that we run on.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(x: Tensor, group: Group) -> Tensor:
    """Returns every rank's `x`, stacked in the order of the ranks: [...] -> [ranks, ...]."""
    if group.size == 1:
        return x[None]
    if group.communicator:
        return group.communicator.all_gather(x[None].contiguous(), 0)
    out = torch.empty((group.size, *x.shape), dtype=x.dtype, device=x.device)
    call_on_host(_all_gather, out.view(-1), x.contiguous().view(-1), group.device)
    return out


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Returns the sum of every rank's `x`. It may overwrite `x`."""
    if group.size == 1:
        return x
    x = x.contiguous()
    if group.communicator:
        return group.communicator.all_reduce(x)
    call_on_host(dist.all_reduce, x, dist.ReduceOp.SUM, group.device)
    return x


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """Returns, on rank `r`, the sum of every rank's `x[r]`: [ranks, ...] -> [...]."""
    if group.size == 1:
        return x[0]
    if group.communicator:
        return group.communicator.reduce_scatter(x, 0)[0]
    out = torch.empty(x.shape[1:], dtype=x.dtype, device=x.device)
    call_on_host(_reduce_scatter, out.view(-1), x.contiguous().view(-1), dist.ReduceOp.SUM, group.device)
    return out


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Sends `x[r]` to rank `r`. Row `r` of the result is what rank `r` sent here: [ranks, ...] -> [ranks, ...]."""
    if group.size == 1:
        return x
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    call_on_host(dist.all_to_all_single, out, x.contiguous(), None, None, group.device)
    return out
