"""A model's recurrent layers, described without vLLM. Sizes are those on this rank, and T counts tokens."""

from collections.abc import Callable

from attrs import frozen
from torch import Tensor

from runner_strategies.recurrence import Convolution, DeltaGates, StateSpace


@frozen(eq=False, kw_only=True)
class StateSite:
    """A layer whose only state is the window of a short convolution, and the base of the other recurrent sites.

    The model calls `attend(x)` on the layer made for it, with [T, channels]. That returns the convolution.
    """

    name: str
    """The name of its cache, in which each block is one request's state."""
    conv: Convolution
    """The convolution that its input goes through first."""
    lay_out: Callable[[Tensor], tuple[Tensor, ...]]
    """Views the pages that `bind` gets as the convolution's windows, and then the states, if it has any.

    They have the shapes that the backend's operations take, and lie where connectors expect them.
    """


@frozen(eq=False, kw_only=True)
class DeltaSite(StateSite):
    """A layer of the gated delta rule, as in Qwen3-Next and Kimi Linear.

    The model calls `attend(x, a, b)`, which returns [T, value heads, value size]. After the convolution, `x` holds the
    queries, the keys and then the values. `a` and `b` are as in `Backend.delta_rule`.
    """

    key_heads: int
    """The number of heads of the queries and the keys."""
    key_size: int
    """The size of one head's query and key."""
    value_heads: int
    """The number of heads of the values, which is a multiple of `key_heads`."""
    value_size: int
    """The size of one head's value."""
    gates: DeltaGates
    """The parameters of its decay and its strength of writing."""


@frozen(eq=False, kw_only=True)
class StateSpaceSite(StateSite):
    """A Mamba2 layer.

    The model calls `attend(x, dt)`, which returns [T, heads, head size]. After the convolution, `x` holds the `x`, `b`
    and `c` of `Backend.state_space`.
    """

    heads: int
    """The number of heads."""
    head_size: int
    """The size of one head."""
    groups: int
    """The number of groups of heads that share their `b` and `c`."""
    state_size: int
    """The size of one group's `b` and `c`."""
    space: StateSpace
    """The parameters of its recurrence."""
