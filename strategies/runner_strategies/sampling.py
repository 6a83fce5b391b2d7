"""The records that the sampler's operations take. L is the number of rows of logits."""

from typing import Protocol

import numpy as np
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.batch import Batch
from runner_strategies.lengths import Ints, Lengths


@frozen(eq=False)
class HostChoice:
    """A `Choice` whose parameters are still on the host, so that a kernel can skip the work that no row asks for.

    Every field is [L]. A greedy row has the values that keep all tokens.
    """

    temperature: NDArray[np.float32]
    """0 takes the largest logit."""
    top_k: Ints
    """How many of the likeliest tokens are kept. The vocabulary's size keeps all."""
    top_p: NDArray[np.float32]
    """The probability that the kept tokens must reach. 1 keeps all."""
    min_p: NDArray[np.float32]
    """The least probability that is kept, as a share of the largest. 0 keeps all."""
    seeds: Ints
    """The request's seed."""
    positions: Lengths
    """The position in the request. While drafts are in flight, only the device knows it."""
    peaks: Tensor | None = None
    """Each row's largest logit, on the device, if it has been computed already."""

    @property
    def divisors(self) -> NDArray[np.float32]:
        """[L, 1] The temperature, or 1 for a greedy row."""
        return np.where(self.temperature > 0, self.temperature, np.float32(1))[:, None]


@frozen(eq=False)
class TokenPenalties:
    """The repetition, frequency and presence penalties of P rows of logits."""

    indices: Tensor
    """[P] The rows of the logits, in ascending order."""
    counts: Tensor
    """[requests, vocabulary] How often each token is in a request's output, in float32.

    A token that is only in the prompt has a positive count that is too small to matter in a sum.
    """
    rows: Tensor
    """[P] The rows of `counts`."""
    factors: Tensor
    """[4, P] In float32: the repetition penalty, its reciprocal, the frequency penalty and the presence penalty."""
    repetition: bool
    """Whether any repetition penalty differs from 1."""
    drafts: Tensor
    """[P, D] The drafts of the row's request, as int32. D is 0 in a step without drafts."""
    draft_counts: Tensor
    """[P, D] What each draft adds to its token's count, in float32: 1 if it comes before the row, and otherwise 0."""


class SampledRows(Protocol):
    """Which position each row of a step's logits is for. A request has a row for each draft, and one more."""

    @property
    def batch(self) -> Batch:
        """The step's batch. A request with an unfinished prefill has no rows."""

    @property
    def starts(self) -> Ints:
        """[requests + 1] The first row of each of the batch's requests, and then L."""

    @property
    def rows(self) -> Ints:
        """[L] Each one's row in the runner's state."""

    @property
    def drafts_before(self) -> Ints:
        """[L] How many of its request's drafts come before each."""

    @property
    def positions(self) -> Lengths:
        """[L] The position of the token that will be sampled."""

    def preceding(self, indices: Tensor, count: int) -> Tensor:
        """[indices, count] The tokens and drafts just before these rows' positions, with -1 before a text's start."""
