"""Attention from plain operations, for what has no fused route. Shapes are static, so graphs need no update."""

from collections.abc import Callable, Iterator
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends.npu.cache import NpuCache
from runner_strategies import Partial, Scoring, Sequences

GATHERED_AT_ONCE = 1 << 26  # numbers


def by_token(sequences: Sequences, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's row of the block table, its request's keys, and how many of those are not after it."""
    starts = sequences.query_starts.device
    index = torch.arange(tokens, device=starts.device)
    request = (index[:, None] >= starts[1:]).sum(1)  # padding gets the one after the last
    lengths = F.pad(sequences.kv_lens.device, (0, 1))[request]
    if sequences.visible is None:
        ends = lengths - (F.pad(starts[1:], (0, 1), value=tokens)[request] - 1 - index)
    else:
        ends = torch.minimum(sequences.visible.device, lengths)
    return F.pad(sequences.block_table, (0, 0, 0, 1))[request], lengths, ends


def _pieces(count: int, each: int) -> Iterator[slice]:
    step = max(GATHERED_AT_ONCE // each, 1)
    return (slice(first, first + step) for first in range(0, count, step))


def _gathered(cache: NpuCache, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return cache.gather(cache.table(table).gather(1, positions // cache.block_size), positions % cache.block_size)


def attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Partial:
    """[B, T, heads, size] over [B, keys, KV heads, size], where `visible`, [B, T, keys], allows."""
    scores = torch.einsum("bthgd,bshd->bthgs", query.float().unflatten(2, (keys.shape[2], -1)), keys.float())
    scores = scores * scoring.scale
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    scores = scores.masked_fill(~visible[:, :, None, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    values = values.float().masked_fill(~visible.any(1)[..., None, None], 0)  # unused memory may hold anything
    out = torch.einsum("bthgs,bshd->bthgd", (scores - lse.clamp(min=-1e30)).exp(), values)
    return Partial(out.flatten(2, 3).flatten(0, 1), lse.flatten(2).flatten(0, 1))


def paged_attention(
    query: Tensor,
    cache: NpuCache,
    sequences: Sequences,
    scoring: Scoring,
    selected: Tensor | None,
    merge: Callable[[Partial, Partial], Partial],
) -> Partial:
    table, lengths, ends = by_token(sequences, len(query))
    if selected is None:
        ends = (ends if scoring.causal else lengths)[:, None]
        positions = torch.arange(table.shape[1] * cache.block_size, device=query.device).expand(len(query), -1)
        visible = (positions < ends) & (positions >= (ends - scoring.window if scoring.window else 0))
    else:
        positions, visible = selected.long().clamp(min=0), selected >= 0

    def over(part: slice) -> Partial:
        return attend(query[:, None], *_gathered(cache, table, positions[:, part]), visible[:, None, part], scoring)

    return reduce(merge, map(over, _pieces(positions.shape[1], len(query) * cache.heads * query.shape[2])))


def select_tokens(
    query: Tensor, weights: Tensor, cache: NpuCache, sequences: Sequences, out: Tensor, scores: Tensor | None
) -> None:
    table, _, ends = by_token(sequences, len(query))
    positions = torch.arange(table.shape[1] * cache.block_size, device=query.device).expand(len(query), -1)

    def score(part: slice) -> Tensor:
        products = query.float() @ _gathered(cache, table, positions[:, part])[0][:, :, 0].float().mT
        return (products.relu() * weights[..., None]).sum(1)

    sums = torch.cat([score(part) for part in _pieces(positions.shape[1], len(query) * query.shape[2])], dim=1)
    sums = F.pad(sums.masked_fill(positions >= ends[:, None], -torch.inf), (0, out.shape[1]), value=-torch.inf)
    best, places = (tensor[:, : out.shape[1]] for tensor in sums.sort(descending=True, stable=True))
    out.copy_(places.masked_fill(best == -torch.inf, -1))
    if scores is not None:
        scores.copy_(best)
