"""A model's attention, described without vLLM, and the plugins that put layers there."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from attrs import frozen
from torch import Tensor

from runner_strategies.attention import CacheLayer
from runner_strategies.operands import Norm, Rotary, Scoring
from runner_strategies.plugin import Plugin
from runner_strategies.weights import Prepare, Weight


@frozen(eq=False)
class HeadSite:
    """Keys and values for each head. Its layer gets `attend(query, keys, values, out)`, all [T, heads, size]."""

    name: str  # of its cache, whose entry is a key and then a value
    key_size: int
    value_size: int
    scoring: Scoring


@frozen(init=False)
class LatentSizes:
    """The sizes of one layer of latent attention, on this rank."""

    heads: int
    """The number of query heads."""
    rank: int
    """The size of the latent: `kv_lora_rank`."""
    nope: int
    """The part of a head's query and key that is not rotated: `qk_nope_head_dim`."""
    rope: int
    """The part that is rotated: `qk_rope_head_dim`."""
    value: int
    """The size of a head's value: `v_head_dim`."""

    def __init__(
        self, *, heads: int, rank: int, nope: int = 0, rope: int, value: int, plain: int | None = None
    ) -> None:
        self.__attrs_init__(heads, rank, nope if plain is None else plain, rope, value)

    @property
    def plain(self) -> int:
        """An older name for `nope`. The constructor takes it too."""
        return self.nope


@frozen(eq=False, kw_only=True)
class IndexerSite:
    name: str  # of its cache, whose entry is one key
    query: Weight
    key_and_gains: Weight  # one key for all heads, then a gain for each
    key_norm: Norm
    rotary: Rotary


@frozen(eq=False, kw_only=True)
class LatentSite:
    """DeepSeek's attention. Its layer gets `attend(hidden, positions, out)`, and fills [T, heads, value size]."""

    name: str  # of its cache, whose entry is the latent and then the rope key
    rope_name: str | None = None  # of a second cache that takes the rope key, if the backend wants it apart
    sizes: LatentSizes
    dtype: torch.dtype
    scale: float
    down: Weight  # to [query rank +] latent rank + rope size
    query_norm: Norm | None
    query_up: Weight
    latent_norm: Norm
    latent_up: Weight  # to each head's plain key and value
    rotary: Rotary
    indexer: IndexerSite | None = None  # in a sparse model, unless the layer shares the index of one before it
    selection: Tensor | None = None  # [most tokens, k] int32, one buffer for all of a sparse model's layers


class Attention(Plugin):
    """Implements `serves_attention` and `build_metadata`. Its `vllm_adapter` finds the sites in vLLM's model."""

    role = "attention"
    prefills_alike_in_graphs: ClassVar[bool] = False  # a captured prefill is no more work than an eager one

    def make_layers(self, site: HeadSite | LatentSite, prepare: Prepare) -> Sequence[CacheLayer]:
        """A layer for each of the site's caches. The first is the one that attends, and is bound last."""
        raise NotImplementedError
