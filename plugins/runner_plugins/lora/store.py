"""The adapters that are loaded on the host, and the requests that use them."""

from collections.abc import Mapping

from attrs import frozen

from runner_plugins.lora.layers import Matrices
from runner_strategies import Refusal


@frozen(eq=False)
class Adapter:
    """This rank's share of one adapter."""

    id: int
    matrices: Mapping[str, Matrices]  # by the layer's name


class AdapterStore:
    """Keeps the `capacity` adapters that were used last. A request keeps its own until it ends, loaded or not."""

    def __init__(self, capacity: int = 0) -> None:
        self.loaded: dict[int, Adapter] = {}  # by id, the most recently used last
        self.pinned: set[int] = set()
        self.in_use: dict[str, Adapter] = {}  # by request id
        self.arriving: dict[str, Adapter] = {}  # for the requests that the coming step adds
        self._capacity = capacity

    def add(self, adapter: Adapter) -> None:
        """It replaces any with the same id, also for running requests. The scheduler counts both as one."""
        if adapter.id not in self.loaded and len(self.loaded) >= self._capacity:
            if (oldest := next((each for each in self.loaded if each not in self.pinned), None)) is None:
                raise Refusal(f"all {self._capacity} loaded adapters are pinned; raise --max-cpu-loras")
            del self.loaded[oldest]
        self.loaded[adapter.id] = adapter
        for users in (self.in_use, self.arriving):
            users.update({request_id: adapter for request_id, held in users.items() if held.id == adapter.id})

    def use(self, adapter_id: int) -> Adapter:
        self.loaded[adapter_id] = adapter = self.loaded.pop(adapter_id)
        return adapter

    def remove(self, adapter_id: int) -> bool:
        self.pinned.discard(adapter_id)
        return self.loaded.pop(adapter_id, None) is not None

    def begin(self, request_id: str) -> None:
        self.in_use.pop(request_id, None)
        if adapter := self.arriving.pop(request_id, None):
            self.in_use[request_id] = adapter

    def last_use(self, adapter: Adapter | None) -> int:
        """Higher is more recent. An empty slot's None is lowest, and then an adapter that is no longer loaded."""
        if adapter is None:
            return -2
        order = list(self.loaded.values())
        return order.index(adapter) if adapter in order else -1
