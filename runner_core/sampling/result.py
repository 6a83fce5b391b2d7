"""A step's results, on their way from the device to the host."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from attrs import field, frozen
from torch import Tensor

from runner_core.sampling.logprobs import Scores
from runner_graph.buffers import map_tensors
from runner_strategies import Backend, Batch, Ints, starts_of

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
    sampling: Ints  # the requests that sampled, as indices into the batch
    rejected: Tensor | None  # [R] on the device; None when no request had drafts
    sampled: Download[tuple[Tensor, Tensor | None]]  # a token for every sampled position, and `rejected`
    logprobs: Download[Scores] | None = None
    logprob_starts: list[int] = field(factory=list)  # [R] each request's first row in `logprobs`
    prompts: dict[str, Download[tuple[Scores | None, Tensor | None]]] = field(factory=dict)

    def rejected_on_host(self) -> Ints:
        _, rejected = self.sampled.wait()
        return np.zeros_like(self.batch.rows) if rejected is None else rejected.numpy()

    def tokens(self) -> list[list[int]]:
        """Each request's new tokens; none while its prompt is incomplete."""
        flat = self.sampled.wait()[0].tolist()
        counts = self.batch.samples * (self.batch.draft_lens + 1)
        starts = starts_of(counts)[:-1]
        ends = starts + counts - self.rejected_on_host()
        return [flat[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
