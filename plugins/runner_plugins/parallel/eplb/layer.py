"""One layer's experts: where they are, how busy they are, and moving them."""

from collections import deque
from math import prod

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import Backend, ExpertSite, Group, Ints, Refusal

TURNS = 60  # tokens take turns at an expert's copies with this period, which up to six copies divide evenly
SAME_SIZED_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def busiest_rank_load(load: Ints, slot_experts: Ints, ranks: int) -> float:
    """What a placement would give, if an expert's copies share its load evenly."""
    by_slot = (load / np.bincount(slot_experts))[slot_experts]
    return float(by_slot.reshape(ranks, -1).sum(1).max())


def slot_table(slot_experts: Ints, first_turn: int) -> NDArray[np.int32]:
    """For `Backend.map_experts`: each expert's slot in each turn."""
    slots, copies = np.argsort(slot_experts, kind="stable"), np.bincount(slot_experts)[:, None]
    table = slots[copies.cumsum(0) - copies + (first_turn + np.arange(TURNS)) % copies]
    return np.append(table, np.full((1, TURNS), -1), axis=0).astype(np.int32)


def sources(old: Ints, new: Ints, ranks: int) -> Ints:
    """The slot from which each slot gets its new expert: itself, else one of its own rank, else any that has it."""
    per_rank, found = len(old) // ranks, np.arange(len(old))
    for slot in np.flatnonzero(old != new):
        holders = np.flatnonzero(old == new[slot])
        near = holders[holders // per_rank == slot // per_rank]
        found[slot] = near[0] if len(near) else holders[slot % len(holders)]
    return found


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.int8)


class BalancedLayer:
    """Its tensors stay at their addresses, so graphs see each change. It remembers the load of `intervals` counts."""

    def __init__(self, site: ExpertSite, backend: Backend, group: Group, intervals: int) -> None:
        assert site.slot_experts is not None
        self.site = site
        self.slot_experts = site.slot_experts
        self.last_rank_loads = np.zeros(group.size, dtype=np.int64)
        self._backend, self._group = backend, group
        self._loads: deque[Ints] = deque(maxlen=intervals)
        # Ranks with few tokens start at different copies. Those with the same tokens must choose alike.
        self._first_turn = sum(each.rank for each in site.token_groups)
        self._ranks_with_same_tokens = group.size // prod(each.size for each in site.token_groups)
        self._table = backend.upload(slot_table(self.slot_experts, self._first_turn))
        self._count = torch.zeros(len(self.slot_experts), dtype=torch.int32, device=backend.device)
        self._refuse_unequal_layouts()

    def _refuse_unequal_layouts(self) -> None:
        """A backend may leave out a tensor that none of a rank's experts needs."""
        own = [[tensor.shape for tensor in weight.tensors] for weight in (self.site.gate_up, self.site.down)]
        if any(other != own for other in self._group.gather_objects(own)):
            raise Refusal(f"the experts of {self.site.name} cannot move, as the ranks have packed them differently")

    def choose_slots(self, ids: Tensor) -> Tensor:
        slots = self._backend.map_experts(ids, self._table)
        self._backend.count_choices(self._count, slots)
        return slots

    def start_again(self) -> None:
        """New weights lie where the first ones were loaded."""
        assert self.site.slot_experts is not None
        self._place(self.site.slot_experts)
        self.restart_count()

    def _place(self, slot_experts: Ints) -> None:
        self.slot_experts = slot_experts
        self._table.copy_(self._backend.upload(slot_table(slot_experts, self._first_turn)))

    def restart_count(self) -> None:
        self._count.zero_()

    def take_load(self) -> Ints:
        """How often each expert was chosen, on all ranks. It waits for the device, and starts a new count."""
        counted = self._backend.download(self._count)().long()
        self.restart_count()
        dist.all_reduce(counted, group=self._group.host)
        by_slot = counted.numpy() // self._ranks_with_same_tokens
        self.last_rank_loads = by_slot.reshape(self._group.size, -1).sum(1)
        self._loads.append(np.bincount(self.slot_experts, by_slot).astype(np.int64))
        load: Ints = np.sum(self._loads, axis=0)
        return load

    def move_to(self, slot_experts: Ints) -> int:
        """Returns how many slots, on all ranks, got another expert."""
        origins = sources(self.slot_experts, slot_experts, self._group.size)
        changed = np.flatnonzero(self.slot_experts != slot_experts)
        for weight in (self.site.gate_up, self.site.down):
            with self._backend.editing(weight) as tensors:
                for tensor in tensors:
                    self._move(tensor, origins[changed], changed)
        for bias in (self.site.mlp.gate_up_bias, self.site.mlp.down_bias) if self.site.mlp else ():
            if bias is not None:
                self._move(bias, origins[changed], changed)
        self._place(slot_experts)
        return len(changed)

    def _move(self, tensor: Tensor, origins: Ints, targets: Ints) -> None:
        """Copies slots' entries in one all-to-all. All are read before any is written. `targets` is sorted."""
        group, upload = self._group, self._backend.upload
        (senders, read), (receivers, written) = (np.divmod(slots, len(tensor)) for slots in (origins, targets))
        leaving, arriving = senders == group.rank, receivers == group.rank
        written = written[arriving][np.argsort(senders[arriving], kind="stable")]
        entries = tensor.view(SAME_SIZED_INTEGERS[tensor.itemsize])  # torch cannot index every type of float
        sent = entries.index_select(0, upload(read[leaving])).contiguous()
        received = entries.new_empty(len(written), *entries.shape[1:])
        arriving_bytes, leaving_bytes = (
            (np.bincount(peers, minlength=group.size) * entries[0].nbytes).tolist()
            for peers in (senders[arriving], receivers[leaving])
        )
        dist.all_to_all_single(_as_bytes(received), _as_bytes(sent), arriving_bytes, leaving_bytes, group.device)
        entries.index_copy_(0, upload(written), received)
