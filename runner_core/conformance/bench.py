"""Seeded operands for a backend's operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner_core.packing import Packer
from runner_graph.buffers import map_tensors
from runner_strategies import Backend, CacheFormat, KVCache, Lengths, Norm, Rotary, Sequences, Weight

Requests = Sequence[tuple[int, int]]  # each one's new tokens, and the tokens before them

USUAL_BLOCK_SIZE = 64  # the one size that all vendors' kernels take, unless the backend names another
PADDING, CONTEXT = 2, 384
REQUESTS = (1, 300), (0, 0), (3, 127), (5, 0)  # one request is padding
TOKENS = sum(new for new, _ in REQUESTS)


class Bench:
    """Makes seeded operands on one backend, in `dtype`.

    Values are first rounded to the type `rounding`, so that the backend and the reference get equal numbers.
    """

    def __init__(self, backend: Backend, dtype: torch.dtype, rounding: torch.dtype) -> None:
        self.backend, self.dtype, self._rounding = backend, dtype, rounding
        self.prepare = Packer(backend, "always").prepare
        self.block_size = backend.block_size or USUAL_BLOCK_SIZE
        self._random = torch.Generator().manual_seed(0)

    def on_device(self, tree: Any) -> Any:
        """A tensor, or a record of tensors, moved to the backend's device."""
        return map_tensors(tree, lambda tensor: tensor.to(self.backend.device))

    def noise(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normally distributed values."""
        values = (torch.randn(shape, generator=self._random) * scale).to(self._rounding)
        return values.to(self.backend.device, self.dtype)

    def scores(self, *shape: int, scale: float = 1.0) -> Tensor:
        """The same in float32 and unrounded, so that no two tie."""
        return (torch.randn(shape, generator=self._random) * scale).to(self.backend.device)

    def weight(self, outputs: int, inputs: int, matrices: int = 1, eight_bit: bool = False) -> Weight:
        """A weight whose products are near 1 in size. With `eight_bit`, it is int8 with a scale for each output."""
        if not eight_bit:
            return Weight(self.noise(matrices, outputs, inputs, scale=inputs**-0.5))
        values = self.noise(matrices, outputs, inputs, scale=40).clamp(-127, 127).to(torch.int8)
        return Weight(values, self.noise(matrices, outputs, 1).float().abs() / 40 / inputs**0.5, (1, inputs))

    def scaled_weight(self, shape: tuple[int, int, int], dtype: torch.dtype, block: tuple[int, int]) -> Weight:
        """[matrices, outputs, inputs] in int8 or FP8, with a scale for each block."""
        matrices, outputs, inputs = shape
        values = (torch.randn(shape, generator=self._random) * 40).clamp(-127, 127).to(dtype)
        scales = torch.rand(matrices, -(-outputs // block[0]), -(-inputs // block[1]), generator=self._random) + 0.5
        return Weight(self.on_device(values), self.on_device(scales / 40 / inputs**0.5), block)

    def four_bit_weight(self, outputs: int, inputs: int, matrices: int = 1) -> Weight:
        """Two values in each byte, with a scale and a zero point for each group of 32 inputs."""
        values = torch.randint(256, (matrices, outputs, inputs // 2), generator=self._random, dtype=torch.uint8)
        scales = self.noise(matrices, outputs, inputs // 32).float().abs() / 5 / inputs**0.5
        zero_points = (8 + self.noise(*scales.shape).float()).round()
        return Weight(self.on_device(values), scales, (1, 32), bits=4, zero_points=zero_points)

    def norm(self, size: int) -> Norm:
        """An RMS norm."""
        return Norm(self.noise(size).float(), 1e-6)

    def rotary(self, size: int, interleaved: bool) -> Rotary:
        """A rope table that covers every position of `REQUESTS`."""
        angles = torch.arange(CONTEXT)[:, None] * 1000 ** -torch.linspace(0, 1, size // 2)
        table = torch.cat([angles.cos(), angles.sin()], dim=1).to(self._rounding)
        return Rotary(table.to(self.backend.device, self.dtype), interleaved)

    def _columns(self, requests: Requests) -> int:
        return -(-max(CONTEXT, *map(sum, requests)) // self.block_size)

    def cache(self, heads: int, key_size: int, value_size: int, latent: bool, requests: Requests = REQUESTS) -> KVCache:
        """An empty cache in the backend's layout, with room for the requests."""

        def pages(size: int) -> Tensor:
            shape = self._columns(requests) * len(requests) + 1, heads, self.block_size, size
            return torch.zeros(shape, dtype=self.dtype, device=self.backend.device)

        if latent and self.backend.rope_apart and key_size > value_size:
            return self.backend.kv_cache(pages(value_size), key_size, value_size, pages(key_size - value_size))
        return self.backend.kv_cache(pages(key_size if latent else key_size + value_size), key_size, value_size)

    def quantized_cache(self, format: CacheFormat, requests: Requests = REQUESTS) -> KVCache:
        """The same in an 8-bit format."""
        format, site = self.on_device(format), format.site

        def pages(size: int) -> Tensor:
            shape = self._columns(requests) * len(requests) + 1, len(site.heads), self.block_size, size
            return torch.zeros(shape, dtype=torch.uint8, device=self.backend.device)

        if site.is_latent and self.backend.rope_apart and site.key_size:
            return self.backend.quantized_cache(pages(format.value_bytes), format, pages(format.key_bytes))
        return self.backend.quantized_cache(pages(format.value_bytes + format.key_bytes), format)

    def sequences(self, requests: Requests = REQUESTS) -> tuple[Sequences, Tensor]:
        """The requests, and their positions. Slots and positions cover every cached token, and then some padding.

        The cache's last block is in use, so a negative slot that wraps around to it spoils the result.
        """
        size, columns = self.block_size, self._columns(requests)
        table = torch.arange(columns * len(requests), 0, -1, dtype=torch.int32).view(-1, columns)
        news, lengths = [new for new, _ in requests], torch.tensor([sum(request) for request in requests])
        rows = torch.arange(len(lengths)).repeat_interleave(lengths)
        positions = torch.cat(list(map(torch.arange, lengths)))
        slots = torch.cat([table[rows, positions // size] * size + positions % size, torch.full((PADDING,), -1)])
        starts = torch.tensor([0, *news]).cumsum(0)
        if self.backend.int32_lengths:
            starts, lengths = starts.int(), lengths.int()
        padding_is_last = sorted(news, key=bool, reverse=True) == news  # which a bound on the queries promises
        query_starts = Lengths(starts, starts.numpy(), max(news) if padding_is_last else None)
        sequences = Sequences(query_starts, Lengths(lengths, lengths.numpy()), table, slots)
        positions = torch.cat([positions, torch.zeros(PADDING, dtype=torch.int64)])
        return self.on_device(sequences), self.on_device(positions)

    def filled(
        self, heads: int, key_size: int, value_size: int, latent: bool, requests: Requests = REQUESTS
    ) -> tuple[KVCache, Sequences]:
        """A cache to which the backend has written every token of the requests."""
        cache, (sequences, _) = self.cache(heads, key_size, value_size, latent, requests), self.sequences(requests)
        keys, values = (self.noise(len(sequences.slots), heads, size) for size in (key_size, value_size))
        self.backend.write_kv(cache, keys, None if latent else values, sequences.slots)
        return cache, sequences
