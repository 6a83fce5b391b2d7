"""The `routed_experts` plugin. It notes each layer's choice, and vLLM's connector stores and returns that."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner_graph import all_gather
from runner_strategies import Backend, Dispatcher, EngineTraits, ExpertSite, Pending, Plugin, hookimpl


class RoutedExperts(Plugin):
    """Returns the experts that each token chose in each layer, which a trainer replays."""

    role = "feature"
    vllm_adapter = "runner_plugins.training.routed_experts.vllm_adapter"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self.recorders: dict[str, Callable[[Tensor], None]] = {}  # by the target's layer; the adapter sets them
        self._tokens = 0  # of the present pass, if it is the target's

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "routed_experts"

    @hookimpl
    def model_inputs(self, token_ids: Tensor, is_draft: bool) -> None:
        self._tokens = 0 if is_draft else len(token_ids)

    @hookimpl(trylast=True)  # so that it sees experts, and not the slots into which a balancer turns them
    def dispatch_experts(self, site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher:
        def dispatch(x: Tensor, weights: Tensor, ids: Tensor) -> Pending[Tensor]:
            if self._tokens and (record := self.recorders.get(site.name)):
                is_share = len(ids) < self._tokens  # under sequence parallelism
                whole = all_gather(ids, self.ranks.tensor).flatten(0, 1) if is_share else ids
                record(whole[: min(self._tokens, self.engine.max_tokens)])
            return dispatcher(x, weights, ids)

        return dispatch
