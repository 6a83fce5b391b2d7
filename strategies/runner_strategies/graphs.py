"""A captured pass, as a graph-update plugin sees it."""

from typing import Protocol

from runner_strategies.batch import ModelInputs


class CapturedGraph(Protocol):
    """The graph that the `update_graph` hook prepares for a replay."""

    def copy_inputs(self, inputs: ModelInputs) -> None:
        """Copies a step's inputs into the graph's own buffers.

        Raises `Refusal` if a tensor does not fit its buffer, or if a plain value differs from its value at capture.
        """

    def run_tasks(self) -> None:
        """Runs the graph's update tasks. Call it after `copy_inputs`.

        Some kernels take sequence lengths as host-side arguments, which a capture freezes. Each task gives one such
        launch the lengths that were last copied in.
        """
