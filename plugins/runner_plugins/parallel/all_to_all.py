"""The `all_to_all` plugin."""

from functools import partial

import numpy as np
from torch import Tensor

from runner_graph import start_all_to_all_rows
from runner_plugins.parallel.all_gather import gathering
from runner_plugins.parallel.padding import PaddingAware
from runner_strategies import Batch, DeviceAllToAll, Dispatcher, ExpertSite, Group, Ints, Pending, Refusal, hookimpl


def _on_device(device: DeviceAllToAll, gather: Dispatcher, x: Tensor, *choices: Tensor) -> Pending[Tensor]:
    return Pending(partial(device, x, *choices)) if device.takes(len(x)) else gather(x, *choices)


class AllToAll(PaddingAware):
    """Sends a token only to the ranks of its experts. Each rank has room for all of another's tokens, so none drops."""

    role = "dispatch"

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "all2all_backend=alltoall_batched"

    @hookimpl
    def begin_pass(self, batch: Batch) -> None:
        self.note_tokens(batch.num_tokens)

    @hookimpl
    def dispatch_experts(self, site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher | None:
        if not site.token_groups:
            return None
        if site.slot_ranks is None:
            raise Refusal("all-to-all needs --enable-expert-parallel; without it, every rank needs every token")
        if self.backend.reads_on_host:
            for group in site.token_groups:
                destinations = self.backend.upload(self._destinations(site.slot_ranks, group))
                dispatcher = partial(self._exchange, dispatcher, group, destinations)
        else:
            dispatcher = partial(_on_device, self._of_device(site), gathering(site, dispatcher))
        return lambda x, weights, slots: dispatcher(x, weights, self.without_padding(site, slots))

    def _of_device(self, site: ExpertSite) -> DeviceAllToAll:
        if np.prod([group.size for group in site.token_groups]) < self.ranks.experts.size:
            raise Refusal(
                f"on this device all-to-all needs different tokens on each tensor rank, which {site.name} lacks; "
                'set shared = "data_parallel" under [experts] if the model allows that, or use all_gather'
            )
        if (device := self.backend.device_all_to_all(site, self.ranks.experts)) is None:
            raise Refusal('this backend has no all-to-all for experts; set dispatch = "all_gather" under [strategies]')
        return device

    def _destinations(self, slot_ranks: Ints, group: Group) -> Ints:
        """To which rank of the group a token goes for each slot. It is -1 if another tensor rank sends the token."""
        ranks = self.ranks
        if group is ranks.experts:
            return slot_ranks
        data, context, tensor = np.unravel_index(
            slot_ranks, (ranks.data.size, ranks.prefill_context.size, ranks.tensor.size)
        )
        return np.where(tensor == ranks.tensor.rank, data if group is ranks.data else context, -1)

    def _exchange(
        self, inner: Dispatcher, group: Group, destinations: Tensor, x: Tensor, weights: Tensor, slots: Tensor
    ) -> Pending[Tensor]:
        backend = self.backend
        packed, counts, places = backend.pack_tokens(x, weights, slots, destinations, group.size)
        arriving = start_all_to_all_rows(packed, counts, group)

        def finish() -> Tensor:
            received, arrived = arriving.wait()
            rows, their_weights, their_slots = (part.flatten(0, 1) for part in received)
            results = inner(rows, their_weights, backend.drop_padding(their_slots, arrived)).wait()
            by_rank = results.unflatten(0, (group.size, -1))
            [returned], _ = start_all_to_all_rows([by_rank], arrived, group, arriving=counts).wait()
            return backend.sum_returned(returned, places)

        return Pending(finish)
