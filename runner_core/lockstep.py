"""Ranks that compute different tokens but meet in collectives must run the same passes, at the same size."""

import torch
import torch.distributed as dist
from attrs import astuple, frozen

from runner_graph import Shape
from runner_strategies import Batch, Ranks


@frozen
class PassSize:
    """What a pass must hold. The default asks for no pass."""

    tokens: int = 0
    requests: int = 0
    prefill: int = 0  # requests
    longest: int = 0  # request, in tokens

    @classmethod
    def of(cls, batch: Batch) -> "PassSize":
        requests, longest = len(batch.rows), max((batch.positions_bound + batch.query_lens).tolist(), default=1)
        return cls(max(batch.num_tokens, 1), max(requests, 1), requests - batch.num_decodes, longest)

    @property
    def shape(self) -> Shape:
        return Shape(self.tokens, self.requests, self.prefill > 0)


def agree(own: PassSize, ranks: Ranks) -> PassSize:
    """The most that any of those ranks asks for."""
    group = ranks.experts if ranks.data.size > 1 else ranks.prefill_context
    if group.size == 1:
        return own
    numbers = torch.tensor(astuple(own))
    dist.all_reduce(numbers, dist.ReduceOp.MAX, group.host)
    return PassSize(*numbers.tolist())
