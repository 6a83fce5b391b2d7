"""The MLA prolog as one operator, for the sizes that it takes."""

from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_backends.npu.attention import LATENT, ROPE
from runner_backends.npu.cache import NpuCache
from runner_strategies import AnyWeight, KVCache, LatentProlog, Prepare, Weight

QUERY_RANKS = 1536, 2048
HIDDEN_SIZES = 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192


@frozen(eq=False, kw_only=True)
class FusedProlog(LatentProlog):
    """The weights as the operator wants them. Here `down` gives only the latent and the rope key."""

    query_down: AnyWeight
    """Hidden state -> query rank."""
    key_up: AnyWeight
    """[heads, nope size, latent rank]. `absorb` is a transposed view of it."""
    gains: tuple[Tensor, Tensor]
    """The gains of the query's norm and the latent's, in bfloat16."""

    def project_down(self, backend: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Two products instead of one. The portable default needs this for a cache that the operator cannot write."""
        return backend.linear(hidden, self.query_down), backend.linear(hidden, self.down)


def _rows(weight: Weight, rows: slice) -> Weight:
    return evolve(weight, values=weight.values[:, rows])


def _transposed(weight: Weight, copy: bool) -> Weight:
    return evolve(weight, values=weight.values.mT.contiguous() if copy else weight.values.mT)


def fused(prolog: LatentProlog, prepare: Prepare) -> FusedProlog | None:
    """The prolog prepared for the operator, or None if the operator does not take its types or sizes."""
    down, query_up, absorb = prolog.down, prolog.query_up, prolog.absorb
    if not (isinstance(down, Weight) and isinstance(query_up, Weight) and isinstance(absorb, Weight)):
        return None
    if not all(weight.is_simple and weight.values.dtype == torch.bfloat16 for weight in (down, query_up)):
        return None
    if prolog.query_norm is None or not prolog.rotary.interleaved:
        return None
    query_rank, heads = len(prolog.query_norm.gain), prolog.heads
    if query_rank not in QUERY_RANKS or down.inputs not in HIDDEN_SIZES or heads > 128 or heads & (heads - 1):
        return None
    if (absorb.outputs, absorb.inputs) != (LATENT, 128) or down.outputs != query_rank + LATENT + ROPE:
        return None
    key_up = absorb.derive(partial(_transposed, copy=True))
    return FusedProlog(
        query_down=prepare(down.derive(partial(_rows, rows=slice(query_rank))), always_pack=True),
        down=prepare(down.derive(partial(_rows, rows=slice(query_rank, None))), always_pack=True),
        query_up=prepare(query_up, always_pack=True),
        key_up=prepare(key_up),
        absorb=key_up.derive(partial(_transposed, copy=False)),
        gains=(prolog.query_norm.gain.bfloat16(), prolog.latent_norm.gain.bfloat16()),
        query_norm=prolog.query_norm,
        latent_norm=prolog.latent_norm,
        rotary=prolog.rotary,
        heads=heads,
    )


def takes(prolog: LatentProlog, cache: KVCache) -> bool:
    """Whether `run` takes these operands."""
    return isinstance(prolog, FusedProlog) and type(cache) is NpuCache


def run(
    hidden: Tensor, positions: Tensor, prolog: FusedProlog, cache: NpuCache, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """`Backend.latent_prolog`, in one launch."""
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
