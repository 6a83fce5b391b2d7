"""A device, as the runner and its plugins see it. They ask for operations, and never test for a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

import torch
from attrs import evolve
from torch import Tensor

from runner_strategies.adapters import AdapterOperations
from runner_strategies.cache_formats import CacheFormat, QuantizedCache
from runner_strategies.component import Component
from runner_strategies.dispatch_operations import DispatchOperations
from runner_strategies.engine import EngineTraits, GraphMode
from runner_strategies.errors import Refusal
from runner_strategies.experts import DeviceAllToAll, ExpertSite
from runner_strategies.operands import KVCache, LatentProlog
from runner_strategies.operations import Operations
from runner_strategies.platform import DevicePlatform
from runner_strategies.ranks import Group
from runner_strategies.recurrent_operations import RecurrentOperations
from runner_strategies.rounding import InputQuantization
from runner_strategies.weights import AnyWeight, Prepare, Weight, tensors_by_matrix

Packing = Literal["never", "quantized", "always"]
"""Which weights are given to `Backend.pack`."""


class Backend(Component, Operations, RecurrentOperations, DispatchOperations, AdapterOperations):
    """A device's runtime, the operations that run on it, and the layouts of its weights and caches.

    A subclass must set `device`, and implement `memory`, `graph_pool`, `allocate`, `upload` and `download`. All else
    has a default. It speeds an operation up by declaring a `kernel` for it.
    """

    role = "backend"
    platform: ClassVar[DevicePlatform | None] = DevicePlatform()
    """What vLLM must know of the device. None if vLLM has a platform of its own for it."""
    default_packing: Packing = "never"
    """Which weights are packed if the profile does not say."""
    default_graph_mode: ClassVar[GraphMode] = "full_decode_only"
    """The graph mode that is used if the profile names none. With `cheap_padding`, "full" may take its place."""
    default_graph_update: ClassVar[str] = "static_buffers"
    """The graph-update plugin that is used if the profile names none."""
    free_tokens: ClassVar[int] = 6
    """About how many tokens a step computes in the time it takes to read the weights. It limits adaptive drafting."""
    cheap_padding: ClassVar[bool] = False
    """Whether products with packed weights skip a graph's padding tokens."""
    needs_host_params: ClassVar[bool] = False
    """Whether its graphs freeze lengths into launches, and so need a graph update like `host_params`."""
    block_size: ClassVar[int | None] = None
    """The size of a cache block, if its kernels take only one."""
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16, torch.float16)
    """The types in which a model can run on it."""
    rope_apart: ClassVar[bool] = False
    """Whether a latent cache keeps its rope keys in pages of their own. If so, it must override `kv_cache`."""

    def check_engine(self, engine: EngineTraits) -> None:
        """Raises `Refusal` for what this backend cannot do."""
        if engine.model.dtype not in self.dtypes:
            usable = str(self.dtypes[0]).removeprefix("torch.")
            raise Refusal(f"this backend does not compute in {engine.model.dtype}; set --dtype {usable}")
        if self.block_size not in (None, engine.block_size):
            raise Refusal(f"this backend needs --block-size {self.block_size}, not {engine.block_size}")

    def check_graphs(self) -> None:
        """Raises `Refusal` if graphs cannot be captured here. It is called only if the engine will use them."""

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """How it prefers to round the input of a weight whose checkpoint has an `input_quantization`, or None not to.

        It is asked unless the profile sets `activations` under `[weights]`. The weight may be on the meta device.
        """
        return None

    def pack(self, weight: Weight) -> AnyWeight:
        """The weight in the layout of this backend's kernels, or unchanged if they do not take it.

        A weight on the meta device must stay there, since memory is planned with such weights.
        """
        return weight

    @contextmanager
    def editing(self, weight: AnyWeight) -> Iterator[list[Tensor]]:
        """The tensors of a stack that are indexed by matrix. What the block writes into them changes it in place.

        A backend overrides this if a matrix of its packed stacks cannot be read or written by an index.
        """
        yield tensors_by_matrix(weight, len(weight.values))

    def device_all_to_all(self, site: ExpertSite, group: Group) -> DeviceAllToAll | None:
        """The device's own all-to-all for a layer whose tokens differ on all ranks of `group`, if it has one.

        All those ranks call it together. It raises `Refusal` for a layer that its kernels can never take.
        """
        return None

    def prepare_prolog(self, prolog: LatentProlog, prepare: Prepare) -> LatentProlog:
        """Turns unpacked weights into those that `latent_prolog` takes, which are packed under every policy."""
        weights = {name: prepare(getattr(prolog, name), always_pack=True) for name in ("down", "query_up", "absorb")}
        return evolve(prolog, **weights)  # type: ignore[arg-type]

    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        """Lays a cache out in `pages`, which is [blocks, heads, block size, entry size].

        An entry holds a key and then a value. If it has room only for the key, the cache is latent. `rope_pages` is
        given only to a backend with `rope_apart`, and not in a model with recurrent layers.
        """
        values = pages[..., :value_size] if pages.shape[-1] == key_size else pages[..., key_size:]
        return KVCache(pages[..., :key_size], values)

    def quantized_cache(self, pages: Tensor, format: CacheFormat, rope_pages: Tensor | None = None) -> KVCache:
        """Lays a cache of this format out in `pages`, which is uint8 [blocks, heads, block size, bytes].

        An entry has room for both parts, unless `rope_pages` is given for the keys' part. A block's data must stay
        within that block's bytes, as blocks are copied and sent whole.
        """
        return QuantizedCache.within(format, pages, rope_pages)

    def check_cache_format(self, format: CacheFormat) -> None:
        """Raises `Refusal` for a format that the device cannot hold or convert."""

    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        """A temporary latent cache with the sizes of `like`, whose slots from 0 hold this many tokens."""
        keys = self.empty(1, 1, tokens, like.key_size, dtype=like.dtype)
        return KVCache(keys, keys[..., : like.value_size])

    def adopt_blocks(self, cache: KVCache, blocks: Tensor) -> None:
        """Converts blocks that a prefill node has sent to this node's layout, if that differs."""
