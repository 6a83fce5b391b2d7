"""Attention over an FP8 cache with fixed scales, by FlashAttention 3 and FlashMLA.

They multiply in FP8, so the query and the attention weights are rounded to FP8 too. The query's scale is 1, as it is
by default in vLLM.
"""

import torch
from torch import Tensor
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.ops import flashmla

from runner_backends.cuda import CudaBackend
from runner_backends.cuda.caches import head_scales
from runner_backends.cuda.vllm_adapter import attention
from runner_backends.cuda.vllm_adapter.conditions import FP8
from runner_backends.cuda.vllm_adapter.inputs import FP8_LARGEST
from runner_backends.cuda.vllm_adapter.lengths import Queries, once_per_pass, queries_of
from runner_strategies import Backend, KVCache, Partial, QuantizedCache, Scoring, Sequences


def add_kernels(backend: Backend) -> None:
    """They run on Hopper."""
    if fa_utils.is_fa_version_supported(3):
        backend.add_kernel(Backend.paged_attention, _flash_attention_fp8, when=_takes_heads)
    if flashmla.is_flashmla_dense_supported()[0]:
        backend.add_kernel(Backend.paged_attention, _flashmla_fp8, when=_takes_latent_decode)


def _scales(cache: KVCache) -> list[Tensor]:
    """[heads] for the keys' part and for the values' part. It is empty for a cache of another format."""
    if type(cache) is not QuantizedCache:
        return []
    keys, values = head_scales(cache.format.keys), head_scales(cache.format.values)
    return [] if keys is None or values is None else [keys, values]


def _takes_batch(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    return (
        bool(_scales(cache))
        and selected is None
        and query.dtype == torch.bfloat16  # the only type of their results
        and attention.takes_operands(query, cache, sequences, out)
        and attention.takes_mask(sequences, scoring)
    )


def _in_fp8(query: Tensor) -> Tensor:
    return query.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8, memory_format=torch.contiguous_format)


def _takes_heads(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    return (
        _takes_batch(query, cache, sequences, scoring, selected, out)
        and cache.key_size == cache.value_size <= attention.LARGEST_HEAD
        and cache.key_size % 16 == cache.block_size % 16 == 0
    )


def _flash_attention_fp8(
    backend: CudaBackend,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    *,
    selected: None = None,
    out: Tensor | None = None,
) -> Partial:
    attention.prepare_for_prefill(backend, query, cache, sequences, scoring)
    queries, out = queries_of(sequences, len(query)), attention.output_for(backend, query, cache, out)
    key_scales, value_scales = (scales.expand(len(queries.kv_lens), -1) for scales in _scales(cache))
    _, lse = fa_utils.flash_attn_varlen_func(
        q=_in_fp8(query[: queries.tokens]),
        k=attention.by_slot(cache.keys),
        v=attention.by_slot(cache.values),
        k_descale=key_scales,
        v_descale=value_scales,
        **attention.paged_options(queries, cache),
        **attention.flash_options(3, scoring, out[: queries.tokens]),
    )
    return attention.as_partial(backend, out, lse.T, sequences)


def _takes_latent_decode(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    """FlashMLA takes single tokens, and one scale for a row of the latent and the rope key."""
    if not _takes_batch(query, cache, sequences, scoring, selected, out):
        return False
    key_scale, value_scale = _scales(cache)
    return (
        (sequences.max_query_len == 1 or sequences.visible is not None)
        and attention.has_deepseek_sizes(cache, scoring)
        and cache.block_size == attention.FLASHMLA_BLOCK_SIZE
        and cache.values.stride(2) == cache.key_size
        and key_scale.untyped_storage() is value_scale.untyped_storage()  # `laid_out` shares equal scales
    )


@once_per_pass
def _schedule(queries: Queries, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashMLA's division of the work and its numbers of splits, and the query's scale."""
    division, splits = flashmla.get_mla_metadata_dense_fp8(queries.kv_lens, heads, 1)
    return division, splits, splits.new_ones(1, dtype=torch.float32)


def _flashmla_fp8(
    backend: CudaBackend,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    *,
    selected: None = None,
    out: Tensor | None = None,
) -> Partial:
    backend.compile_attention(query, cache, sequences, scoring)  # Triton has the longer queries
    queries, latents = queries_of(sequences, len(query)), cache.values
    division, splits, query_scale = _schedule(queries, query.shape[1])
    result, lse = flashmla.flash_mla_with_kvcache_fp8(
        q=_in_fp8(query[: queries.tokens]).unsqueeze(1),
        k_cache=attention.by_slot(latents.as_strided((*latents.shape[:3], cache.key_size), latents.stride())),
        block_table=queries.block_table,
        cache_seqlens=queries.kv_lens,
        head_dim_v=cache.value_size,
        tile_scheduler_metadata=division,
        num_splits=splits,
        softmax_scale=float(scoring.scale),
        causal=True,
        descale_q=query_scale,
        descale_k=_scales(cache)[1],
    )
    out = attention.output_for(backend, query, cache, out)
    out[: queries.tokens] = result[:, 0]
    return attention.as_partial(backend, out, lse[..., 0], sequences)
