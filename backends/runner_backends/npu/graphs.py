"""ACL graphs. Capture freezes attention's lists of lengths, so each such launch is reissued for every replay."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner_backends import AcceleratorGraph, AcceleratorGraphPool
from runner_backends.npu.memo import PassMemo
from runner_graph import update_tasks
from runner_strategies import Refusal

Settings = dict[str, Any]


def refuse_task_queue() -> None:
    """Raises `Refusal` if the environment forbids capture. Blocking launches turn the task queue off."""
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2" and os.environ.get("ASCEND_LAUNCH_BLOCKING") != "1":
        raise Refusal("torch_npu cannot capture graphs with TASK_QUEUE_ENABLE=2; set it to 1, or use --enforce-eager")


class Workspace:
    """Scratch memory that the attention launches of one pool share."""

    def __init__(self, weak: Callable[[Tensor], Tensor]) -> None:
        self._weak = weak
        self._owners: list[Tensor] = []  # they only keep the memory, as each belongs to the capture that made it
        self._largest: Tensor | None = None

    def at_least(self, needed: Tensor) -> Tensor:
        """A workspace as large as `needed`, which is kept if it is the largest so far."""
        if self._largest is None or self._largest.nbytes < needed.nbytes:
            self._owners.append(needed)
            self._largest = self._weak(needed)
        return self._largest


class AclGraph(AcceleratorGraph):
    """A graph whose attention launches each wait for an update."""

    def __init__(self, runtime: Any, update_stream: Any, workspace: Workspace) -> None:
        super().__init__(runtime.NPUGraph())
        self.workspace = workspace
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


class AclGraphPool(AcceleratorGraphPool):
    """A pool whose captures share no memoised tensor with anything outside them."""

    def __init__(self, memo: PassMemo, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._memo = memo

    @contextmanager
    def record(self) -> Iterator[AcceleratorGraph]:
        """See `GraphPool.record`."""
        refuse_task_queue()
        self._memo.clear()
        try:
            with super().record() as graph:
                yield graph
        finally:
            self._memo.clear()


class AclGraphs:
    """Makes graph pools, and records attention launches in the graph that is being captured."""

    def __init__(self, runtime: Any, weak: Callable[[Tensor], Tensor], memo: PassMemo) -> None:
        self._runtime = runtime
        self._weak = weak
        self._memo = memo
        self._capture_stream, self._update_stream = _streams(runtime)
        self._newest: Callable[[], AclGraph | None] = lambda: None  # weak, or its pool would outlive its use

    def pool(self) -> AcceleratorGraphPool:
        """A new pool. All attention launches in its graphs share a workspace."""
        workspace = Workspace(self._weak)

        def new_graph() -> AclGraph:
            graph = AclGraph(self._runtime, self._update_stream, workspace)
            self._newest = weakref.ref(graph)
            return graph

        return AclGraphPool(self._memo, self._runtime, self._capture_stream, new_graph, self._weak)

    def attention(
        self,
        operands: tuple[Tensor, ...],
        settings: Settings,
        complete: Callable[[Settings], Settings],
        out: list[Tensor],
    ) -> None:
        """Fused infer attention, now or as a launch of the graph that is being captured.

        `complete` adds the step's lengths to the settings.
        """
        operator, runtime = torch.ops.npu.npu_fused_infer_attention_score.out, self._runtime
        if (tasks := update_tasks()) is None or (graph := self._newest()) is None:
            operator(*operands, **complete(settings), out=out)
            return
        needed = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(*operands, **complete(settings))
        operands, out = tuple(map(self._weak, operands)), list(map(self._weak, out))
        settings = {key: self._weak(value) if isinstance(value, Tensor) else value for key, value in settings.items()}
        settings |= {"workspace": graph.workspace.at_least(needed), "out": out}

        stream, event = runtime.current_stream(), runtime.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        runtime.graph_task_group_begin(stream)
        operator(*operands, **complete(settings))
        handle = runtime.graph_task_group_end(stream)

        def task() -> None:
            current = complete(settings)  # may wait for the device, which it must not do once the replay has begun

            def update() -> None:
                runtime.graph_task_update_begin(self._update_stream, handle)
                operator(*operands, **current)
                runtime.graph_task_update_end(self._update_stream)
                event.record(self._update_stream)

            graph.updates.append(update)

        graph.launches += 1
        tasks.append(task)
