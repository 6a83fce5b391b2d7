"""The MLA prolog: one operator for the sizes that it takes, and its parts for the others."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_backends.npu.attention import LATENT, ROPE
from runner_backends.npu.cache import NpuCache
from runner_strategies import AnyWeight, Backend, LatentProlog, Prepare, Weight

QUERY_RANKS = 1536, 2048
HIDDEN_SIZES = 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192


@frozen(eq=False, kw_only=True)
class FusedProlog(LatentProlog):
    """Here `down` gives only the latent and the rope key."""

    query_down: AnyWeight
    key_up: AnyWeight  # [heads, plain size, latent rank]
    gains: tuple[Tensor, Tensor]  # of the two norms, in bfloat16


def fused(prolog: LatentProlog, prepare: Prepare) -> FusedProlog | None:
    down, query_up, absorb = (weight.values for weight in (prolog.down, prolog.query_up, prolog.absorb))
    if prolog.query_norm is None or not prolog.rotary.interleaved or {down.dtype, query_up.dtype} != {torch.bfloat16}:
        return None
    query_rank, heads = len(prolog.query_norm.gain), prolog.heads
    if query_rank not in QUERY_RANKS or down.shape[2] not in HIDDEN_SIZES or heads > 128 or heads & (heads - 1):
        return None
    if absorb.shape[1:] != (LATENT, 128) or down.shape[1] != query_rank + LATENT + ROPE:
        return None
    assert isinstance(prolog.query_up, Weight)
    assert isinstance(prolog.absorb, Weight)
    key_up = prepare(evolve(prolog.absorb, values=absorb.mT.contiguous()))
    return FusedProlog(
        query_down=prepare(Weight(down[:, :query_rank]), always_pack=True),
        down=prepare(Weight(down[:, query_rank:]), always_pack=True),
        query_up=prepare(prolog.query_up, always_pack=True),
        key_up=key_up,
        absorb=evolve(prolog.absorb, values=key_up.values.mT),
        gains=(prolog.query_norm.gain.bfloat16(), prolog.latent_norm.gain.bfloat16()),
        query_norm=prolog.query_norm,
        latent_norm=prolog.latent_norm,
        rotary=prolog.rotary,
        heads=heads,
    )


def run(
    hidden: Tensor, positions: Tensor, prolog: FusedProlog, cache: NpuCache, slots: Tensor
) -> tuple[Tensor, Tensor]:
    assert prolog.query_norm is not None
    assert cache.rope is not None
    cos, sin = (half.repeat(1, 2) for half in prolog.rotary.table[positions].to(hidden.dtype).chunk(2, dim=1))
    weights = prolog.query_down, prolog.query_up, prolog.key_up, prolog.down
    caches = (tensor.view(len(tensor), cache.block_size, 1, -1) for tensor in (cache.keys, cache.rope))
    query, rope, _, source, _ = torch.ops.npu.npu_mla_prolog_v3(
        *(hidden.contiguous(), *(weight.values for weight in weights), *prolog.gains, sin, cos, *caches),
        cache_index=cache.slots(slots).long(),
        rmsnorm_epsilon_cq=prolog.query_norm.eps,
        rmsnorm_epsilon_ckv=prolog.latent_norm.eps,
        cache_mode="PA_NZ" if cache.is_nz else "PA_BSND",
        query_norm_flag=True,
    )
    return torch.cat([query, rope], dim=2), source


def composed(
    backend: Backend, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: NpuCache, slots: Tensor
) -> tuple[Tensor, Tensor]:
    rank, rope = cache.value_size, prolog.rotary.table.shape[1]
    low_query, latent, rope_key = backend.linear(hidden, prolog.down).tensor_split([-rank - rope, -rope], dim=1)
    source = hidden if prolog.query_norm is None else backend.normalize(low_query, prolog.query_norm)
    query = backend.linear(source, prolog.query_up).unflatten(1, (prolog.heads, -1))
    ropes = torch.cat([rope_key[:, None], query[..., -rope:]], dim=1)  # the key goes as one more head
    backend.rotate(ropes, positions, prolog.rotary)
    entry = torch.cat([backend.normalize(latent, prolog.latent_norm)[:, None], ropes[:, :1]], dim=2)
    backend.write_kv(cache, entry, None, slots)
    absorbed = hidden.new_empty(len(hidden), prolog.heads, rank)
    backend.linear_per_head(query[..., :-rope], prolog.absorb, absorbed)
    return torch.cat([absorbed, ropes[:, 1:]], dim=2), source
