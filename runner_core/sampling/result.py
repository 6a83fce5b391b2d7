"""A step's results, on their way from the device to the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from attrs import define, field, frozen
from torch import Tensor

from runner_core.sampling.failures import Failure, can_draw, model_defect, options_defect
from runner_core.sampling.logprobs import Scores
from runner_graph.buffers import map_tensors
from runner_strategies import Backend, Batch, Ints

Tree = TypeVar("Tree")


class Download(Generic[Tree]):
    """An asynchronous copy to the host of all tensors in a tree of attrs records and tuples."""

    def __init__(self, tree: Tree, backend: Backend) -> None:
        self._tree = tree
        self._copies: dict[int, Callable[[], Tensor]] = {}
        map_tensors(tree, lambda tensor: self._copies.update({id(tensor): backend.download(tensor)}))

    def wait(self) -> Tree:
        """Waits for the copies, and returns the tree with host tensors."""
        return map_tensors(self._tree, lambda tensor: self._copies[id(tensor)]())


@frozen(eq=False)
class PendingScores:
    """The sampled tokens' logprobs, which travel to the host with the tokens."""

    read: Callable[[str], Tensor]  # from `Outputs.download`

    def wait(self) -> Scores:
        return Scores(self.read("ids"), self.read("values").view(torch.float32), self.read("ranks"))


@define(eq=False, kw_only=True)
class StepResult:
    """What a step sampled. The callable fields wait for the device, so call them as late as possible."""

    batch: Batch
    starts: Sequence[int]  # [R + 1] each request's first token in `sampled`
    rejected: Tensor | None = None  # [R] rejected drafts, as int32 on the device; None when no request had drafts
    rejected_copy: Callable[[], Tensor] | None = None  # `rejected`, on the host
    sampled: Callable[[], list[int]]  # the token at every sampled position, even after a rejected draft
    # The largest raw logit at each position. If options changed any logits, a second list has the largest after that.
    peaks: Callable[[], list[list[float]]]
    nans: Callable[[], Tensor] | None = None  # the number of NaN logits at each position
    failed: Mapping[int, Failure] = field(factory=dict)  # failures known without waiting, by index in the batch
    logprobs: PendingScores | None = None
    logprob_starts: list[int] = field(factory=list)  # [R + 1] each request's first row in `logprobs`
    # By request id, for prompts that this step finished: `PromptScorer.top` and `PromptScorer.chosen`.
    prompts: dict[str, Download[tuple[Scores | None, Tensor | None]]] = field(factory=dict)

    def rejected_on_host(self) -> Ints:
        """[R] The number of rejected drafts of each request. Waits for the device."""
        return np.zeros_like(self.batch.rows) if self.rejected_copy is None else self.rejected_copy().numpy()

    def tokens(self) -> list[list[int]]:
        """Returns each request's new tokens. A request with an unfinished prefill has none."""
        flat, starts = self.sampled(), self.starts
        ends = starts[1:] if self.rejected is None else (starts[1:] - self.rejected_on_host()).tolist()
        return [flat[start:end] for start, end in zip(starts, ends, strict=False)]

    def failures(self) -> dict[int, Failure]:
        """Returns the requests that must end with an error, by index in the batch."""
        found, peaks = {}, self.peaks()
        if not all(all(map(can_draw, row)) for row in peaks):
            for index, tokens in enumerate(self.tokens()):  # what follows a rejected draft does not count
                if failure := self._first_defect(peaks, self.starts[index], len(tokens)):
                    found[index] = failure
        for request_id, download in self.prompts.items():
            top, chosen = download.wait()
            if any(values is not None and values.isnan().any() for values in (top.values if top else None, chosen)):
                found.setdefault(self.batch.request_ids.index(request_id), Failure(model_defect(np.nan)))
        return {**found, **self.failed}

    def _first_defect(self, peaks: list[list[float]], start: int, count: int) -> Failure | None:
        """Returns the failure at the first of `count` positions whose logits could not be sampled, if any."""
        for tokens_before, row in enumerate(range(start, start + count)):
            if not can_draw(peak := peaks[0][row]):
                nans = int(self.nans()[row]) if self.nans else 0
                return Failure(model_defect(peak), tokens_before=tokens_before, nans=nans)
            if not can_draw(peak := peaks[-1][row]):
                return Failure(options_defect(peak), by_options=True, tokens_before=tokens_before)
        return None
