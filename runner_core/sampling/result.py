"""A step's results, on their way from the device to the host."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from attrs import field, frozen
from torch import Tensor

from runner_core.sampling.logprobs import Scores
from runner_graph.buffers import map_tensors
from runner_strategies import Backend, Batch, Ints

Tree = TypeVar("Tree")


class Download(Generic[Tree]):
    """Tensors in attrs records and tuples, whose copy to the host has begun."""

    def __init__(self, tree: Tree, backend: Backend) -> None:
        self._tree = tree
        self._copies: dict[int, Callable[[], Tensor]] = {}
        map_tensors(tree, lambda tensor: self._copies.update({id(tensor): backend.download(tensor)}))

    def wait(self) -> Tree:
        return map_tensors(self._tree, lambda tensor: self._copies[id(tensor)]())


@frozen(eq=False, kw_only=True)
class StepResult:
    batch: Batch
    starts: Ints  # [R + 1] each request's first token in `sampled`
    rejected: Tensor | None = None  # [R] on the device; None when no request had drafts
    rejected_copy: Callable[[], Tensor] | None = None  # waits for it on the host
    sampled: Callable[[], list[int]]  # waits for a token for every sampled position
    logprobs: Download[Scores] | None = None
    logprob_starts: list[int] = field(factory=list)  # [R] each request's first row in `logprobs`
    prompts: dict[str, Download[tuple[Scores | None, Tensor | None]]] = field(factory=dict)

    def rejected_on_host(self) -> Ints:
        return np.zeros_like(self.batch.rows) if self.rejected_copy is None else self.rejected_copy().numpy()

    def tokens(self) -> list[list[int]]:
        """Each request's new tokens; none while its prompt is incomplete."""
        flat, starts = self.sampled(), self.starts.tolist()
        ends = starts[1:] if self.rejected is None else (self.starts[1:] - self.rejected_on_host()).tolist()
        return [flat[start:end] for start, end in zip(starts, ends, strict=False)]
