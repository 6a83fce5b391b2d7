"""What a device must provide. Strategies ask for these operations and never test for a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar, Literal, Protocol

import numpy as np
import torch
from attrs import evolve, frozen
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.component import Component
from runner_strategies.dispatch import KernelTable
from runner_strategies.engine import EngineTraits
from runner_strategies.errors import Refusal
from runner_strategies.operands import (
    Activation,
    Choice,
    KVCache,
    LatentProlog,
    Norm,
    Partial,
    Rotary,
    Routing,
    Scoring,
)
from runner_strategies.platform import DevicePlatform
from runner_strategies.weights import AnyWeight, Prepare, Weight

Packing = Literal["never", "quantized", "always"]


class DeviceGraph(Protocol):
    """Launches recorded with their addresses and by-value arguments."""

    @property
    def callbacks(self) -> int:
        """Nodes that run Python when replayed."""

    def replay(self) -> None: ...


class GraphPool(Protocol):
    """Memory shared by graphs that never run at the same time."""

    @property
    def size(self) -> int:
        """Bytes in use at the peak."""

    def record(self) -> AbstractContextManager[DeviceGraph]:
        """Records the work of the block without doing it. Tensors made there come from this pool."""

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        """The same memory, without keeping it from later captures."""


@frozen
class DeviceMemory:
    total: int
    free: int
    modest_kv: int | None = None  # the default KV cache size, on a device that other programs share


class Backend(Component, KernelTable, ABC):
    """Any operation may be recorded in a graph. A tensor's last dimension is always dense."""

    role = "backend"
    device: torch.device
    platform: ClassVar[DevicePlatform | None] = DevicePlatform()  # None if vLLM has a platform of its own for it
    default_packing: Packing
    default_graph_update: ClassVar[str] = "static_buffers"
    free_tokens: ClassVar[int]  # about how many tokens a step computes in the time it takes to read the weights
    cheap_padding: ClassVar[bool] = False  # products with packed weights skip a graph's padding tokens
    shares_host_memory: ClassVar[bool] = False  # NumPy and its kernels may use each other's memory at any time
    needs_host_params: ClassVar[bool] = False  # its graphs work only with such a graph update
    block_size: ClassVar[int | None] = None  # if its kernels take only one
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16, torch.float16)
    rope_apart: ClassVar[bool] = False  # whether a latent cache keeps its rope keys in pages of their own

    def check_engine(self, engine: EngineTraits) -> None:
        """Raises `Refusal` for what this backend cannot do."""
        if engine.model.dtype not in self.dtypes:
            raise Refusal(
                f"this backend does not compute in {engine.model.dtype}; set --dtype {str(self.dtypes[0])[6:]}"
            )
        if self.block_size not in (None, engine.block_size):
            raise Refusal(f"this backend needs --block-size {self.block_size}, not {engine.block_size}")

    @abstractmethod
    def share_machine(self, ranks: int) -> None:
        """Says, before anything is allocated, how many ranks run on this machine."""

    @abstractmethod
    def memory(self) -> DeviceMemory: ...

    @abstractmethod
    def graph_pool(self) -> GraphPool: ...

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Long-lived zeroed bytes, as int8."""

    @abstractmethod
    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """The array on the device, without waiting. The caller must not change it afterwards."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host; the returned function waits for it."""

    @abstractmethod
    def pack(self, weight: Weight) -> AnyWeight:
        """The weight in this backend's fastest layout. One on the meta device stays there, for planning."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[..., inputs] -> [..., outputs], in `dtype` or else that of `x`. The bias is float32."""

    @abstractmethod
    def linear_per_head(self, x: Tensor, weight: AnyWeight, out: Tensor) -> None:
        """[T, heads, inputs] -> [T, heads, outputs], with one matrix for each head."""

    @abstractmethod
    def embed(self, ids: Tensor, weight: AnyWeight) -> Tensor: ...

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """When gated, the activated first half of each row times its second half."""

    def gated_linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None, activation: Activation) -> Tensor:
        """`linear` of [T, inputs], and then a gated `activate`."""
        return self.activate(self.linear(x, weight, bias), activation, gated=True)

    @abstractmethod
    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """Rotates the leading part of each head of [T, heads, size], in place. It may reorder those lanes."""

    @abstractmethod
    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        """Lays a cache out in [blocks, heads, block size, entry]. An entry of `key_size` makes it latent."""

    @abstractmethod
    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        """A latent cache of the same layout, whose slots from 0 hold this many tokens."""

    def adopt_blocks(self, cache: KVCache, blocks: Tensor) -> None:
        """Brings blocks that a prefill node has sent into this node's layout."""

    @abstractmethod
    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None: ...

    @abstractmethod
    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """[end - start, heads, key size]: a run of one request's keys, given its row of the block table."""

    @abstractmethod
    def paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        """Attention of [T, heads, key size] over the cache, or over the positions `selected` for each token.

        The log-sum-exp is promised only where `sequences` has `visible`. Padding tokens get any values.
        """

    @abstractmethod
    def attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        """Attention of one request over keys and values given as [tokens, heads, size]."""

    @abstractmethod
    def merge(self, first: Partial, second: Partial) -> Partial:
        """Attention over the keys of both parts."""

    def prepare_prolog(self, prolog: LatentProlog, prepare: Prepare) -> LatentProlog:
        """From plain weights to those that `latent_prolog` takes, which are packed under every policy."""
        weights = {name: prepare(getattr(prolog, name), always_pack=True) for name in ("down", "query_up", "absorb")}
        return evolve(prolog, **weights)  # type: ignore[arg-type]

    @abstractmethod
    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Caches each token's latent. Returns the absorbed query, and what `query_up` was applied to."""

    @abstractmethod
    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """Fills int32 [T, k] with the positions whose sum of weight * relu(query . key) is highest, then -1.

        `scores`, float32 [T, k], gets those sums, then minus infinity.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Weights and ids of each token's experts, both [T, top_k], from float32 logits."""

    @abstractmethod
    def experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        """The weighted sum of the chosen SwiGLU experts, plus the shared experts' answer. An id of -1 adds nothing."""

    def peaks(self, logits: Tensor, out: Tensor) -> None:
        """Fills float32 [rows] with each row's largest logit, or with NaN if the row holds one."""
        torch.amax(logits, 1, out=out)

    @abstractmethod
    def truncate(self, logits: Tensor, choice: Choice) -> None:
        """Applies temperature, min-p, top-k and top-p to float32 logits, in that order and in place."""

    @abstractmethod
    def pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        """One valid token per row: a draw that depends only on seed and position, or the largest logit."""
