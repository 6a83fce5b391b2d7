"""Compares a replay with an eager run of the same pass, and explains a difference."""

import torch
from torch import Tensor

from runner_graph.buffers import leaves
from runner_graph.capture import Graph
from runner_strategies import Lengths, ModelInputs, ModelOutput, Refusal


def _cause(graph: Graph, inputs: ModelInputs) -> str:
    """Returns the likeliest reason why the replay went wrong, for the error message."""
    for (path, buffer), (_, value) in zip(leaves(graph.inputs), leaves(inputs), strict=True):
        if isinstance(buffer, Lengths):
            if value.known is not None and buffer.on_host() != value.on_host():
                return f"its first stale input is {path}, on the host"
            buffer, value = buffer.device, value.device
        if isinstance(buffer, Tensor) and not torch.equal(buffer[..., : value.shape[-1]], value):
            return f"its first stale input is {path}"
    if graph.tasks_are_due:
        paths = ", ".join(path for path, leaf in leaves(inputs) if isinstance(leaf, Lengths))
        return f"its update tasks did not run, so its launches have stale host copies of {paths}"
    return "none of its inputs is stale, so a layer must have captured a value from outside its metadata"


def require_equal(replayed: ModelOutput, eager: ModelOutput, graph: Graph, inputs: ModelInputs, name: str) -> None:
    """Raises `Refusal` if the outputs differ by more than rounding.

    Both passes ran the same operations at the same size, so only the order of their sums may differ.
    """
    for actual, expected in ((replayed.hidden, eager.hidden), (replayed.features, eager.features)):
        tolerance = max(8 * torch.finfo(actual.dtype).eps, 1e-4)
        if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise Refusal(f"{name} differs from an eager pass: {_cause(graph, inputs)}")
