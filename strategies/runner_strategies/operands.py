"""The records that backend operations take and return."""

from enum import IntEnum

from attrs import frozen
from torch import Tensor

from runner_strategies.weights import AnyWeight


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


@frozen(eq=False)
class Norm:
    gain: Tensor  # [size] float32
    eps: float
    bias: Tensor | None = None  # [size] float32
    centred: bool = False  # layer norm rather than RMS norm


@frozen(eq=False)
class Rotary:
    table: Tensor  # [positions, size]: the cosines, then the sines
    interleaved: bool  # pairs are neighbours, not half a head apart


@frozen(eq=False)
class KVCache:
    """One layer's cache, which only its backend reads. The shapes here are the reference's.

    In a latent cache, the values are the leading part of the keys.
    """

    keys: Tensor  # [blocks, heads, block size, key size]
    values: Tensor  # [blocks, heads, block size, value size]


@frozen(kw_only=True)
class Scoring:
    """How queries and keys become attention weights."""

    scale: float
    window: int = 0  # a token sees at most this many, itself included; 0 for all
    soft_cap: float = 0.0
    causal: bool = True  # the queries are the last of the keys, and see no later one


@frozen(eq=False)
class Partial:
    """Attention over some of the keys. Over none, `out` is 0 and `lse` is minus infinity."""

    out: Tensor  # [T, heads, value size]
    lse: Tensor  # [T, heads] float32 log-sum-exp of the scores


@frozen(eq=False, kw_only=True)
class LatentProlog:
    """All that lies between a hidden state and latent attention."""

    down: AnyWeight  # to [query rank +] latent rank + rope size
    query_norm: Norm | None  # None without the query's low-rank step
    query_up: AnyWeight  # to heads * (plain size + rope size)
    absorb: AnyWeight  # per head: plain size to latent rank
    latent_norm: Norm
    rotary: Rotary
    heads: int


@frozen(eq=False, kw_only=True)
class Routing:
    """How a token chooses its experts."""

    top_k: int
    sigmoid: bool = False  # softmax otherwise
    bias: Tensor | None = None  # [experts] float32; steers the choice, not the weights
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0
    local_ids: Tensor | None = None  # [experts] each one's index on this rank, or -1 for another rank's


@frozen(eq=False)
class Choice:
    """How each row of logits becomes a token. Every field is [rows]."""

    temperature: Tensor  # float32; 0 takes the largest logit
    top_k: Tensor
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    seeds: Tensor
    positions: Tensor
