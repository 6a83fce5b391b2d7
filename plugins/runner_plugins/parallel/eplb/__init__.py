"""The `eplb` plugin. `layer` counts and moves one layer's experts, and the adapter has vLLM's settings and policy."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from attrs import frozen
from torch import Tensor

from runner_plugins.parallel.eplb.layer import BalancedLayer, busiest_rank_load
from runner_plugins.parallel.padding import PaddingAware
from runner_strategies import Backend, Batch, Dispatcher, EngineTraits, ExpertSite, Ints, Pending, hookimpl

# Takes each expert's load, the expert in each slot, the router's groups and the ranks. It gives each slot's new expert.
Policy = Callable[[Ints, Ints, int, int], Ints]


@frozen(kw_only=True)
class Balancing:
    """What `--eplb-config` asks for. Times count the target's passes."""

    policy: Policy
    interval: int
    window: int
    redundant: int
    draft_redundant: int | None  # None leaves the drafter's experts where they are
    moves: bool
    one_layer_at_a_time: bool


class EPLB(PaddingAware):
    """Expert-parallel load balancing: copies busy experts, and moves experts between ranks as their load changes."""

    role = "feature"
    vllm_adapter = "runner_plugins.parallel.eplb.vllm_adapter"
    balancing: Balancing  # the adapter sets it

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self._layers: list[BalancedLayer] = []
        self._passes = 0
        self._counts: Counter[str] = Counter()

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "eplb"

    @hookimpl
    def expert_slots(self, experts: int, is_draft: bool) -> int | None:
        redundant = self.balancing.draft_redundant if is_draft else self.balancing.redundant
        if redundant is None or not self.balancing.moves:
            return None
        slots = -(-(experts + redundant) // self.ranks.experts.size)
        return slots if slots > 1 else None  # with one expert on each rank, no move can help

    @hookimpl
    def dispatch_experts(self, site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher | None:
        if site.slot_experts is None:
            return None
        intervals = -(-self.balancing.window // self.balancing.interval)
        self._layers.append(layer := BalancedLayer(site, self.backend, self.ranks.experts, intervals))

        def dispatch(x: Tensor, weights: Tensor, ids: Tensor) -> Pending[Tensor]:
            return dispatcher(x, weights, layer.choose_slots(self.without_padding(site, ids)))

        return dispatch

    @hookimpl
    def begin_pass(self, batch: Batch, is_draft: bool) -> None:
        self.note_tokens(batch.num_tokens)
        if is_draft:
            return
        interval, window = self.balancing.interval, self.balancing.window
        for index, layer in enumerate(self._layers):
            passes = self._passes - index if self.balancing.one_layer_at_a_time else self._passes
            if passes > 0 and passes % interval == 0:
                self._rebalance(layer)
            elif window < interval and (passes + window) % interval == 0:
                layer.restart_count()
        self._passes += 1

    @hookimpl
    def weights_replaced(self) -> None:
        for layer in self._layers:
            layer.start_again()

    def _rebalance(self, layer: BalancedLayer) -> None:
        group, load = self.ranks.experts, layer.take_load()
        plan: list[Any] = [None]
        if group.rank == 0:  # processors may sort equal loads differently, so only one rank plans
            plan[0] = self.balancing.policy(load, layer.slot_experts, layer.site.groups, group.size)
        dist.broadcast_object_list(plan, group=group.host, group_src=0)
        [planned] = plan
        self._counts["rebalances"] += 1
        if busiest_rank_load(load, planned, group.size) < busiest_rank_load(load, layer.slot_experts, group.size):
            self._counts["moved_experts"] += layer.move_to(planned)

    def stats(self) -> dict[str, int]:
        """The loads are those of each layer's last window, summed over the layers."""
        loads = [layer.last_rank_loads for layer in self._layers]
        return {
            "rebalances": self._counts["rebalances"],
            "moved_experts": self._counts["moved_experts"],
            "load": sum(int(by_rank.sum()) for by_rank in loads),
            "busiest_rank_load": sum(int(by_rank.max()) for by_rank in loads),
        }
