"""Attention, with the whole score matrix in view."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.operands import KVCache, Partial, Scoring
from runner_strategies.portable.cache import TokenView, block_of, read_span


def _scaled(products: Tensor, scoring: Scoring) -> Tensor:
    scores = products * scoring.scale
    return torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap if scoring.soft_cap else scores


def _first_visible(ends: Tensor, scoring: Scoring) -> Tensor:
    """The first position that a token sees, if the last is the one before its end."""
    first = (ends - scoring.window).clamp(min=0) if scoring.window else torch.zeros_like(ends)
    return torch.maximum(first, block_of(ends - 1, scoring.chunk) * scoring.chunk) if scoring.chunk else first


def _mask(positions: Tensor, visible_lens: Tensor, scoring: Scoring) -> Tensor:
    """[T, positions]: whether each token sees each position."""
    ends = visible_lens[:, None]
    return (positions < ends) & (positions >= _first_visible(ends, scoring))


def _alibi(positions: Tensor, visible_lens: Tensor, scoring: Scoring) -> Tensor | None:
    """[T, heads, positions]: what is added to the scores."""
    if scoring.alibi_slopes is None:
        return None
    return scoring.alibi_slopes[:, None] * (positions - (visible_lens[:, None] - 1))[:, None].float()


def paged_on_host(
    result: Partial, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None
) -> None:
    """Fills `result`, one request at a time."""
    result.out.zero_()
    result.lse.fill_(-torch.inf)
    starts = sequences.query_starts.device.tolist()
    for request, length in enumerate(sequences.kv_lens.device.tolist()):
        tokens = slice(starts[request], starts[request + 1])
        count = tokens.stop - tokens.start
        if count == 0 or length == 0:
            continue
        if sequences.visible is not None:
            visible_lens = sequences.visible.device[tokens]
        else:
            visible_lens = torch.arange(length - count, length) + 1 if scoring.causal else torch.full((count,), length)
        first = 0 if selected is not None else int(_first_visible(visible_lens[0], scoring))
        positions = torch.arange(first, length)
        if selected is None:
            mask = _mask(positions, visible_lens, scoring)
        else:
            mask = torch.stack([torch.isin(positions, chosen) for chosen in selected[tokens]])

        keys, values = read_span(cache, sequences.block_table[request], first, length)
        grouped = query[tokens].float().unflatten(1, (cache.heads, -1))  # [tokens, KV heads, group, size]
        scores = _scaled(torch.einsum("thgd,shd->thgs", grouped, keys.float()), scoring)
        if (bias := _alibi(positions, visible_lens, scoring)) is not None:
            scores += bias.view(scores.shape)
        scores = scores.masked_fill(~mask[:, None, None], -torch.inf)
        weights = scores.softmax(-1).masked_fill(~mask[:, None, None], 0)
        result.out[tokens] = torch.einsum("thgs,shd->thgd", weights, values.float()).flatten(1, 2)
        result.lse[tokens] = scores.logsumexp(-1).flatten(1)


def _masked(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, bias: Tensor | None, scoring: Scoring
) -> Partial:
    """[B, T, heads, size] over [B, keys, KV heads, size], where `mask`, [B, T, keys], allows."""
    grouped = query.float().unflatten(2, (keys.shape[2], -1))
    scores = _scaled(torch.einsum("bthgd,bshd->bthgs", grouped, keys.float()), scoring)
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    scores = scores.masked_fill(~mask[:, :, None, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    values = values.float().masked_fill(~mask.any(1)[..., None, None], 0)  # unused memory may hold NaN
    out = torch.einsum("bthgs,bshd->bthgd", (scores - lse.clamp(min=-1e30)).exp(), values)
    return Partial(out.flatten(2, 3).flatten(0, 1), lse.flatten(2).flatten(0, 1))


def paged_static(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None
) -> Iterator[Partial]:
    """Attention over one chunk of positions after another, for the caller to merge. Each token gathers its own keys."""
    view = TokenView.of(cache, sequences, len(query))
    visible_lens = view.visible_lens if scoring.causal or sequences.visible is not None else view.kv_lens
    if selected is None:
        positions = view.all_positions()
        mask = _mask(positions, visible_lens, scoring)
    else:
        positions, mask = selected.long().clamp(min=0), selected >= 0
    for chunk, keys, values in view.gather_in_chunks(positions):
        bias = _alibi(positions[:, chunk], visible_lens, scoring)
        yield _masked(query[:, None], keys, values, mask[:, None, chunk], bias, scoring)


def unpaged_static(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
    """Attention of one request, whose tokens share one copy of the keys."""
    index = torch.arange(len(query), device=query.device)
    visible_lens = index + (len(keys) - len(query) + 1) if scoring.causal else torch.full_like(index, len(keys))
    positions = torch.arange(len(keys), device=query.device)
    mask, bias = _mask(positions, visible_lens, scoring), _alibi(positions, visible_lens, scoring)
    return _masked(query[None], keys[None], values[None], mask[None], bias, scoring)


def merge(result: Partial, first: Partial, second: Partial) -> None:
    """Weights each part by its share of the softmax's sum."""
    torch.logaddexp(first.lse, second.lse, out=result.lse)
    first_share, second_share = ((part.lse - result.lse).exp().nan_to_num(0.0)[..., None] for part in (first, second))
    result.out.copy_(first.out * first_share + second.out * second_share)


def add_sinks(out: Tensor, attended: Partial, sinks: Tensor) -> None:
    """The keys keep their share of the softmax's sum."""
    out.copy_(attended.out * torch.sigmoid(attended.lse - sinks)[..., None])
