"""The records that the operations of recurrent layers take. R counts requests, and T tokens."""

from attrs import frozen
from torch import Tensor

from runner_strategies.batch import Lengths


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
    num_decodes: int = 0
    """This many leading requests are decoding: each has a source, and a target for every token. It is 0 in a graph
    that may replay prefill. In a decode graph it is R, with the padding requests, and `longest_run` is set."""
    decode_tokens: int = 0
    """The number of leading tokens that those requests have. In a decode graph it is T, with the padding."""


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
