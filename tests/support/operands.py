"""Seeded inputs for backend operations."""

import torch

from runner_strategies import Lengths, Sequences

BLOCK = 16


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def paged(backend, requests, heads, key_size, value_size, *, dtype=torch.float32, padding=0, latent=False):
    """A cache holding `requests`, each (new tokens, earlier tokens), in shuffled blocks. All else in it is NaN."""
    lengths = [new + earlier for new, earlier in requests]
    width = max(lengths) // BLOCK + 1
    order = torch.randperm(len(requests) * width, generator=torch.Generator().manual_seed(0))
    table = order.view(-1, width).int() + 1
    entry = key_size if latent else key_size + value_size
    pages = torch.full((table.numel() + 1, heads, BLOCK, entry), torch.nan, dtype=dtype)
    cache, new_slots = backend.kv_cache(pages, key_size, value_size), []
    for row, (length, (_, earlier)) in enumerate(zip(lengths, requests, strict=True)):
        positions = torch.arange(length)
        slots = table[row, positions // BLOCK] * BLOCK + positions % BLOCK
        keys, values = (randn(length, heads, size, dtype=dtype, seed=row + size) for size in (key_size, value_size))
        backend.write_kv(cache, keys, None if latent else values.flip(0), slots)
        new_slots.append(slots[earlier:])
    starts = torch.tensor([0] + [new for new, _ in requests]).cumsum(0)
    slots = torch.cat([*new_slots, torch.full((padding,), -1)])
    return cache, Sequences(Lengths(starts), Lengths(torch.tensor(lengths)), table, slots)
