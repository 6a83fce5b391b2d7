"""Writing and reading a paged cache, in any format. Block 0 is reserved: no request's tokens are ever in it."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.operands import KVCache

GATHERED_AT_ONCE = 1 << 26  # numbers


def block_of(indices: Tensor, block_size: int) -> Tensor:
    """`indices // block_size`, in int64. It divides in int32, as some devices divide int64 very slowly."""
    return (indices.int() // block_size).long()


def write_on_host(cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
    """Leaves out the tokens that have a negative slot."""
    is_real = slots >= 0
    slots, keys, values = slots[is_real], keys[is_real], None if values is None else values[is_real]
    cache.scatter(slots // cache.block_size, slots % cache.block_size, keys, values)


def write_static(cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
    """Writes the tokens that have a negative slot to block 0."""
    slots = slots.clamp(min=0)
    cache.scatter(block_of(slots, cache.block_size), slots % cache.block_size, keys, values)


def read_span(cache: KVCache, blocks: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """One request's keys and values, [end - start, heads, size]. Block 0 stands in for one that is not allocated."""
    positions = torch.arange(start, end, device=blocks.device)
    return cache.gather(blocks[block_of(positions, cache.block_size)].clamp(min=0), positions % cache.block_size)


@frozen(eq=False)
class TokenView:
    """A batch in which each token is a request of its own, so that no shape depends on a request's length."""

    cache: KVCache
    block_table: Tensor
    """[T, blocks]: the row of the token's request."""
    kv_lens: Tensor
    """[T]: all the keys of the token's request."""
    visible_lens: Tensor
    """[T]: how many of those the token sees under a causal mask."""

    @classmethod
    def of(cls, cache: KVCache, sequences: Sequences, tokens: int) -> "TokenView":
        """Padding tokens go to one more request, which has no keys."""
        ends = sequences.query_starts.device[1:]
        index = torch.arange(tokens, device=ends.device)
        request = (index[:, None] >= ends).sum(1)
        kv_lens = F.pad(sequences.kv_lens.device, (0, 1))[request]
        if sequences.visible is None:
            later_tokens = F.pad(ends, (0, 1), value=tokens)[request] - 1 - index
            visible_lens = kv_lens - later_tokens
        else:
            visible_lens = torch.minimum(sequences.visible.device, kv_lens)
        return cls(cache, F.pad(sequences.block_table, (0, 0, 0, 1)).clamp(min=0)[request], kv_lens, visible_lens)

    def all_positions(self) -> Tensor:
        """[T, positions]: every position that the block table has room for."""
        tokens, blocks = self.block_table.shape
        return torch.arange(blocks * self.cache.block_size, device=self.block_table.device).expand(tokens, -1)

    def gather_in_chunks(self, positions: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some columns of [T, positions] at a time, with their keys and values as [T, columns, heads, size]."""
        cache = self.cache
        step = max(GATHERED_AT_ONCE // max(len(positions) * cache.heads * cache.key_size, 1), 1)
        for first in range(0, positions.shape[1], step):
            chunk = positions[:, first : first + step]
            blocks = self.block_table.gather(1, block_of(chunk, cache.block_size))
            yield slice(first, first + step), *cache.gather(blocks, chunk % cache.block_size)
