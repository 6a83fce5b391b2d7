"""How tokens reach experts that are spread over ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from attrs import frozen
from torch import Tensor

from runner_strategies.lengths import Ints
from runner_strategies.operands import ExpertMLP
from runner_strategies.operations import Operations
from runner_strategies.pending import Pending
from runner_strategies.ranks import Group
from runner_strategies.weights import AnyWeight

Dispatcher = Callable[[Tensor, Tensor, Tensor], Pending[Tensor]]
"""Starts to send [T, size] tokens to the slots that they chose, given [T, top_k] weights and slots.

Its result is each token's weighted sum of experts, or this rank's term of that if tensor ranks have the same tokens.
A slot of -1 adds nothing. All ranks call it with the same T.
"""


@frozen(eq=False, kw_only=True)
class ExpertSite:
    """One layer of routed experts, on this rank.

    A slot is the place of one expert's weights on some rank. Slots have the numbers of their experts, unless a plugin
    has answered `expert_slots`.
    """

    name: str
    """The layer's name in the model."""
    experts: int
    """The number of experts that the router chooses from."""
    top_k: int
    """The number of experts that each token chooses."""
    groups: int = 1
    """The number of equal groups that the experts form for the router."""
    gate_up: AnyWeight
    """The first product's matrix for each of this rank's slots."""
    down: AnyWeight
    """The same for the second product."""
    mlp: ExpertMLP | None = None
    """None for plain SwiGLU."""
    slot_ranks: Ints | None = None
    """[slots] The rank in `Ranks.experts` that has each slot. None if every rank has a slice of every expert."""
    slot_experts: Ints | None = None
    """[slots] The expert that each slot was loaded with, if a plugin has answered `expert_slots`."""
    local_slots: Tensor | None = None
    """For `Backend.map_experts`: each slot's index on this rank, or -1. It is None if `slot_ranks` is."""
    token_groups: Sequence[Group] = ()
    """The groups of several ranks along which tokens differ. A token must travel along each, to reach every rank."""
    token_share: int = 0
    """Which of the equal parts of a pass's tokens the layer gets, if tensor ranks divide them."""

    def is_linear(self, ranks: int) -> bool:
        """Whether each rank has one run of slots, all of the same length, as vendors' all-to-all kernels assume."""
        held = () if self.slot_ranks is None else self.slot_ranks
        return len(held) >= ranks and np.array_equal(held, np.arange(ranks).repeat(len(held) // ranks))

    def apply(
        self, backend: Operations, x: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None = None
    ) -> Tensor:
        """`Backend.experts` or `custom_experts` with this rank's weights. `ids` are indices on this rank."""
        operands = x, weights, ids, self.gate_up, self.down, shared
        return backend.experts(*operands) if self.mlp is None else backend.custom_experts(*operands, self.mlp)


class DeviceAllToAll(Protocol):
    """A device's own dispatch, experts and combine for one layer, over all the ranks that hold its experts."""

    def takes(self, tokens: int) -> bool:
        """Whether it can run a pass with this many tokens on each rank. All ranks must answer alike."""

    def __call__(self, x: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        """As a `Dispatcher`, but it returns the result itself. Only padding has slots of -1, and it comes last."""
