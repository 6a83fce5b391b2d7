"""Real graphs for backends that compute on the host.

Recording does no work, as on an accelerator. A native launch is kept with its addresses, and runs of
them replay in one call. Anything else becomes a callback node on the same fixed memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from runner_graph.arena import Arena
from runner_graph.interception import NoHostReads, RecordOperations

Step = Callable[[], None]
Linker = Callable[[Sequence[Any]], Step]  # a run of native launches -> one call

_recording: ContextVar["HostGraph | None"] = ContextVar("recording", default=None)


class HostGraph:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._nodes: list[tuple[bool, Any]] = []  # (is native, launch or callback)
        self._kept: set[torch.UntypedStorage] = set()
        self._steps: list[Step] = []
        self.callbacks = 0

    def add_native(self, launch: object, tensors: Sequence[Tensor]) -> None:
        self._nodes.append((True, launch))
        # An address alone would not keep alive a tensor from outside the arena.
        self._kept.update(tensor.untyped_storage() for tensor in tensors if not self.arena.holds(tensor))

    def add_callback(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        with unrecorded():
            arguments, keywords = tree_map_only(Tensor, self.arena.weak, (arguments, keywords))
        self._nodes.append((False, partial(function, *arguments, **keywords)))
        self.callbacks += 1

    def link(self, linker: Linker | None) -> None:
        for native, run in groupby(self._nodes, key=lambda node: node[0]):
            nodes = [node for _, node in run]
            self._steps += [linker(nodes)] if native and linker else nodes
        self._nodes.clear()

    def replay(self) -> None:
        for step in self._steps:
            step()


class HostGraphPool(Arena):
    def __init__(self, linker: Linker | None = None) -> None:
        super().__init__()
        self._linker = linker

    @contextmanager
    def record(self) -> Iterator[HostGraph]:
        graph = HostGraph(self)
        token = _recording.set(graph)
        try:
            with NoHostReads(), RecordOperations(self, graph.add_callback):
                yield graph
        finally:
            _recording.reset(token)
        graph.link(self._linker)


def recording() -> HostGraph | None:
    return _recording.get()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Torch works as usual inside this block, even while a graph is recorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def call_on_host(function: Callable[..., object], *arguments: Any) -> None:
    """Calls a function that writes its results into its arguments, now or as one node of the graph."""
    if (graph := recording()) is not None:
        graph.add_callback(function, *arguments)
    else:
        function(*arguments)
