"""Graphs that the device's own runtime captures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from runner_strategies import Refusal


class CapturedLaunches:
    callbacks = 0

    def __init__(self, native: Any) -> None:
        self.native = native

    def replay(self) -> None:
        self.native.replay()


class DevicePool:
    """`runtime` is `torch.cuda` or `torch.npu`."""

    def __init__(
        self, runtime: Any, stream: Any, new_graph: Callable[[], CapturedLaunches], weak: Callable[[Tensor], Tensor]
    ) -> None:
        self.size = 0
        self._runtime = runtime
        self._stream = stream
        self._new_graph = new_graph
        self._weak = weak
        self._handle = runtime.graph_pool_handle()
        self._graphs: list[CapturedLaunches] = []  # the runtime frees a pool with its last graph

    @contextmanager
    def record(self) -> Iterator[CapturedLaunches]:
        self._graphs.append(graph := self._new_graph())
        try:
            # Relaxed, because a kernel may be compiled and loaded at its first launch.
            with self._runtime.graph(graph.native, self._handle, self._stream, capture_error_mode="relaxed"):
                before = self._runtime.memory_reserved()
                yield graph
                self.size += self._runtime.memory_reserved() - before
        except RuntimeError as error:
            raise Refusal(f'graph capture stopped: {error}. Try fewer sizes, or mode = "none" under [graph]') from error

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._weak(tensor)
