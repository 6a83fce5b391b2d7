"""Paged attention, one request at a time, with the whole score matrix in view."""

import torch
from torch import Tensor


def write_cache(cache: Tensor, x: Tensor, slots: Tensor) -> None:
    real = slots >= 0
    cache[slots[real] // cache.shape[2], :, slots[real] % cache.shape[2]] = x[real]


def read_cache(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    """[end - start, heads, size]. Block 0 is reserved, and stands in for what is not allocated."""
    positions = torch.arange(start, end, device=cache.device)
    return cache[blocks[positions // cache.shape[2]].clamp(min=0), :, positions % cache.shape[2]]


def attend(
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    seen: Tensor | None,
    selected: Tensor | None,
    scale: float,
    window: int,
    soft_cap: float,
    causal: bool,
) -> None:
    out.zero_()
    lse.fill_(-torch.inf)
    starts = query_starts.tolist()
    for request, length in enumerate(kv_lens.tolist()):
        tokens = slice(starts[request], starts[request + 1])
        count = tokens.stop - tokens.start
        if count == 0 or length == 0:
            continue
        ends = torch.arange(length - count, length)[:, None] + 1 if causal else torch.full((count, 1), length)
        if seen is not None:
            ends = seen[tokens, None]
        first = max(int(ends[0]) - window, 0) if window else 0
        positions = torch.arange(first, length)
        visible = (positions < ends) & (positions >= (ends - window if window else 0))
        if selected is not None:
            visible = torch.stack([torch.isin(positions, chosen) for chosen in selected[tokens]])

        k, v = (read_cache(cache, table[request], first, length).float() for cache in (keys, values))
        q = query[tokens].float().unflatten(1, (k.shape[1], -1))  # [tokens, KV heads, group, size]
        scores = torch.einsum("thgd,shd->thgs", q, k) * scale
        if soft_cap:
            scores = torch.tanh(scores / soft_cap) * soft_cap
        scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
        weights = scores.softmax(-1).masked_fill(~visible[:, None, None], 0)
        out[tokens] = torch.einsum("thgs,shd->thgd", weights, v).flatten(1, 2)
        lse[tokens] = scores.logsumexp(-1).flatten(1)


def merge(out: Tensor, lse: Tensor, first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> None:
    torch.logaddexp(first_lse, second_lse, out=lse)
    first_share, second_share = ((part - lse).exp().nan_to_num(0.0)[..., None] for part in (first_lse, second_lse))
    out.copy_(first * first_share + second * second_share)
