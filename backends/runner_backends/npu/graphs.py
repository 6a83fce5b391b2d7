"""ACL graphs. Capture freezes attention's lists of lengths, so each such launch is reissued for every replay."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner_backends import AcceleratorGraph, AcceleratorGraphPool
from runner_graph import update_tasks
from runner_strategies import Refusal

HostLists = Callable[[], dict[str, list[int]]]


class AclGraph(AcceleratorGraph):
    """A graph whose attention launches each wait for an update."""

    def __init__(self, runtime: Any, update_stream: Any) -> None:
        super().__init__(runtime.NPUGraph())
        self.launches = 0  # how many wait for an update
        self.updates: list[Callable[[], None]] = []
        self._runtime = runtime
        self._update_stream = update_stream

    def replay(self) -> None:
        """The updates follow the replay, so the device starts on the first layer while the host reissues the rest."""
        updates, self.updates = self.updates, []
        if len(updates) != self.launches:
            raise Refusal("a graph's update tasks must run once before each replay, or the device would wait for ever")
        self._update_stream.wait_stream(self._runtime.current_stream())  # until the last replay has used its events
        self.native.replay()
        with self._runtime.stream(self._update_stream):
            for update in updates:
                update()


@cache
def _streams(runtime: Any) -> tuple[Any, Any]:
    """The process's capture stream and update stream. A target and a drafter deadlock if each has its own."""
    return runtime.Stream(), runtime.Stream()


class AclGraphs:
    """Makes graph pools, and records attention launches in the graph that is being captured."""

    def __init__(self, runtime: Any, weak: Callable[[Tensor], Tensor]) -> None:
        self._runtime = runtime
        self._weak = weak
        self._capture_stream, self._update_stream = _streams(runtime)
        self._newest: Callable[[], AclGraph | None] = lambda: None  # weak, or its pool would outlive its use
        self._workspaces: list[Tensor] = []  # of the pool being filled; all layers use the last

    def pool(self) -> AcceleratorGraphPool:
        """A new pool. All attention launches in its graphs share a workspace."""
        workspaces: list[Tensor] = []

        def new_graph() -> AclGraph:
            graph = AclGraph(self._runtime, self._update_stream)
            self._newest, self._workspaces = weakref.ref(graph), workspaces
            return graph

        return AcceleratorGraphPool(self._runtime, self._capture_stream, new_graph, self._weak)

    def attention(
        self, operands: tuple[Tensor, ...], settings: dict[str, Any], lists: HostLists, out: list[Tensor]
    ) -> None:
        """Fused infer attention, now or as a launch of the graph that is being captured."""
        operator, runtime = torch.ops.npu.npu_fused_infer_attention_score.out, self._runtime
        if (tasks := update_tasks()) is None or (graph := self._newest()) is None:
            operator(*operands, **settings, **lists(), out=out)
            return
        needed = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(*operands, **settings, **lists())
        if not self._workspaces or self._workspaces[-1].nbytes < needed.nbytes:
            self._workspaces.append(needed)
        operands, out = tuple(map(self._weak, operands)), list(map(self._weak, out))
        settings = {key: self._weak(value) if isinstance(value, Tensor) else value for key, value in settings.items()}
        settings |= {"workspace": self._workspaces[-1], "out": out}

        stream, event = runtime.current_stream(), runtime.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        runtime.graph_task_group_begin(stream)
        operator(*operands, **settings, **lists())
        handle = runtime.graph_task_group_end(stream)

        def task() -> None:
            lengths = lists()  # may wait for the device, which it must not do once the replay has begun

            def update() -> None:
                runtime.graph_task_update_begin(self._update_stream, handle)
                operator(*operands, **settings, **lengths)
                runtime.graph_task_update_end(self._update_stream)
                event.record(self._update_stream)

            graph.updates.append(update)

        graph.launches += 1
        tasks.append(task)
