"""The MLA prolog: one operator for the sizes that it takes, and otherwise one that norms, rotates and caches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_backends.npu import rows
from runner_backends.npu.attention import LATENT, MOST_LATENT_HEADS, ROPE
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.memo import PassMemo
from runner_backends.npu.schemes import Scheme, scheme_of
from runner_strategies import AnyWeight, Backend, KVCache, LatentProlog, Prepare, Weight

QUERY_RANKS, NOPE_SIZES = (1536, 2048), (128, 192)
HIDDEN_SIZES = 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192
# The operator's `weight_quant_mode`, by the types of `down` and `query_up`.
QUANT_MODES = {(torch.bfloat16, torch.bfloat16): 0, (torch.bfloat16, torch.int8): 1, (torch.int8, torch.int8): 2}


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
    scales = None if weight.scales is None else weight.scales[:, rows].clone()
    return evolve(weight, values=weight.values[:, rows], scales=scales)


def _transposed(weight: Weight, copy: bool) -> Weight:
    return evolve(weight, values=weight.values.mT.contiguous() if copy else weight.values.mT)


def _is_plain(weight: Weight) -> bool:
    """Unquantised, or W8A8 with a scale for each output. The operator rounds its inputs only by token."""
    if weight.scales is None:
        return weight.is_simple
    has_extras = weight.output_scales is not None or weight.input_transform is not None
    return scheme_of(weight, packed=True) == Scheme.W8A8 and weight.block[0] == 1 and not has_extras


def _has_biases(prolog: LatentProlog) -> bool:
    """The operator takes no bias, for a product or for a norm."""
    norms_are_plain = all(norm is None or rows.is_rms(norm) for norm in (prolog.query_norm, prolog.latent_norm))
    return prolog.down_bias is not None or prolog.query_up_bias is not None or not norms_are_plain


def may_read(weight: Weight, model: Mapping[str, Any]) -> bool:
    """Whether the weight has the shape of `down` or `query_up`, in a model whose sizes the operator takes."""
    query_rank, hidden, nope = (model.get(name) or 0 for name in ("q_lora_rank", "hidden_size", "qk_nope_head_dim"))
    if query_rank not in QUERY_RANKS or hidden not in HIDDEN_SIZES or nope not in NOPE_SIZES:
        return False
    is_down = (weight.outputs, weight.inputs) == (query_rank + LATENT + ROPE, hidden)
    return is_down or (weight.inputs == query_rank and weight.outputs % (nope + ROPE) == 0)


def fused(prolog: LatentProlog, prepare: Prepare) -> FusedProlog | None:
    """The prolog prepared for the operator, or None if the operator does not take its types, sizes or biases."""
    down, query_up, absorb = prolog.down, prolog.query_up, prolog.absorb
    if not (isinstance(down, Weight) and isinstance(query_up, Weight) and isinstance(absorb, Weight)):
        return None
    if (down.values.dtype, query_up.values.dtype) not in QUANT_MODES or absorb.values.dtype != torch.bfloat16:
        return None
    if prolog.query_norm is None or _has_biases(prolog):
        return None
    if not (prolog.rotary.interleaved and _is_plain(down) and _is_plain(query_up)):
        return None
    query_rank, heads = len(prolog.query_norm.gain), prolog.heads
    if query_rank not in QUERY_RANKS or down.inputs not in HIDDEN_SIZES or down.outputs != query_rank + LATENT + ROPE:
        return None
    if absorb.outputs != LATENT or absorb.inputs not in NOPE_SIZES or heads > MOST_LATENT_HEADS or heads & (heads - 1):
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


def _angles(
    memo: PassMemo, prolog: LatentProlog, cache: NpuCache, positions: Tensor, slots: Tensor
) -> tuple[Tensor, ...]:
    """Each token's cosines and its sines, both [T, rope size]."""
    table = prolog.rotary.table

    def make() -> tuple[Tensor, ...]:
        halves = table.index_select(0, positions).to(cache.dtype).view(len(positions), 2, -1).transpose(0, 1)
        return torch.cat([halves, halves], dim=2).unbind()

    # A piecewise graph refills its positions in place, whereas each step has slots of its own.
    return memo.get(cache, slots, ("angles", table.data_ptr(), positions.data_ptr()), make)


def _pages(cache: NpuCache) -> tuple[Tensor, Tensor]:
    """The latents and the rope keys. The operators take both layouts in the shape of the plain one."""
    assert cache.rope is not None
    shape = len(cache.keys), cache.block_size, 1, -1
    return cache.keys.view(shape), cache.rope.view(shape)


def _has_rope_pages(cache: KVCache) -> bool:
    return type(cache) is NpuCache and cache.rope is not None


def takes_whole(prolog: LatentProlog, cache: KVCache) -> bool:
    """Whether `run_whole` takes these operands."""
    return isinstance(prolog, FusedProlog) and _has_rope_pages(cache)


def run_whole(
    memo: PassMemo, hidden: Tensor, positions: Tensor, prolog: FusedProlog, cache: NpuCache, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """`Backend.latent_prolog`, by one operator."""
    assert prolog.query_norm is not None
    cos, sin = _angles(memo, prolog, cache, positions, slots)
    weights = prolog.query_down, prolog.query_up, prolog.key_up, prolog.down
    tokens, token_scales = hidden.contiguous(), None
    if prolog.down.scales is not None:
        tokens, token_scales = torch.ops.npu.npu_dynamic_quant(tokens)
    query, rope, _, source, source_scales = torch.ops.npu.npu_mla_prolog_v3(
        *(tokens, *(weight.values for weight in weights), *prolog.gains, sin, cos, *_pages(cache)),
        cache_index=cache.slots(memo, slots),
        dequant_scale_x=None if token_scales is None else token_scales[:, None],
        dequant_scale_w_dq=prolog.query_down.scales,
        dequant_scale_w_uq_qr=prolog.query_up.scales,
        dequant_scale_w_dkv_kr=prolog.down.scales,
        weight_quant_mode=QUANT_MODES[prolog.down.values.dtype, prolog.query_up.values.dtype],
        rmsnorm_epsilon_cq=prolog.query_norm.eps,
        rmsnorm_epsilon_ckv=prolog.latent_norm.eps,
        cache_mode="PA_NZ" if cache.is_nz else "PA_BSND",
        query_norm_flag=True,
    )
    if prolog.query_up.scales is not None:
        source = source.to(hidden.dtype).mul_(source_scales)
    return torch.cat([query, rope], dim=2), source


def takes_steps(prolog: LatentProlog, cache: KVCache) -> bool:
    """Whether `run_steps` takes these operands."""
    sizes_fit = (prolog.latent_rank, prolog.rope_size) == (LATENT, ROPE)
    return _has_rope_pages(cache) and sizes_fit and prolog.rotary.interleaved and rows.is_rms(prolog.latent_norm)


def run_steps(
    backend: Backend,
    memo: PassMemo,
    hidden: Tensor,
    positions: Tensor,
    prolog: LatentProlog,
    cache: NpuCache,
    slots: Tensor,
) -> tuple[Tensor, Tensor]:
    """`Backend.latent_prolog` for weights of any type: the products, and then one operator for all of the key."""
    query, latent, source = prolog.project(backend, hidden)
    cos, sin = (angles[:, None, None] for angles in _angles(memo, prolog, cache, positions, slots))
    latents, ropes = _pages(cache)
    torch.ops.npu.npu_kv_rmsnorm_rope_cache(
        *(latent.contiguous()[:, None, None], prolog.latent_norm.gain_in(hidden.dtype), cos, sin),
        *(cache.slots(memo, slots), ropes, latents),
        epsilon=prolog.latent_norm.eps,
        cache_mode="PA_NZ" if cache.is_nz else "PA",
    )
    absorbed = prolog.absorb_nope(backend, query)
    absorbed[:, :, None, LATENT:] = torch.ops.npu.npu_interleave_rope(query[:, :, None, -ROPE:].contiguous(), cos, sin)
    return absorbed, source
