"""The collectives that vLLM's own layers call."""

from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

import runner_graph
from runner_strategies import Group, Transport


class ReplayableCommunicator(DeviceCommunicatorBase):
    """Sends each collective through `runner_graph`, so that our graphs can replay it."""

    transport: Transport | None = None

    @property
    def _group(self) -> Group:
        return Group(self.rank_in_group, self.world_size, self.device_group, transport=self.transport)

    def all_reduce(self, input_: Tensor) -> Tensor:
        return runner_graph.all_reduce(input_, self._group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        return runner_graph.all_gather(input_, self._group).movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        return runner_graph.reduce_scatter(input_.unflatten(dim, (self.world_size, -1)).movedim(dim, 0), self._group)
