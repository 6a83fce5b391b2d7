"""Real graphs for backends that compute on the host.

Recording does no work, as on an accelerator. A native launch is kept with its addresses, and consecutive launches
replay in one call. A backend may have such launches for plain torch too. Anything else becomes a callback node, which
runs Python on the same fixed memory.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial
from itertools import groupby
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from runner_graph.arena import Arena
from runner_graph.interception import NativeOperators, NoHostReads, RecordOperations, RunNatively

Step = Callable[[], None]
Linker = Callable[[Sequence[Any]], Step]  # consecutive native launches -> one call that runs them

_recording: ContextVar["HostGraph | None"] = ContextVar("recording", default=None)
_runs_natively = ContextVar("runs_natively", default=False)


class HostGraph:
    """The nodes that one `HostGraphPool.record` block has recorded."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._nodes: list[tuple[bool, Any]] = []  # (is native, launch or callback)
        self._kept: set[torch.UntypedStorage] = set()
        self._steps: list[Step] = []
        self.callbacks = 0

    def add_native(self, launch: object, tensors: Iterable[Tensor]) -> None:
        """Adds a launch that holds the addresses of these tensors."""
        self._nodes.append((True, launch))
        # An address alone would not keep alive a tensor from outside the arena.
        self._kept.update(tensor.untyped_storage() for tensor in tensors if not self.arena.holds(tensor))

    def add_callback(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        """Adds a call. The node holds only weak views of the pool's tensors, so later nodes can reuse their memory."""
        with unrecorded():
            arguments, keywords = tree_map(self._weak, (arguments, keywords))
        self._nodes.append((False, partial(function, *arguments, **keywords)))
        self.callbacks += 1

    def _weak(self, value: Any) -> Any:
        """A tensor or an attrs record, with weak views in place of the pool's tensors."""
        if isinstance(value, Tensor):
            return self.arena.weak(value)
        if not self._is_in_pool(value):
            return value
        record = copy(value)
        for name, field in _fields(value).items():
            object.__setattr__(record, name, tree_map(self._weak, field))
        return record

    def _is_in_pool(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return self.arena.holds(value)
        return any(map(self._is_in_pool, tree_leaves(fields))) if (fields := _fields(value)) else False

    def link(self, linker: Linker | None) -> None:
        """Ends the recording, and joins consecutive native launches into one call."""
        for native, run in groupby(self._nodes, key=lambda node: node[0]):
            nodes = [node for _, node in run]
            self._steps += [linker(nodes)] if native and linker else nodes
        self._nodes.clear()

    def replay(self) -> None:
        """Runs the nodes in order."""
        for step in self._steps:
            step()


def _fields(value: Any) -> dict[str, Any]:
    """An attrs record's fields. Any other value has none."""
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else {}


class HostGraphPool(Arena):
    """A `GraphPool` in host memory.

    `linker` turns a list of what `record_launch` was given into one function that runs it all. Without a linker,
    each launch must be a function of no arguments.

    `native(operator, result, arguments)` is offered each plain torch operation. It returns True if it has recorded
    launches that fill `result`. Otherwise the operation becomes a callback. It is offered an operation with keywords
    only if it takes `**keywords` too.
    """

    def __init__(self, linker: Linker | None = None, native: NativeOperators | None = None) -> None:
        super().__init__()
        self._linker = linker
        self._native = native

    @contextmanager
    def record(self) -> Iterator[HostGraph]:
        """Records the work of a `with` block without doing it. Reading a tensor's value there raises `Refusal`."""
        graph = HostGraph(self)
        token = _recording.set(graph)
        try:
            with NoHostReads(), RecordOperations(self, graph.add_callback, self._native):
                yield graph
        finally:
            _recording.reset(token)
        graph.link(self._linker)


def recording() -> HostGraph | None:
    """The host graph that is being recorded, if any. Only its identity is public."""
    return _recording.get()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Torch works as usual inside this block, even while a host graph is recorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def run_natively(native: NativeOperators, operators: Container[Any]) -> Iterator[None]:
    """Inside this block, plain torch runs at once with the kernels that a graph records, and so gives the same bits.

    `native` is as for `HostGraphPool`, takes keywords, and is offered only these `operators`. While a graph is
    recorded, the block changes nothing.
    """
    if recording() is not None:
        yield
        return
    token = _runs_natively.set(True)
    try:
        with RunNatively(native, operators):
            yield
    finally:
        _runs_natively.reset(token)


def call_on_host(function: Callable[..., object], *arguments: Any) -> None:
    """Calls a function that writes its results into its arguments, now or as one node of the host graph."""
    if (graph := recording()) is not None:
        graph.add_callback(function, *arguments)
    elif _runs_natively.get():
        with unrecorded():  # a replay calls it with torch's own kernels
            function(*arguments)
    else:
        function(*arguments)


def record_launch(launch: object, arguments: Iterable[object]) -> bool:
    """Adds a native launch to the host graph that is being recorded. If there is none, it returns False.

    `launch` is whatever the pool's linker takes. `arguments` must include every tensor whose address it holds.
    """
    if (graph := _recording.get()) is None:
        return False
    graph.add_native(launch, [argument for argument in arguments if isinstance(argument, Tensor)])
    return True
