"""The records that the operations of recurrent layers take. R counts requests, and T tokens."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_strategies.lengths import Lengths


@frozen(eq=False)
class StateSlots:
    """Which blocks a pass reads recurrent states from, and which it writes them to. A block holds one whole state.

    For example, the first request verifies two drafts, so it keeps a state after each of its three tokens. The second
    starts a prompt with four tokens:

        query_starts = [0, 3, 7]
        sources      = [5, -1]
        targets      = [4, 5, 6, -1, -1, -1, 9]

    A request's source may be one of its own targets, but never another request's. Its targets differ from each other.
    Block 0 is reserved, so it is neither. Padding requests have no tokens. Padding tokens come last, with no target.
    """

    query_starts: Lengths
    """[R + 1] As in `Sequences`. If it has a `longest_run`, no query is longer."""
    sources: Tensor
    """[R] in int32: the block with the state before each request's first token, or -1 to start from zeros."""
    targets: Tensor
    """[T] in int32: the block that gets the state after each token, or -1 for none. A query's last token has one."""
    prefills: range = range(0)
    """The requests that can go in chunks: each has tokens, and a target only for its last. The requests before them
    go token by token, and those after them are padding. It is empty in a graph, where the host has no lengths."""
    may_be_fresh: bool = True
    """Whether a request that has tokens, and is not among `prefills`, may start from zeros."""

    @property
    def is_stepwise(self) -> bool:
        """Whether every request goes token by token."""
        return not self.prefills

    @property
    def is_chunked(self) -> bool:
        """Whether every token belongs to one of `prefills`."""
        return 0 < len(self.prefills) == len(self.sources) and self.query_starts.on_host()[-1] == len(self.targets)

    @property
    def width(self) -> int:
        """A bound on the length of a query."""
        return self.query_starts.longest_run or len(self.targets)

    def parts(self) -> Iterator[tuple[slice, "StateSlots"]]:
        """The tokens and the slots of the stepwise requests, and then those of the chunked ones, without padding."""
        starts = np.array(self.query_starts.on_host())
        for first, end in pairwise(sorted({0, self.prefills.start, self.prefills.stop})):
            own, tokens = starts[first : end + 1] - starts[first], slice(starts[first], starts[end])
            lengths = Lengths(self.query_starts.device[first : end + 1] - tokens.start, own, int(np.diff(own).max()))
            prefills = range(end - first if first in self.prefills else 0)
            yield (
                tokens,
                StateSlots(lengths, self.sources[first:end], self.targets[tokens], prefills, self.may_be_fresh),
            )

    def by_request(self) -> tuple[Tensor, Tensor]:
        """Each request's tokens and their targets, both [R, width]. Past a query's end, the target is -1."""
        starts = self.query_starts.device
        tokens = starts[:-1, None] + torch.arange(self.width, device=starts.device)
        is_past, tokens = tokens >= starts[1:, None], tokens.clamp(max=len(self.targets) - 1)
        return tokens, self.targets[tokens].masked_fill(is_past, -1)

    def packed(self, by_request: Tensor) -> Tensor:
        """Turns results for the tokens of `by_request`, [R, width, ...], into [T, ...]."""
        owners = self.owners()
        in_query = torch.arange(len(owners), device=owners.device) - self.query_starts.device[owners]
        return by_request[owners, in_query.clamp(max=self.width - 1)]

    def owners(self) -> Tensor:
        """[T] Each token's request. Padding tokens get the last one."""
        starts = self.query_starts.device
        tokens = torch.arange(len(self.targets), dtype=starts.dtype, device=starts.device)
        return (tokens[:, None] >= starts[1:-1]).sum(1)  # some devices search slowly

    def last_targets(self) -> Tensor:
        """[R] The target of each request's last token, if all have tokens."""
        return self.targets[self.query_starts.device[1:] - 1]

    @staticmethod
    def read(states: Tensor, blocks: Tensor) -> Tensor:
        """A copy of the states in these blocks, with zeros for -1."""
        return states[blocks.clamp(min=0)].masked_fill_((blocks < 0).view(-1, *[1] * (states.dim() - 1)), 0)

    @staticmethod
    def write(states: Tensor, blocks: Tensor, values: Tensor) -> None:
        """Stores a state in each of these blocks. For -1, block 0 gets its own contents again, so shapes are static."""
        is_kept = (blocks >= 0).view(-1, *[1] * (states.dim() - 1))
        states[blocks.clamp(min=0)] = torch.where(is_kept, values.to(states.dtype), states[0])


@frozen(eq=False)
class Convolution:
    """A causal convolution over time, with a filter for each channel."""

    weight: Tensor
    """[width, channels] in float32. The last row multiplies the present token."""
    bias: Tensor | None = None
    """[channels] in float32."""
    silu: bool = True
    """Whether SiLU is applied to the result."""


@frozen(eq=False, kw_only=True)
class DeltaGates:
    """How the gated delta rule turns a token's `a` and `b` into its decay and its strength of writing."""

    rate: Tensor
    """[value heads] in float32, and negative: `-exp(A_log)`. The decay is `exp(rate * softplus(a + bias))`."""
    bias: Tensor
    """In float32, and with the shape of one token's `a`: `dt_bias`."""
    beta_scale: float = 1.0
    """The strength is `beta_scale * sigmoid(b)`."""

    def log_decay(self, a: Tensor) -> Tensor:
        """In float32, and with the shape of `a`. Other projects call it `g`."""
        return F.softplus(a.float() + self.bias) * (self.rate if a.dim() == 2 else self.rate[:, None])

    def strength(self, b: Tensor) -> Tensor:
        """In float32. Other projects call it `beta`."""
        return self.beta_scale * b.float().sigmoid()


@frozen(eq=False, kw_only=True)
class StateSpace:
    """The parameters of Mamba2's recurrence. Each tensor is [heads] in float32."""

    rate: Tensor
    """Negative: `-exp(A_log)`. The decay is `exp(rate * step)`."""
    step_bias: Tensor
    """`dt_bias`. The step is `softplus(dt + step_bias)`, clamped to `step_range`."""
    skip: Tensor
    """`D`: how much of the input is added to the output."""
    step_range: tuple[float, float] = (0.0, float("inf"))
    """The least and the largest step."""

    def steps(self, dt: Tensor) -> Tensor:
        """In float32, and with the shape of `dt`."""
        return F.softplus(dt.float() + self.step_bias).clamp(*self.step_range)


@frozen(eq=False, kw_only=True)
class GatedNorm:
    """An RMS norm over each group of values, and a gate."""

    gain: Tensor
    """[groups, size] in float32, or [1, size] if the groups share it."""
    eps: float
    """What is added to the mean square before its root is taken."""
    sigmoid: bool = False
    """Whether the gate's activation is the sigmoid. Otherwise it is SiLU."""
    gate_first: bool = False
    """Whether the gate is applied before the norm, as in Mamba2. Otherwise it is applied after it."""
