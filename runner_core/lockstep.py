"""Keeps ranks in step. Ranks that compute different tokens but share collectives must pad to the same size."""

from operator import add

import torch
import torch.distributed as dist
from attrs import astuple, define

from runner_graph import Shape, all_gather
from runner_strategies import Backend, Batch, Ranks


@define
class PassSize:
    """The size that a forward pass needs. All zeros means that this rank needs no pass."""

    tokens: int = 0
    requests: int = 0
    prefill: int = 0  # the number of requests that are not decoding
    longest: int = 0  # an upper bound on the longest sequence, in tokens
    index: int = 0  # which of a model's passes it is; a draft model may have several

    @classmethod
    def of(cls, batch: Batch, index: int = 0) -> "PassSize":
        if not (lens := batch.query_lens.tolist()):
            return cls(tokens=1, requests=1, longest=1, index=index)
        longest = max(map(add, batch.positions_bound.tolist(), lens))
        return cls(sum(lens) or 1, len(lens), len(lens) - batch.num_decodes, longest, index)

    @property
    def shape(self) -> Shape:
        return Shape(self.tokens, self.requests, self.prefill > 0)


def agree(local: PassSize, ranks: Ranks, backend: Backend) -> PassSize:
    """Returns the maximum of each field over the ranks that must run this pass together. It is a collective."""
    group = ranks.experts if ranks.data.size > 1 else ranks.prefill_context
    if group.size == 1:
        return local
    numbers = torch.tensor(astuple(local))
    if group.transport and backend.shares_host_memory:
        return PassSize(*map(max, *all_gather(numbers, group).tolist()))
    dist.all_reduce(numbers, dist.ReduceOp.MAX, group.host)
    return PassSize(*numbers.tolist())
