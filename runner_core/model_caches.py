"""How one model's layers reach the KV cache."""

from collections.abc import Mapping, Sequence

import numpy as np
from attrs import frozen
from torch import Tensor

from runner_core.block_table import BlockTable
from runner_core.range_checks import CheckedCache
from runner_core.schedule import BlockIds
from runner_core.selection import Selection
from runner_core.state import RequestState
from runner_core.state_slots import StatePlanner
from runner_strategies import CacheAccess, CacheLayer, MetadataSlot


@frozen
class CacheGroup:
    """Layers that share a block table."""

    block_size: int  # in tokens of a request, whichever ranks store them
    pages: dict[str, Tensor]  # by layer name
    interleave: int | None = None  # positions that a decode-context rank stores in a turn; None if it stores all
    holds_states: bool = False  # whether a block is one recurrent state, and not the entries of its tokens
    parts: int = 1  # how many of these blocks make one of the scheduler's
    stride: int = 1  # how many of these blocks lie from the start of one of the scheduler's to the next

    def block_table(self, rows: int) -> BlockTable:
        return BlockTable(self.block_size, rows, self.parts, self.stride, self.holds_states)


class ModelCaches:
    """A model's layers, with their metadata slots and their ways to the cache. All passes of the model share it."""

    def __init__(self, layers: Mapping[str, Sequence[CacheLayer]], state: RequestState, selection: Selection) -> None:
        self.slots: dict[tuple[str, int], MetadataSlot] = {}  # by plugin and cache group
        self.accesses: dict[int, CacheAccess] = {}  # by cache group
        self.states: StatePlanner | None = None  # for a model with recurrent layers
        self.check_ranges_every = selection.profile.graph.verify or 0  # passes; to be set before `bind`
        self.checks_ranges = False  # in the present pass
        self._passes = 0
        self._layers_by_plugin = layers
        self._state = state
        self._hooks = selection.hooks
        self._backend = selection.backend
        splitters = [name for name, plugin in selection.plugins.items() if plugin.role == "context_parallel"]
        self._users = "' or '".join([*layers, *splitters])

    def bind(self, groups: Sequence[CacheGroup]) -> None:
        """Gives each layer its pages, its metadata slot and its way to the cache."""
        self.slots, self.accesses = {}, {}
        for plugin, layers in self._layers_by_plugin.items():
            for layer in reversed(layers):
                index = next(index for index, group in enumerate(groups) if layer.name in group.pages)
                pages = groups[index].pages[layer.name]
                if index not in self.accesses:
                    direct = self._direct_access(pages)
                    self.accesses[index] = self._hooks.split_cache(direct, groups[index].interleave)
                layer.slot = self.slots.setdefault((plugin, index), MetadataSlot())
                layer.access = self.accesses[index]
                layer.bind(pages)
        with_states = {index: groups[index].pages for index in self.accesses if groups[index].holds_states}
        self.states = StatePlanner(self._state, with_states) if with_states else None

    def _direct_access(self, pages: Tensor) -> CacheAccess:
        if not self.check_ranges_every:
            return CacheAccess(self._backend, self._backend)
        checked = CheckedCache(self._backend, self._users, pages, lambda: self.checks_ranges)
        return CacheAccess(checked, checked)

    def begin_pass(self) -> None:
        if self.check_ranges_every:
            self._passes += 1
            self.checks_ranges = self._passes % self.check_ranges_every == 0

    def publish(self, metadata: Sequence[object]) -> None:
        """Leaves a pass's metadata, which is in the order of `slots`, where the layers find it."""
        for slot, value in zip(self.slots.values(), metadata, strict=False):
            slot.value = value

    def receive(self, blocks: BlockIds) -> None:
        """Tells each layer of a new request's blocks that were filled elsewhere."""
        own = {group: self._state.tables[group].subdivided(blocks[group]) for group in self.accesses}
        by_group = {group: self._backend.upload(np.array(ids, dtype=np.int64)) for group, ids in own.items()}
        by_slot = {slot: by_group[group] for (_, group), slot in self.slots.items()}
        for layers in self._layers_by_plugin.values():
            for layer in layers:
                layer.receive(by_slot[layer.slot])
