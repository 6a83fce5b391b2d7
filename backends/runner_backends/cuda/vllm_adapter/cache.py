"""Cache writes, and the latent prolog that ends in one."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from runner_backends.cuda.vllm_adapter.conditions import HALF_TYPES
from runner_strategies import Backend, KVCache, LatentProlog


def add_kernels(backend: Backend) -> None:
    """These run on every GPU."""
    backend.add_kernel(Backend.write_kv, _write_kv, when=_takes_write)
    backend.add_kernel(Backend.latent_prolog, _latent_prolog, when=_takes_prolog)


def _unused_scale(backend: Backend) -> Tensor:
    """The kernels want a scale, but read it only for an FP8 cache."""
    return backend.empty(1, dtype=torch.float32)


def _takes_write(cache: KVCache, keys: Tensor, values: Tensor | None) -> bool:
    return (
        type(cache) is KVCache
        and values is not None
        and len(keys) > 0
        and keys.dtype == values.dtype == cache.dtype in HALF_TYPES
        and keys.shape == values.shape
        and keys.stride(1) == values.stride(1) == cache.key_size
        and cache.keys.stride() == cache.values.stride()
    )


def _write_kv(backend: Backend, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    pages, scale = (cache.keys.transpose(1, 2), cache.values.transpose(1, 2)), _unused_scale(backend)
    ops.reshape_and_cache_flash(keys, values, *pages, slots[: len(keys)].long(), "auto", scale, scale)


def _takes_prolog(hidden: Tensor, prolog: LatentProlog, cache: KVCache) -> bool:
    return (
        type(cache) is KVCache
        and len(hidden) > 0
        and hidden.dtype == cache.dtype in HALF_TYPES
        and prolog.rotary.table.is_contiguous()
    )


def _latent_prolog(
    backend: Backend, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """One launch rotates the query and the key, and writes both parts of the cache entry."""
    query, entries, source = prolog.project(backend, hidden)
    latent, rope_key = entries.tensor_split([prolog.latent_rank], dim=1)
    ops.concat_and_cache_mla_rope_fused(
        positions=positions.long(),
        q_pe=query[..., -prolog.rope_size :],
        k_pe=rope_key,
        kv_c=backend.normalize(latent, prolog.latent_norm),
        cos_sin_cache=prolog.rotary.table,
        is_neox=not prolog.rotary.interleaved,
        slot_mapping=slots[: len(hidden)].long(),
        kv_cache=cache.keys[:, 0],
        kv_cache_dtype="auto",
        kv_cache_scale=_unused_scale(backend),
    )
    return prolog.absorb_query(backend, query), source
