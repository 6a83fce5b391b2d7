"""Capturing a model's pass, and the two ways in which a layer can take part."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from attrs import evolve
from torch import Tensor

from runner_graph.buffers import buffer_for, copy_into, leaves, map_tensors
from runner_strategies import DeviceGraph, GraphPool, Lengths, ModelInputs, ModelOutput

Task = Callable[[], None]

_capturing: ContextVar["Graph | None"] = ContextVar("capturing", default=None)


class Graph:
    """One captured pass. It owns its inputs and its update tasks, and borrows all else from its pool."""

    def __init__(
        self,
        forward: Callable[[ModelInputs], ModelOutput],
        example: ModelInputs,
        pool: GraphPool,
        *,
        piecewise: bool = False,
        host_params: bool = False,
    ) -> None:
        self.inputs = map_tensors(example, buffer_for)
        for _, leaf in leaves(self.inputs):
            if isinstance(leaf, Lengths):
                leaf.on_host()  # a launch may ask, and nothing can be fetched during a capture
        self.piecewise = piecewise
        self.host_params = host_params
        self.tasks: list[Task] = []
        self.tasks_are_due = False  # inputs were copied in since the tasks last ran
        self._pool = pool
        self._pieces: list[DeviceGraph] = []
        self._steps: list[Task] = []
        token = _capturing.set(self)
        try:
            with ExitStack() as self._recording:
                self._begin_piece()
                output = forward(self.inputs)
        finally:
            _capturing.reset(token)
        weak = map_tensors(output, pool.weak)
        self._output = evolve(weak, features=weak.hidden) if output.features is output.hidden else weak

    @property
    def callbacks(self) -> int:
        return sum(piece.callbacks for piece in self._pieces)

    def copy_inputs(self, inputs: ModelInputs) -> None:
        copy_into(self.inputs, inputs)
        self.tasks_are_due = bool(self.tasks)

    def run_tasks(self) -> None:
        for task in self.tasks:
            task()
        self.tasks_are_due = False

    def replay(self) -> ModelOutput:
        for step in self._steps:
            step()
        return self._output

    def _begin_piece(self) -> None:
        piece = self._recording.enter_context(self._pool.record())
        self._pieces.append(piece)
        self._steps.append(piece.replay)

    def cut(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._recording.close()
        self._steps.append(partial(function, *map_tensors(arguments, self._pool.weak)))
        self._begin_piece()


def between_pieces(function: Callable[..., None], *arguments: Tensor | None) -> None:
    """Calls a function that writes its result into an argument. A piecewise graph leaves the call outside."""
    graph = _capturing.get()
    if graph is not None and graph.piecewise:
        graph.cut(function, arguments)
    else:
        function(*arguments)


def update_tasks() -> list[Task] | None:
    """While a graph that takes host-side values is captured, the list to which a launch adds its update."""
    graph = _capturing.get()
    return graph.tasks if graph is not None and graph.host_params else None
