"""The KV cache as Ascend's operators want it: contiguous tensors of [blocks, block size, heads, size]."""

import torch
from attrs import frozen
from torch import Tensor

from runner_strategies import KVCache, Refusal

NZ_LANES = 16


@frozen(eq=False)
class NpuCache(KVCache):
    """A latent cache has its rope keys apart. In NZ, each tensor is [blocks, 1, size / 16, block size, 16]."""

    rope: Tensor | None = None
    stride: int = 1  # of our blocks, for each of the scheduler's

    @property
    def is_nz(self) -> bool:
        return self.keys.dim() == 5

    @property
    def block_size(self) -> int:
        return self.keys.shape[3 if self.is_nz else 1]

    @property
    def heads(self) -> int:
        return 1 if self.is_nz else self.keys.shape[2]

    @property
    def value_size(self) -> int:
        return self.values[0].numel() // (self.block_size * self.heads)

    def table(self, blocks: Tensor) -> Tensor:
        """Block 0 is reserved, and stands in for what is not allocated."""
        return (blocks.clamp(min=0) * self.stride).int()

    def slots(self, slots: Tensor) -> Tensor:
        """A slot must not be negative, so padding is written to block 0."""
        size = self.block_size
        spare = torch.arange(len(slots), device=slots.device) % size
        return torch.where(slots < 0, spare, slots + slots // size * size * (self.stride - 1))

    def gather(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, [..., heads, size], at these places in `table`'s blocks."""

        def read(cache: Tensor) -> Tensor:
            return cache[blocks, 0, :, offsets].flatten(-2)[..., None, :] if self.is_nz else cache[blocks, offsets]

        keys = read(self.keys)
        values = keys if self.values is self.keys else read(self.values)
        return keys if self.rope is None else torch.cat([keys, read(self.rope)], dim=-1), values


def lay_out(pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None, *, nz: bool) -> NpuCache:
    blocks, heads, block_size, entry = pages.shape
    if not pages.is_contiguous():
        raise Refusal("the npu backend needs each layer's cache in one piece, so under dcp all layers must be sharded")
    if rope_pages is not None:
        shape = (blocks, 1, -1, block_size, NZ_LANES) if nz else (blocks, block_size, 1, -1)
        latent = pages.view(shape)
        return NpuCache(latent, latent, rope_pages.view(shape))
    if entry == key_size == value_size:
        keys = pages.view(blocks, block_size, heads, entry)
        return NpuCache(keys, keys)
    if not entry == 2 * key_size == 2 * value_size:
        raise Refusal(f"the npu backend needs keys and values of one size, not {key_size} and {value_size}")
    # A page stays in one piece for connectors: its keys are an even block of ours, and its values the next.
    halves = pages.view(2 * blocks, block_size, heads, key_size)
    return NpuCache(halves[:-1], halves[1:], stride=2)


def write(cache: NpuCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
    slots, second = cache.slots(slots), cache.values
    if cache.rope is not None:
        (keys, values), second = keys.tensor_split([cache.value_size], dim=2), cache.rope
    if values is None:
        torch.ops.npu.npu_scatter_nd_update_(cache.keys.flatten(0, 1), slots[:, None], keys.contiguous())
        return
    caches = [tensor.flatten(1, 2) if cache.is_nz else tensor for tensor in (cache.keys, second)]
    mode = "PA_NZ" if cache.is_nz else "Norm"
    torch.ops.npu.npu_scatter_pa_kv_cache(keys.contiguous(), values.contiguous(), *caches, slots, cache_mode=mode)


def read_keys(cache: NpuCache, blocks: Tensor, start: int, end: int) -> Tensor:
    table = cache.table(blocks)
    if cache.rope is None or cache.is_nz:
        positions = torch.arange(start, end, device=blocks.device)
        return cache.gather(table[positions // cache.block_size], positions % cache.block_size)[0]
    parts = [tensor.new_empty(end - start, *tensor.shape[2:]) for tensor in (cache.keys, cache.rope)]
    count, offset = (table.new_full((1,), number) for number in (end - start, start))
    torch.ops.npu.npu_gather_pa_kv_cache(cache.keys, cache.rope, table[None], count, *parts, seq_offset=offset)
    return torch.cat(parts, dim=2)


def convert_to_nz(cache: NpuCache, blocks: Tensor) -> None:
    """For blocks that hold what a node with an ND cache sent."""
    assert cache.rope is not None
    for tensor in (cache.keys, cache.rope):
        tensor[blocks] = tensor[blocks].view(len(blocks), 1, cache.block_size, -1, NZ_LANES).transpose(2, 3)
