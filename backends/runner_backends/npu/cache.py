"""The KV cache as Ascend's operators want it: contiguous tensors of [blocks, block size, heads, size]."""

import torch
from attrs import frozen
from torch import Tensor

from runner_backends.npu.memo import PassMemo
from runner_strategies import KVCache, Refusal

NZ_LANES = 16


@frozen(eq=False)
class NpuCache(KVCache):
    """A cache in Ascend's plain layout (ND), or in NZ: [blocks, 1, size / 16, block size, 16]."""

    rope: Tensor | None = None
    """A latent cache's rope keys. `keys` and `values` are then both the latent."""
    stride: int = 1
    """How many of these tensors' blocks make one of the scheduler's."""

    @property
    def is_nz(self) -> bool:
        """Whether the tensors are in NZ."""
        return self.keys.dim() == 5

    @property
    def heads(self) -> int:
        """The number of KV heads."""
        return 1 if self.is_nz else self.keys.shape[2]

    @property
    def block_size(self) -> int:
        """The number of tokens in a block."""
        return self.keys.shape[3 if self.is_nz else 1]

    @property
    def key_size(self) -> int:
        """The size of one head's key, with its rope part."""
        return self._size(self.keys) + (0 if self.rope is None else self._size(self.rope))

    @property
    def value_size(self) -> int:
        """The size of one head's value."""
        return self._size(self.values)

    def _size(self, tensor: Tensor) -> int:
        return tensor.shape[2] * NZ_LANES if self.is_nz else tensor.shape[3]

    def table(self, blocks: Tensor) -> Tensor:
        """The scheduler's block ids as the operators take them. Block 0 stands in for one that is not allocated."""
        blocks = blocks.clamp(min=0).int()
        return blocks if self.stride == 1 else blocks * self.stride

    def slots(self, memo: PassMemo, slots: Tensor) -> Tensor:
        """The scheduler's slots as the operators take them. They take no negative one, so padding goes to block 0."""
        size = self.block_size
        dtype = torch.int32 if self.rope is None else torch.int64  # the prolog's operators take only int64

        def make() -> Tensor:
            narrow = slots.int()  # dividing int64 would run on the slow AI CPU
            spare = torch.arange(len(slots), dtype=torch.int32, device=slots.device) % size
            spread = narrow if self.stride == 1 else narrow.add(narrow // size, alpha=size * (self.stride - 1))
            return torch.where(narrow < 0, spare, spread).to(dtype)

        return memo.get(self, slots, ("slots", size, self.stride, dtype), make)

    def gather(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """See `KVCache.gather`."""
        blocks, offsets = torch.broadcast_tensors(blocks * self.stride, offsets)

        def read(cache: Tensor) -> Tensor:
            if not self.is_nz:
                return cache[blocks, offsets]
            # Indexing dimensions that are not neighbours would run on the slow AI CPU.
            tiles = torch.arange(cache.shape[2], device=cache.device) + blocks[..., None] * cache.shape[2]
            return cache.view(-1, NZ_LANES)[tiles * self.block_size + offsets[..., None]].flatten(-2)[..., None, :]

        keys = read(self.keys)
        values = keys if self.values is self.keys else read(self.values)
        return keys if self.rope is None else torch.cat([keys, read(self.rope)], dim=-1), values

    def scatter(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """See `KVCache.scatter`."""
        self.write(blocks * self.stride * self.block_size + offsets, keys, values)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """Stores tokens in slots that are numbered as `slots` returns them."""
        second = self.values
        if self.rope is not None:
            (keys, values), second = keys.tensor_split([self.value_size], dim=2), self.rope
        if values is None:
            torch.ops.npu.npu_scatter_nd_update_(self.keys.flatten(0, 1), slots[:, None], keys.contiguous())
            return
        caches = [tensor.flatten(1, 2) if self.is_nz else tensor for tensor in (self.keys, second)]
        mode = "PA_NZ" if self.is_nz else "Norm"
        torch.ops.npu.npu_scatter_pa_kv_cache(keys.contiguous(), values.contiguous(), *caches, slots, cache_mode=mode)


def lay_out(pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None, *, nz: bool) -> NpuCache:
    """Views the memory of `pages` in Ascend's layout. Only a latent cache with `rope_pages` can be in NZ."""
    blocks, heads, block_size, entry = pages.shape
    if not pages.is_contiguous():
        raise Refusal("the npu backend needs each layer's cache in one piece, so under dcp all layers must be sharded")
    if rope_pages is not None:
        shape = (blocks, 1, -1, block_size, NZ_LANES) if nz else (blocks, block_size, 1, -1)
        latent = pages.view(shape)
        return NpuCache(latent, latent, rope_pages.view(shape))
    if entry == key_size >= value_size:  # no attention operator reads a latent that lies beside its rope key
        keys = pages.view(blocks, block_size, heads, entry)
        return NpuCache(keys, keys if value_size == entry else keys[..., :value_size])
    if not entry == 2 * key_size == 2 * value_size:
        raise Refusal(f"the npu backend needs keys and values of one size, not {key_size} and {value_size}")
    # A connector needs each page in one piece. So a page's keys are an even block here, and its values the next.
    halves = pages.view(2 * blocks, block_size, heads, key_size)
    return NpuCache(halves[:-1], halves[1:], stride=2)


def scratch(like: KVCache, tokens: int, *, nz: bool) -> NpuCache:
    """An uninitialised latent cache with the sizes and the type of `like`, and with room for this many tokens."""
    shape = -(-tokens // like.block_size), 1, like.block_size
    sizes = like.value_size, like.key_size - like.value_size
    latent, rope = (like.keys.new_empty(*shape, size, dtype=like.dtype) for size in sizes)
    return lay_out(latent, like.key_size, like.value_size, rope, nz=nz)


def read_latents(cache: NpuCache, blocks: Tensor, start: int, end: int) -> Tensor:
    """A run of one request's keys, from a latent cache that is not in NZ."""
    assert cache.rope is not None
    table = cache.table(blocks)
    parts = [tensor.new_empty(end - start, *tensor.shape[2:]) for tensor in (cache.keys, cache.rope)]
    count, offset = (table.new_full((1,), number) for number in (end - start, start))
    torch.ops.npu.npu_gather_pa_kv_cache(cache.keys, cache.rope, table[None], count, *parts, seq_offset=offset)
    return torch.cat(parts, dim=2)


def convert_to_nz(cache: NpuCache, blocks: Tensor) -> None:
    """Rearranges, in place, blocks that a node with an ND cache has sent."""
    assert cache.rope is not None
    for tensor in (cache.keys, cache.rope):
        tensor[blocks] = tensor[blocks].view(len(blocks), 1, cache.block_size, -1, NZ_LANES).transpose(2, 3)
