"""What latent and sparse attention add."""

from collections.abc import Callable

import torch
from torch import Tensor

from runner_backends.reference.attention import read_cache, write_cache
from runner_backends.reference.layers import normalize, rotate


def finish_prolog(
    query_out: Tensor,
    cache: Tensor,
    query: Tensor,
    latent: Tensor,
    gain: Tensor,
    eps: float,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    slots: Tensor,
    *,
    rotate: Callable[..., None] = rotate,
    write_cache: Callable[..., None] = write_cache,
) -> None:
    """Rotates the query's rope part into `query_out`, and caches the normalised latent with its rotated key."""
    query_out.copy_(query)
    rotate(query_out, positions, table, interleaved)
    entry, rank = latent[:, None].clone(), len(gain)
    normalize(entry[..., :rank], None, entry[..., :rank], None, gain, None, eps, False)
    rotate(entry[..., rank:], positions, table, interleaved)
    write_cache(cache, entry, slots)


def select_tokens(
    out: Tensor,
    scores: Tensor | None,
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    seen: Tensor | None,
    scratch: Tensor,
) -> None:
    """Positions come in rising order. Among equal scores the earlier position wins."""
    out.fill_(-1)
    if scores is not None:
        scores.fill_(-torch.inf)
    starts = query_starts.tolist()
    for request, length in enumerate(kv_lens.tolist()):
        cached = read_cache(keys, table[request], 0, length)[:, 0].float()
        for token in range(starts[request], starts[request + 1]):
            visible = length - (starts[request + 1] - token - 1) if seen is None else min(int(seen[token]), length)
            row = scratch[0, :visible]
            row[:] = weights[token].float() @ torch.relu(query[token].float() @ cached[:visible].T)
            best = row.argsort(descending=True, stable=True)[: out.shape[1]].sort().values
            out[token, : len(best)] = best
            if scores is not None:
                scores[token, : len(best)] = row[best]
