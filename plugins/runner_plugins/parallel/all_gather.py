"""The `all_gather` plugin."""

from functools import partial

from torch import Tensor

from runner_graph import reduce_scatter, start_all_gather
from runner_strategies import Dispatcher, ExpertSite, Group, Pending, Plugin, hookimpl


def _gather(inner: Dispatcher, group: Group, *operands: Tensor) -> Pending[Tensor]:
    arriving = start_all_gather(operands, group)

    def finish() -> Tensor:
        results = inner(*(rows.flatten(0, 1) for rows in arriving.wait())).wait()
        return reduce_scatter(results.unflatten(0, (group.size, -1)), group)

    return Pending(finish)


def gathering(site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher:
    for group in site.token_groups:
        dispatcher = partial(_gather, dispatcher, group)
    return dispatcher


class AllGather(Plugin):
    """Sends every token to every rank that holds experts, and sums their results with a reduce-scatter."""

    role = "dispatch"

    @hookimpl
    def dispatch_experts(self, site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher:
        return gathering(site, dispatcher)
