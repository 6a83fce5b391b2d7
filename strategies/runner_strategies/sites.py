"""A model's attention, described without vLLM, and the plugins that put layers there."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from runner_strategies.attention import CacheLayer
from runner_strategies.cache_formats import CacheFormat
from runner_strategies.dispatch import Extensible
from runner_strategies.operands import LatentAdapters, Norm, Rotary, Scoring
from runner_strategies.plugin import Plugin
from runner_strategies.weights import Prepare, Weight


@frozen(eq=False)
class HeadSite(Extensible):
    """A layer that caches keys and values for each head, as in multi-head and grouped-query attention.

    The model calls `attend(query, keys, values, out)` on the layer made for it. All four are [T, heads, size].
    Queries and keys are already rotated, and there may be fewer KV heads than query heads.
    """

    name: str
    """The name of its cache, in which each entry is a key and then a value."""
    key_size: int
    """The size of one head's query and key."""
    value_size: int
    """The size of one head's value."""
    scoring: Scoring
    """Its scale, window, chunk, soft cap and ALiBi slopes."""
    cache_format: CacheFormat | None = None
    """How its cache is to be stored, if not in the model's type. A layer that does not keep this is refused."""
    sinks: Tensor | None = None
    """[heads] in float32: a score for each head that joins its softmax, as in gpt-oss.

    A layer that honours them keeps them as its `sinks`. Any other is refused.
    """
    shared_kv: bool = False
    """Whether it only reads the cache of an earlier layer, as in Gemma 4. `name` and `cache_format` are that layer's.

    The layer made for it must write nothing, and its `attend` gets None for the keys and the values.
    """
    given_context: bool = False
    """Whether its earlier keys and values come from outside, as a block head's come from the target's hidden states.

    The model then also calls `store(keys, values)` on the layer, which caches them as `attend` does, and reads nothing.
    """

    @property
    def extensions(self) -> frozenset[str]:
        """Those of `chunk`, `alibi`, `shared_kv`, `non_causal` and `given_context` that apply.

        A layer that lacks one in its `honours` is refused.
        """
        own = {"shared_kv": self.shared_kv, "non_causal": not self.scoring.causal, "given_context": self.given_context}
        return self.scoring.extensions | {name for name, applies in own.items() if applies}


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
    """The indexer of a sparse layer, which scores all cached tokens and selects those to attend to."""

    name: str
    """The name of its cache, in which each entry is one key."""
    query: Weight
    """From the low-rank query to the index heads' queries."""
    key_and_gains: Weight
    """From the hidden state to one key for all heads, and then a gain for each head."""
    key_norm: Norm
    """The norm of that key."""
    rotary: Rotary
    """The rope of its queries and keys."""
    query_bias: Tensor | None = None
    """The float32 bias of `query`."""
    key_and_gains_bias: Tensor | None = None
    """The float32 bias of `key_and_gains`."""
    cache_format: CacheFormat | None = None
    """As in `HeadSite`."""


@frozen(eq=False, kw_only=True)
class LatentSite:
    """A layer of DeepSeek's latent attention, with all its weights but the output projection.

    The model calls `attend(hidden, positions, out)` on the layer made for it. `out` is [T, heads, value size].
    """

    name: str
    """The name of its cache, in which each entry is the latent and then the rope key."""
    rope_name: str | None = None
    """The name of a second cache for the rope key, if the backend keeps that apart."""
    sizes: LatentSizes
    """Its sizes on this rank."""
    dtype: torch.dtype
    """The type of its activations."""
    scale: float
    """The factor of its attention scores."""
    down: Weight
    """From the hidden state to the low-rank query if there is one, the latent, and the rope key."""
    query_norm: Norm | None
    """The norm of the low-rank query, or None in a model without one."""
    query_up: Weight
    """To each head's query: `q_b_proj`, or `q_proj`."""
    latent_norm: Norm
    """The norm of the latent."""
    latent_up: Weight
    """From the latent to each head's nope key and value: `kv_b_proj`."""
    rotary: Rotary
    """The rope of its queries and keys."""
    indexer: IndexerSite | None = None
    """Set in a sparse model, unless the layer reuses the selection of an earlier one."""
    selection: Tensor | None = None
    """In a sparse model, an int32 buffer of [most tokens, k] for the selected positions. All layers share it."""
    down_bias: Tensor | None = None
    """The float32 bias of `down`."""
    query_up_bias: Tensor | None = None
    """The float32 bias of `query_up`."""
    cache_format: CacheFormat | None = None
    """As in `HeadSite`."""
    adapters: LatentAdapters | None = None
    """Set if the engine serves LoRA. If the layer never applies these, an adapter that needs them is refused."""


class Attention(Plugin):
    """A plugin that owns some or all of a model's attention layers, or other layers with a cache.

    It implements `build_metadata`, and `serves_attention`, `serves_states` or `claim_layers`. Its `vllm_adapter` finds
    the layers in vLLM's model and describes each as a site.
    """

    role = "attention"
    prefills_alike_in_graphs: ClassVar[bool] = False
    """Whether a captured prefill is no more work than an eager one. If so, graphs may take prefill by default."""

    def make_layers(self, site: Any, prepare: Prepare) -> Sequence[CacheLayer]:
        """A layer for each of the site's caches. The first is the one that attends, and is bound last.

        Our adapters give a `HeadSite`, a `LatentSite` or a `StateSite`. An adapter of your own may give any record.
        """
        raise NotImplementedError

    def reference_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor) -> Tensor:
        """What one layer should give for one whole text, in plain torch. The conformance kit compares with this.

        Override it if the plugin changes the maths. Tensors are float32 [T, heads, size]. `visible` is boolean [T, T],
        and says which keys each query sees in the unchanged model.
        """
        query, keys, values = (x.transpose(0, 1) for x in (query, keys, values))
        out = scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True)
        return out.transpose(0, 1)
