"""Finding out why a replay differs from the same pass run eagerly."""

import torch
from torch import Tensor

from runner_graph.buffers import leaves
from runner_graph.capture import Graph
from runner_strategies import Lengths, ModelInputs, ModelOutput, Refusal


def _cause(graph: Graph, inputs: ModelInputs) -> str:
    for (path, fixed), (_, fresh) in zip(leaves(graph.inputs), leaves(inputs), strict=True):
        if isinstance(fixed, Lengths):
            if fresh.known is not None and fixed.on_host() != fresh.on_host():
                return f"its first stale input is {path}, on the host"
            fixed, fresh = fixed.device, fresh.device
        if isinstance(fixed, Tensor) and not torch.equal(fixed[..., : fresh.shape[-1]], fresh):
            return f"its first stale input is {path}"
    if graph.tasks_are_due:
        paths = ", ".join(path for path, leaf in leaves(inputs) if isinstance(leaf, Lengths))
        return f"its update tasks did not run, so its launches have stale host copies of {paths}"
    return "none of its inputs is stale, so a layer must have captured a value from outside its metadata"


def require_equal(replayed: ModelOutput, eager: ModelOutput, graph: Graph, inputs: ModelInputs, name: str) -> None:
    """Both ran the same operations at the same size, so only the order of sums may differ."""
    for ours, theirs in ((replayed.hidden, eager.hidden), (replayed.features, eager.features)):
        tolerance = max(8 * torch.finfo(ours.dtype).eps, 1e-4)
        if not torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise Refusal(f"{name} differs from an eager pass: {_cause(graph, inputs)}")
