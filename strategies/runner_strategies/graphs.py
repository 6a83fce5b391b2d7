"""A captured pass, as a graph-update plugin sees it."""

from typing import Protocol

from runner_strategies.batch import ModelInputs


class CapturedGraph(Protocol):
    def copy_inputs(self, inputs: ModelInputs) -> None:
        """Copies a step's tensors into the ones that the graph reads."""

    def run_tasks(self) -> None:
        """Reissues each launch that took host-side values, with the values last copied in."""
