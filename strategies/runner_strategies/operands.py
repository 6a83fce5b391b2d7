"""The records that operations take and return. `T` in a shape is the number of tokens."""

from enum import IntEnum
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from attrs import evolve, field, frozen
from torch import Tensor

from runner_strategies.adapters import LayerAdapters, LowRank
from runner_strategies.batch import Sequences
from runner_strategies.dispatch import Extensible
from runner_strategies.lengths import Lengths
from runner_strategies.weights import AnyWeight


def _in_use(**features: object) -> frozenset[str]:
    return frozenset(name for name, is_used in features.items() if is_used)


class Activation(Extensible, IntEnum):
    """An MLP's activation function."""

    SILU = 0
    """`x * sigmoid(x)`."""
    GELU = 1
    """The exact GELU."""
    GELU_TANH = 2
    """GELU's approximation by tanh."""
    RELU2 = 3
    """`relu(x) ** 2`."""

    @cached_property
    def extensions(self) -> frozenset[str]:
        """`relu2` for that one. A kernel gets it only if it names that under `honours`."""
        return _in_use(relu2=self is Activation.RELU2)

    def of(self, x: Tensor) -> Tensor:
        """The activation of each value, in plain torch."""
        if self is Activation.SILU:
            return F.silu(x)
        if self is Activation.RELU2:
            return F.relu(x).square()
        return F.gelu(x, approximate="tanh" if self is Activation.GELU_TANH else "none")


@frozen(eq=False)
class Norm:
    """An RMS norm or a layer norm over the last dimension."""

    gain: Tensor
    """[size] in float32: what the normalised values are multiplied by."""
    eps: float
    """What is added to the mean square before its root is taken."""
    bias: Tensor | None = None
    """[size] in float32: what is added at the end."""
    centred: bool = False
    """Whether the mean is subtracted first, which makes it a layer norm."""
    in_place: bool = False
    """Whether `add_normalize` may write its results over its operands."""
    _rounded_gain: Tensor | None = field(default=None, init=False, repr=False)

    def prepared_for(self, dtype: torch.dtype) -> "Norm":
        """The same norm, for which `gain_in(dtype)` costs nothing. Call it while the model loads."""
        prepared = evolve(self)
        object.__setattr__(prepared, "_rounded_gain", self.gain.to(dtype))
        return prepared

    def gain_in(self, dtype: torch.dtype) -> Tensor:
        """The gain in this type. Do not keep it: inside a capture, a conversion is only recorded."""
        rounded = self._rounded_gain
        return rounded if rounded is not None and rounded.dtype == dtype else self.gain.to(dtype)


@frozen(eq=False)
class Rotary:
    """A rotary position embedding (rope)."""

    table: Tensor
    """[positions, rotated size]: each position's cosines, and then its sines."""
    interleaved: bool
    """Whether the two lanes of a pair are neighbours (GPT-J style), not half the rotated size apart (NeoX style)."""


@frozen(eq=False)
class KVCache:
    """One layer's paged cache. In a latent cache, the values are the leading part of the keys.

    The portable defaults use only its properties, `gather` and `scatter`. So a cache format is an attrs subclass that
    overrides those. A kernel accepts only the exact type that it was written for.
    """

    keys: Tensor
    """[blocks, heads, block size, key size]. A subclass may choose another shape."""
    values: Tensor
    """[blocks, heads, block size, value size]. A subclass may choose another shape."""

    @property
    def heads(self) -> int:
        """The number of KV heads."""
        return self.keys.shape[1]

    @property
    def block_size(self) -> int:
        """The number of tokens in a block."""
        return self.keys.shape[2]

    @property
    def key_size(self) -> int:
        """The size of one head's key."""
        return self.keys.shape[3]

    @property
    def value_size(self) -> int:
        """The size of one head's value."""
        return self.values.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        """The type that `gather` returns and `scatter` takes, which is the model's."""
        return self.keys.dtype

    def gather(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values at these offsets of these blocks: [...] -> [..., heads, size].

        No block is negative. It may be captured in a graph, so it must not read a tensor's values on the host.
        """
        keys = self.keys[blocks, :, offsets]
        is_latent = self.values.data_ptr() == self.keys.data_ptr() and self.values.stride() == self.keys.stride()
        return keys, keys[..., : self.values.shape[3]] if is_latent else self.values[blocks, :, offsets]

    def scatter(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """Stores [T, heads, size] at these offsets of these blocks, under the same rules as `gather`.

        A latent cache gets no `values`.
        """
        self.keys[blocks, :, offsets] = keys
        if values is not None:
            self.values[blocks, :, offsets] = values

    @staticmethod
    def of_one_request(keys: Tensor, values: Tensor, queries: int) -> tuple["KVCache", Sequences]:
        """Views [tokens, heads, size] as a cache of one block, so that a paged kernel can serve `Backend.attention`."""
        query_starts = Lengths(torch.arange(2, device=keys.device) * queries)
        kv_lens = Lengths(torch.full((1,), len(keys), device=keys.device))
        block_table = torch.zeros(1, 1, dtype=torch.int32, device=keys.device)
        cache = KVCache(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
        return cache, Sequences(query_starts, kv_lens, block_table, slots=block_table[0])


@frozen(kw_only=True)
class Scoring(Extensible):
    """How queries and keys become attention weights."""

    scale: float
    """What each product of a query and a key is multiplied by."""
    window: int = 0
    """The sliding window: a token sees at most this many keys, its own included. 0 means all."""
    soft_cap: float = 0.0
    """If not 0, a score becomes `soft_cap * tanh(score / soft_cap)`."""
    causal: bool = True
    """Whether the queries are the last of the keys, and see no later key."""
    chunk: int = 0
    """If not 0, a request's positions form chunks of this many, and a token sees only its own, as in Llama 4."""
    alibi_slopes: Tensor | None = field(default=None, eq=id)
    """[heads] in float32, for ALiBi. After the soft cap, a score loses this for each position that its key is back."""

    @cached_property
    def extensions(self) -> frozenset[str]:
        """Those of `chunk` and `alibi` that apply. A kernel names them under `honours`."""
        return _in_use(chunk=self.chunk, alibi=self.alibi_slopes is not None)


@frozen(eq=False)
class Partial:
    """Attention over some of the keys. Over no keys, `out` is 0 and `lse` is minus infinity."""

    out: Tensor
    """[T, heads, value size]"""
    lse: Tensor
    """[T, heads] in float32: the log-sum-exp of the scores."""


class PrologOperations(Protocol):
    """The operations of a `Backend` that the prolog's steps call."""

    def linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None) -> Tensor:
        """See `Backend.linear`."""

    def linear_per_head(self, x: Tensor, weight: AnyWeight, out: Tensor) -> None:
        """See `Backend.linear_per_head`."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """See `Backend.normalize`."""

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """See `Backend.rotate`."""

    def rotate_pair(self, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """See `Backend.rotate_pair`."""


@frozen(eq=False)
class LatentAdapters:
    """The LoRA adapters of the projections that a `LatentSite` has taken. Any of them may be None."""

    down: LayerAdapters | None
    """Those of the site's `down`."""
    query_up: LayerAdapters | None
    """Those of its `query_up`."""
    latent_up: LayerAdapters | None
    """Those of its `latent_up`."""

    def add_absorbed_keys(self, out: Tensor, nope_query: Tensor) -> None:
        """Adds the term of `latent_up`'s adapters to a query that has moved into the latent's space."""
        if self.latent_up is not None:
            a, b = self._by_head(self.latent_up.low_rank, out.shape[1])
            self._add(self.latent_up, out, nope_query, b[..., : nope_query.shape[2]], a)

    def add_absorbed_values(self, out: Tensor, latents: Tensor) -> None:
        """Adds their term to each head's value, given the latent that the head has attended to."""
        if self.latent_up is not None:
            a, b = self._by_head(self.latent_up.low_rank, out.shape[1])
            self._add(self.latent_up, out, latents, a, b[..., -out.shape[2] :])

    @staticmethod
    def _by_head(whole: LowRank, heads: int) -> tuple[Tensor, Tensor]:
        """Views: all heads share A, and each has its own columns of B."""
        return whole.down.expand(-1, heads, -1, -1), whole.up[:, 0].unflatten(2, (heads, -1)).transpose(1, 2)

    @staticmethod
    def _add(adapters: LayerAdapters, out: Tensor, x: Tensor, down: Tensor, up: Tensor) -> None:
        adapters.add_to(out, x, view=evolve(adapters.low_rank, down=down, up=up, widths=(up.shape[3],)))


@frozen(eq=False, kw_only=True)
class LatentProlog:
    """The weights and the steps between a hidden state and latent attention (MLA).

    The "query source" is what `query_up` is applied to: the normalised low-rank query, or else the hidden state.
    """

    down: AnyWeight
    """Hidden state -> [query rank +] latent rank + rope size."""
    query_norm: Norm | None
    """The norm of the low-rank query. None in a model that has no query rank."""
    query_up: AnyWeight
    """Query source -> heads * (nope size + rope size)."""
    absorb: AnyWeight
    """For each head, nope size -> latent rank: the key's up-projection, applied to the query instead."""
    latent_norm: Norm
    """The norm of the latent."""
    rotary: Rotary
    """The rope of the query's and the key's rope parts."""
    heads: int
    """The number of query heads on this rank."""
    down_bias: Tensor | None = None
    """The float32 bias of `down`. A kernel that does not call `project` must check this."""
    query_up_bias: Tensor | None = None
    """The same for `query_up`."""
    adapters: LatentAdapters | None = None
    """The steps below apply them. Only a `latent_prolog` kernel that honours `adapters` is given any."""

    @property
    def latent_rank(self) -> int:
        """The size of the latent."""
        return self.latent_norm.gain.shape[0]

    @property
    def rope_size(self) -> int:
        """The size of the rotated part of a query or key."""
        return self.rotary.table.shape[1]

    def project_down(self, backend: PrologOperations, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The low-rank query, and the latent with its rope key. Neither is normalised or rotated yet."""
        both, entry_size = backend.linear(hidden, self.down, self.down_bias), self.latent_rank + self.rope_size
        if self.adapters and self.adapters.down:
            self.adapters.down.add_to(both, hidden)
        return both[:, :-entry_size], both[:, -entry_size:]

    def project(self, backend: PrologOperations, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unrotated query as [T, heads, nope + rope], `project_down`'s latent, and the query source."""
        low_rank_query, latent = self.project_down(backend, hidden)
        source = hidden if self.query_norm is None else backend.normalize(low_rank_query, self.query_norm)
        query = backend.linear(source, self.query_up, self.query_up_bias)
        if self.adapters and self.adapters.query_up:
            self.adapters.query_up.add_to(query, source)
        return query.unflatten(1, (self.heads, -1)), latent, source

    def project_and_rotate(
        self, backend: PrologOperations, hidden: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated query, each token's cache entry as [T, 1, latent rank + rope], and the query source."""
        query, latent, source = self.project(backend, hidden)
        latent, rope_key = latent[:, None].tensor_split([self.latent_rank], dim=2)
        backend.rotate_pair(query[..., -self.rope_size :], rope_key, positions, self.rotary)
        return query, torch.cat([backend.normalize(latent, self.latent_norm), rope_key], dim=2), source

    def absorb_nope(self, backend: PrologOperations, query: Tensor) -> Tensor:
        """Like `absorb_query`, but the caller must fill the result's rope part."""
        rank, rope = self.latent_rank, self.rope_size
        absorbed = query.new_empty(query.shape[0], self.heads, rank + rope)
        backend.linear_per_head(query[..., :-rope], self.absorb, absorbed[..., :rank])
        if self.adapters:
            self.adapters.add_absorbed_keys(absorbed[..., :rank], query[..., :-rope])
        return absorbed

    def absorb_query(self, backend: PrologOperations, query: Tensor) -> Tensor:
        """A rotated query in the latent's space, [T, heads, latent rank + rope], where all heads share each key."""
        absorbed = self.absorb_nope(backend, query)
        absorbed[..., self.latent_rank :] = query[..., -self.rope_size :]
        return absorbed


@frozen(eq=False, kw_only=True)
class Routing(Extensible):
    """How a token chooses its experts."""

    top_k: int
    """The number of experts that each token chooses."""
    sigmoid: bool = False
    """Whether scores are the sigmoid of the logits, not their softmax."""
    bias: Tensor | None = None
    """[experts] in float32. It is added to the scores for the choice, but not for the weights."""
    groups: int = 1
    """The number of equal groups that the experts form."""
    top_groups: int = 1
    """A token chooses only within this many best groups."""
    renormalize: bool = False
    """Whether the chosen experts' weights are scaled to sum to 1."""
    scale: float = 1.0
    """What the weights are multiplied by at the end."""
    local_ids: Tensor | None = None
    """[experts]: each expert's index on this rank, or -1 if another rank holds it."""
    expert_scales: Tensor | None = None
    """[experts] in float32: what each expert's weight is multiplied by at the end, as in Gemma 4."""

    @cached_property
    def extensions(self) -> frozenset[str]:
        """`expert_scales`, if it has those. A kernel names that under `honours`."""
        return _in_use(expert_scales=self.expert_scales is not None)


@frozen(eq=False, kw_only=True)
class ExpertMLP(Extensible):
    """How experts differ from plain SwiGLU. Between their two products is `activation(gate) * (up + up_offset)`."""

    activation: Activation = Activation.SILU
    """The gate's activation."""
    alpha: float = 1.0
    """For SiLU: it becomes `gate * sigmoid(alpha * gate)`."""
    limit: float = 0.0
    """If not 0, the gate is first clamped to at most this, and `up` to this in both directions."""
    up_offset: float = 0.0
    """What is added to `up`."""
    gate_up_bias: Tensor | None = None
    """[experts, outputs] in float32: the bias of the first product, whose first half is the gate."""
    down_bias: Tensor | None = None
    """[experts, outputs] in float32: the bias of the second product."""
    gated: bool = True
    """If not, the first product has no second half, and only the activation lies between the products."""
    limits_activated: bool = False
    """Whether `limit` clamps the gate after its activation, not before."""

    @cached_property
    def extensions(self) -> frozenset[str]:
        """Those of `ungated`, `limits_activated` and `relu2` that apply. A kernel names them under `honours`."""
        return self.activation.extensions | _in_use(ungated=not self.gated, limits_activated=self.limits_activated)

    def between_products(self, both: Tensor) -> Tensor:
        """The second product's input, in plain torch, from the first one's output."""
        gate, up = both.chunk(2, dim=-1) if self.gated else (both, None)
        if self.limit and not self.limits_activated:
            gate = gate.clamp(max=self.limit)
        if self.activation == Activation.SILU and self.alpha != 1:
            gate = gate * torch.sigmoid(self.alpha * gate)
        else:
            gate = self.activation.of(gate)
        if self.limit and self.limits_activated:
            gate = gate.clamp(max=self.limit)
        if up is None:
            return gate
        if self.limit:
            up = up.clamp(-self.limit, self.limit)
        return gate * (up + self.up_offset if self.up_offset else up)


@frozen(eq=False)
class Choice:
    """The sampling parameters of each row of logits. Every field is [rows]."""

    temperature: Tensor
    """In float32. 0 takes the largest logit."""
    top_k: Tensor
    """How many of the likeliest tokens are kept. The vocabulary's size or more keeps all."""
    top_p: Tensor
    """In float32: the probability that the kept tokens must reach. 1 keeps all."""
    min_p: Tensor
    """In float32: the least probability that is kept, as a share of the largest. 0 keeps all."""
    seeds: Tensor
    """The request's seed."""
    positions: Tensor
    """The position in the request, which with the seed decides the noise."""
