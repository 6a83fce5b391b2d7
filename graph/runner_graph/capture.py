"""Capture and replay of a forward pass, and the functions with which a layer takes part in a capture."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from attrs import evolve
from torch import Tensor

from runner_graph.buffers import buffer_for, copy_into, leaves, map_tensors
from runner_graph.leftovers import Leftovers
from runner_strategies import DeviceGraph, GraphPool, Lengths, ModelInputs, ModelOutput

Task = Callable[[], None]

_capturing: ContextVar["Graph | None"] = ContextVar("capturing", default=None)


class Graph:
    """One captured forward pass. It owns its input buffers and update tasks; all other memory is its pool's.

    Constructing it captures `forward(example)`. To run it, call `copy_inputs`, then `run_tasks`, then `replay`.

    - `example` is copied, and fixes the shapes of all later inputs.
    - `buffers` are tensors of `example` that the graph reads in place, so that the caller can write inputs there.
    - `pool` records the work and provides the memory.
    - With `piecewise`, calls made through `between_pieces` stay outside the capture, and run eagerly in each replay.
    - With `host_params`, launches can register update tasks through `update_tasks`.

    A tensor that `forward` makes and keeps has a value only in this graph. Any other use of it raises `Refusal`.
    """

    def __init__(
        self,
        forward: Callable[[ModelInputs], ModelOutput],
        example: ModelInputs,
        pool: GraphPool,
        *,
        piecewise: bool = False,
        host_params: bool = False,
        buffers: Collection[Tensor] = (),
    ) -> None:
        given = set(map(id, buffers))
        self.inputs = map_tensors(example, lambda tensor: tensor if id(tensor) in given else buffer_for(tensor))
        """The static buffers that a replay reads."""
        for _, leaf in leaves(self.inputs):
            if isinstance(leaf, Lengths):
                # A launch may need the host's copy, which cannot be fetched during a capture.
                leaf.on_host()
        self.piecewise = piecewise
        """Whether `between_pieces` cuts this graph."""
        self.host_params = host_params
        """Whether launches take their lengths from the host, and so need update tasks."""
        self.tasks: list[Task] = []
        """The update tasks that launches registered during the capture."""
        self.tasks_are_due = False
        """Whether inputs have been copied in since the tasks last ran."""
        self._pool = pool
        self._pieces: list[DeviceGraph] = []
        self._steps: list[Task] = []
        self._leftovers = Leftovers(example.token_ids.device)
        token = _capturing.set(self)
        try:
            with ExitStack() as self._recording:
                self._begin_piece()
                output = forward(self.inputs)
        finally:
            _capturing.reset(token)
        # Weak views let the pool's later captures reuse the output's memory.
        weak = map_tensors(output, pool.weak)
        self._output = evolve(weak, features=weak.hidden) if output.features is output.hidden else weak
        self._unpadded: dict[int, ModelOutput] = {}
        self._leftovers.seal([leaf for _, leaf in leaves(weak)])

    @property
    def callbacks(self) -> int:
        """The number of nodes that call back into Python during a replay."""
        return sum(piece.callbacks for piece in self._pieces)

    def copy_inputs(self, inputs: ModelInputs) -> None:
        """Copies a step's inputs into the static buffers. Raises `Refusal` if they do not fit the capture."""
        copy_into(self.inputs, inputs)
        self.tasks_are_due = bool(self.tasks)

    def run_tasks(self) -> None:
        """Gives each launch that takes host-side lengths the values that were last copied in."""
        self._run(self.tasks)
        self.tasks_are_due = False

    def replay(self, tokens: int | None = None) -> ModelOutput:
        """Runs the pass on the static buffers. The result is valid until any graph of the same pool runs.

        With `tokens`, the result has only that many rows.
        """
        self._run(self._steps)
        if tokens is None:
            return self._output
        if tokens not in self._unpadded:
            self._unpadded[tokens] = self._output.first(tokens)
        return self._unpadded[tokens]

    def _run(self, steps: list[Task]) -> None:
        self._leftovers.are_usable = True
        try:
            for step in steps:
                step()
        finally:
            self._leftovers.are_usable = False

    def _begin_piece(self) -> None:
        piece = self._recording.enter_context(self._pool.record())
        self._recording.enter_context(self._leftovers)
        self._pieces.append(piece)
        self._steps.append(piece.replay)

    def cut(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Ends the current piece and begins the next. Each replay calls `function(*arguments)` between the two.

        It is for use during the capture, through `between_pieces`.
        """
        self._recording.close()
        self._steps.append(partial(function, *map_tensors(arguments, self._pool.weak)))
        self._begin_piece()


def between_pieces(function: Callable[..., None], *arguments: Tensor | None) -> None:
    """Calls `function(*arguments)`, and keeps that call out of a piecewise graph. Attention layers use it.

    The function must write its result into one of its arguments. While a piecewise graph is captured, the call is not
    made but noted, and each replay makes it eagerly. At any other time this is an ordinary call.
    """
    graph = _capturing.get()
    if graph is not None and graph.piecewise:
        graph.cut(function, arguments)
    else:
        function(*arguments)


def result_between_pieces(function: Callable[..., Tensor], shape: tuple[int, ...], *arguments: Tensor) -> Tensor:
    """`between_pieces` for a function that returns its result, which has this shape and its first argument's type."""
    graph = _capturing.get()
    if graph is None or not graph.piecewise:
        return function(*arguments)

    def into(out: Tensor, *operands: Tensor) -> None:
        out.copy_(function(*operands))

    graph.cut(into, (out := arguments[0].new_empty(shape), *arguments))
    return out


def update_tasks() -> list[Task] | None:
    """Returns the task list of the graph that is being captured with `host_params`, and otherwise None.

    A backend whose launch takes lengths from the host appends a function to the list. That function runs before each
    replay, and must give the launch the current lengths.
    """
    graph = _capturing.get()
    return graph.tasks if graph is not None and graph.host_params else None
