"""Graphs that the device's own runtime captures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from runner_strategies import Refusal


class AcceleratorGraph:
    """A `DeviceGraph` that wraps the runtime's own graph, such as a `torch.cuda.CUDAGraph`."""

    native: Any
    """The runtime's graph."""
    callbacks = 0
    """The device runs all of it, so no node runs Python."""

    def __init__(self, native: Any) -> None:
        self.native = native

    def replay(self) -> None:
        """Queues the graph on the current stream."""
        self.native.replay()


class AcceleratorGraphPool:
    """A `GraphPool` on a runtime module such as `torch.cuda` or `torch.npu`.

    It captures on `stream`, into a graph from `new_graph`. `weak` makes a view that does not own a tensor's memory.
    """

    size: int
    """The bytes that the runtime has reserved during this pool's captures."""

    def __init__(
        self, runtime: Any, stream: Any, new_graph: Callable[[], AcceleratorGraph], weak: Callable[[Tensor], Tensor]
    ) -> None:
        self.size = 0
        self._runtime = runtime
        self._stream = stream
        self._new_graph = new_graph
        self._weak = weak
        self._handle = runtime.graph_pool_handle()
        self._graphs: list[AcceleratorGraph] = []  # kept, because the runtime frees a pool with its last graph

    @contextmanager
    def record(self) -> Iterator[AcceleratorGraph]:
        """Captures the work of a `with` block. If the runtime cannot capture it, this raises `Refusal`."""
        self._graphs.append(graph := self._new_graph())
        try:
            # The mode is relaxed, because a kernel may be compiled and loaded at its first launch.
            with self._runtime.graph(graph.native, self._handle, self._stream, capture_error_mode="relaxed"):
                before = self._runtime.memory_reserved()
                yield graph
                self.size += self._runtime.memory_reserved() - before
        except RuntimeError as error:
            raise Refusal(f'graph capture stopped: {error}. Try fewer sizes, or mode = "none" under [graph]') from error

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        """A view of the same memory that does not stop later captures from reusing it."""
        return None if tensor is None else self._weak(tensor)
