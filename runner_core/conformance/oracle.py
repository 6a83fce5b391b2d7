"""The toy model for one whole text: no cache, no batch and no backend."""

from collections.abc import Callable
from functools import lru_cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_core.conformance import weights as toy
from runner_core.conformance.recurrent_toy import RecurrentPart, recomputed
from runner_strategies import Attention, HeadSite, IndexerSite, LatentSite, Norm, Rotary, Weight

Attend = Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]  # as `Attention.reference_attention`


def _linear(x: Tensor, weight: Weight) -> Tensor:
    return x @ weight.values[0].float().T


def _norm(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        return F.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.gain, norm.eps)


def _rotated(x: Tensor, rotary: Rotary) -> Tensor:
    """[T, heads, size]. Each pair is a complex number; queries and keys come out in the same order of lanes."""
    size = rotary.table.shape[1]
    pairs = (x[..., 0:size:2], x[..., 1:size:2]) if rotary.interleaved else x[..., :size].chunk(2, -1)
    turned = torch.complex(*pairs) * torch.complex(*rotary.table[: len(x), None].float().chunk(2, -1))
    return torch.cat([turned.real, turned.imag, x[..., size:]], dim=-1)


def _standard_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor) -> Tensor:
    return Attention.reference_attention(cast(Attention, None), query, keys, values, scale, visible)


def _selected(site: IndexerSite, x: Tensor, low_query: Tensor, causal: Tensor, toy_sizes: toy.Sizes) -> Tensor:
    key, gains = _linear(x, site.key_and_gains).split([toy_sizes.index_size, toy_sizes.index_heads], dim=1)
    keys = _rotated(_norm(key, site.key_norm)[:, None], site.rotary)[:, 0]
    query = _rotated(_linear(low_query, site.query).unflatten(1, (toy_sizes.index_heads, -1)), site.rotary)
    scores = torch.einsum("th,ths->ts", gains, (query @ keys.T).relu()).masked_fill(~causal, -torch.inf)
    return causal & (scores.argsort(descending=True, stable=True).argsort() < toy_sizes.selected)


def _latent_attention(site: LatentSite, x: Tensor, causal: Tensor, toy_sizes: toy.Sizes, attend: Attend) -> Tensor:
    sizes = site.sizes
    assert site.query_norm is not None
    low_query, latent, rope = _linear(x, site.down).split([toy_sizes.query_rank, sizes.rank, sizes.rope], dim=1)
    low_query = _norm(low_query, site.query_norm)
    query = _linear(low_query, site.query_up).unflatten(1, (sizes.heads, -1))
    query = torch.cat([query[..., : sizes.nope], _rotated(query[..., sizes.nope :], site.rotary)], dim=2)
    expanded = _linear(_norm(latent, site.latent_norm), site.latent_up).unflatten(1, (sizes.heads, -1))
    rope = _rotated(rope[:, None], site.rotary).expand(-1, sizes.heads, -1)
    keys = torch.cat([expanded[..., : sizes.nope], rope], dim=2)
    visible = causal if site.indexer is None else _selected(site.indexer, x, low_query, causal, toy_sizes)
    return attend(query, keys, expanded[..., sizes.nope :], site.scale, visible)


def _experts(block: toy.Block, x: Tensor, chosen: int) -> Tensor:
    shares = _linear(x, block.router).softmax(1)
    shares = shares * (shares.argsort(descending=True).argsort() < chosen)
    gate, up = (x @ block.gate_up.values.float().mT).chunk(2, -1)
    return torch.einsum("te,etw->tw", shares, (F.silu(gate) * up) @ block.down.values.float().mT)


@lru_cache(maxsize=4096)
def logprobs(model: toy.Checkpoint, tokens: tuple[int, ...], references: tuple[Attend | None, ...]) -> Tensor:
    """[T, vocabulary] for the token after each. `references` has, for each layer, a plugin's own attention or None."""
    hidden = model.embedding.values[0, list(tokens)].float()
    causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    for block, reference in zip(model.blocks, references, strict=True):
        attend = reference or _standard_attention
        x = _norm(hidden, block.attention_norm)
        if isinstance(block.site, HeadSite):
            heads = _linear(x, block.query_key_value).unflatten(1, (-1, model.sizes.head))
            query, keys, values = heads.split([toy.HEADS, toy.KV_HEADS, toy.KV_HEADS], dim=1)
            query, keys = _rotated(query, block.rotary), _rotated(keys, block.rotary)
            attended = attend(query, keys, values, block.site.scoring.scale, causal)
        elif isinstance(block.site, RecurrentPart):
            attended = recomputed(block.site, _linear(x, block.site.projection))
        else:
            attended = _latent_attention(block.site, x, causal, model.sizes, attend)
        hidden = hidden + _linear(attended.flatten(1), block.output)
        hidden = hidden + _experts(block, _norm(hidden, block.expert_norm), model.sizes.chosen_experts)
    return _linear(_norm(hidden, model.norm), model.head).log_softmax(1)
