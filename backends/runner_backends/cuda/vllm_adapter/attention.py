"""Attention by FlashAttention 2 and 3, and by FlashMLA in its dense and sparse forms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.ops import flashmla

from runner_backends.cuda import CudaBackend
from runner_backends.cuda.vllm_adapter.conditions import HALF_TYPES, capability, is_aligned, is_latent
from runner_backends.cuda.vllm_adapter.lengths import Queries, once_per_pass, queries_of, requests_of_tokens
from runner_strategies import Backend, KVCache, Partial, Scoring, Sequences

LARGEST_HEAD = 256
LATENT_RANK, LATENT_ROPE = 512, 64
FLASHMLA_BLOCK_SIZE = 64
SPARSE_HEAD_COUNTS, SPARSE_STEP = (64, 128), 128
FEW_SPARSE_HEADS, TOKENS_FOR_FEW_HEADS = (8, 16, 32), 256
# Under `visible`, each token reads its request's keys for itself. That suits drafts, but not prefill.
LONGEST_QUERY_BY_TOKEN = 8
# FlashAttention 3 splits long contexts on the device, but needs a float32 result for each split that it may use.
MOST_SPLITS, MOST_TOKENS_TO_SPLIT, SPLIT_BYTES = 32, 512, 64 << 20


def add_kernels(backend: Backend) -> None:
    """Adds those that this GPU can run. A later one is tried first."""
    if fa_utils.is_fa_version_supported(3):
        FlashAttention(3).add_kernels(backend)
        backend.add_kernel(Backend.paged_attention, _flash_attention_latent, when=_takes_latent)
    elif fa_utils.is_fa_version_supported(2):
        FlashAttention(2).add_kernels(backend)
    if flashmla.is_flashmla_dense_supported()[0]:
        backend.add_kernel(Backend.paged_attention, _flashmla_dense, when=_takes_dense_decode)
    if flashmla.is_flashmla_sparse_supported()[0]:
        backend.add_kernel(Backend.paged_attention, _flashmla_sparse, when=_takes_sparse)


def _takes_batch(query: Tensor, cache: KVCache, sequences: Sequences, out: Tensor | None) -> bool:
    return type(cache) is KVCache and takes_operands(query, cache, sequences, out)


def takes_operands(query: Tensor, cache: KVCache, sequences: Sequences, out: Tensor | None) -> bool:
    """What all of the paged kernels need."""
    return (
        query.dtype == cache.dtype in HALF_TYPES
        and len(query) > 0
        and len(sequences.block_table) > 0
        and is_aligned(query, cache.keys, cache.values)
        and (out is None or (out.dtype == query.dtype and out.is_contiguous()))
    )


def takes_mask(sequences: Sequences, scoring: Scoring) -> bool:
    """Whether the kernels can hide the keys that a query must not see."""
    if sequences.visible is not None:
        return sequences.max_query_len is not None and sequences.max_query_len <= LONGEST_QUERY_BY_TOKEN
    return scoring.causal or not scoring.window


def prepare_for_prefill(
    backend: CudaBackend, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring
) -> None:
    """Compiles our Triton attention under `visible`. Long queries then go to it, and start-up may run none."""
    if sequences.visible is not None:
        backend.compile_attention(query, cache, sequences, scoring)


def has_deepseek_sizes(cache: KVCache, scoring: Scoring) -> bool:
    """What the kernels for a latent cache need."""
    has_sizes = (cache.heads, cache.key_size, cache.value_size) == (1, LATENT_RANK + LATENT_ROPE, LATENT_RANK)
    return has_sizes and not scoring.window and not scoring.soft_cap


def _is_deepseek(cache: KVCache, scoring: Scoring) -> bool:
    return has_deepseek_sizes(cache, scoring) and is_latent(cache)


def by_slot(pages: Tensor) -> Tensor:
    """[blocks, block size, heads, size], with strides that Hopper's copy engine accepts."""
    return canonicalize_singleton_dim_strides(pages.transpose(1, 2))


def _splits(version: int, out: Tensor) -> int:
    """The most that the keys may be split into. FlashAttention 2 takes 0, and then chooses by the shapes."""
    if version == 2:
        return 0
    return 1 if len(out) > MOST_TOKENS_TO_SPLIT else max(min(SPLIT_BYTES // (4 * out.numel()), MOST_SPLITS), 1)


def flash_options(version: int, scoring: Scoring, out: Tensor) -> dict[str, Any]:
    """FlashAttention's arguments for the scores and the result."""
    return {
        "softmax_scale": float(scoring.scale),
        "causal": scoring.causal,
        "window_size": [scoring.window - 1, 0] if scoring.window else None,
        "softcap": float(scoring.soft_cap),
        "alibi_slopes": scoring.alibi_slopes,
        "out": out,
        "return_softmax_lse": True,
        "num_splits": _splits(version, out),
        "fa_version": version,
    }


def paged_options(queries: Queries, cache: KVCache) -> dict[str, Any]:
    """FlashAttention's arguments for the lengths and the block table."""
    return {
        "cu_seqlens_q": queries.starts,
        "max_seqlen_q": queries.longest,
        "seqused_k": queries.kv_lens,
        "max_seqlen_k": queries.block_table.shape[1] * cache.block_size,  # a graph must allow for any length
        "block_table": queries.block_table,
    }


def output_for(backend: Backend, query: Tensor, cache: KVCache, out: Tensor | None) -> Tensor:
    """The caller's `out`, or else a new tensor."""
    return backend.empty(*query.shape[:2], cache.value_size, dtype=query.dtype) if out is None else out


def as_partial(backend: Backend, out: Tensor, lse: Tensor, sequences: Sequences) -> Partial:
    """A kernel's result, whose `lse` may cover only the leading tokens.

    `paged_attention` promises the log-sum-exp only under `visible`. So only then is a launch spent on correcting it.
    """
    if sequences.visible is None and len(lse) == len(out):
        return Partial(out, lse)
    whole = backend.empty(*out.shape[:2], dtype=torch.float32)
    if sequences.visible is not None:  # over no keys, the kernels give plus infinity
        torch.nan_to_num(lse, posinf=-torch.inf, neginf=-torch.inf, out=whole[: len(lse)])
    return Partial(out, whole)


class FlashAttention:
    """Attention over keys and values for each head. Version 3 runs on Hopper, and 2 on all else from Ampere on."""

    def __init__(self, version: int) -> None:
        self._version = version

    def add_kernels(self, backend: Backend) -> None:
        """Adds the paged kernel, and the one for expanded latents. Only version 2 has ALiBi."""
        honours = ["alibi"] if self._version == 2 else []
        backend.add_kernel(Backend.paged_attention, self._paged, when=self._takes_paged, honours=honours)
        backend.add_kernel(Backend.attention, self._unpaged, when=self._takes_unpaged)

    def _takes_sizes(self, key_size: int, value_size: int) -> bool:
        if key_size % 8 or value_size % 8 or key_size > LARGEST_HEAD:
            return False
        return key_size == value_size or (self._version == 3 and (key_size, value_size) == (192, 128))

    def _takes_paged(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        selected: Tensor | None,
        out: Tensor | None,
    ) -> bool:
        return (
            selected is None
            and _takes_batch(query, cache, sequences, out)
            and takes_mask(sequences, scoring)
            # Its ALiBi counts from the first key, which shifts the log-sum-exp.
            and (scoring.alibi_slopes is None or (scoring.causal and sequences.visible is None))
            and self._takes_sizes(cache.key_size, cache.value_size)
            and cache.block_size % 16 == 0
        )

    def _paged(
        self,
        backend: CudaBackend,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: None = None,
        out: Tensor | None = None,
    ) -> Partial:
        prepare_for_prefill(backend, query, cache, sequences, scoring)
        queries, out = queries_of(sequences, len(query)), output_for(backend, query, cache, out)
        _, lse = fa_utils.flash_attn_varlen_func(
            q=query[: queries.tokens],
            k=by_slot(cache.keys),
            v=by_slot(cache.values),
            **paged_options(queries, cache),
            **flash_options(self._version, scoring, out[: queries.tokens]),
        )
        return as_partial(backend, out, lse.T, sequences)

    def _takes_unpaged(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> bool:
        return (
            query.dtype == keys.dtype == values.dtype in HALF_TYPES
            and self._takes_sizes(keys.shape[2], max(keys.shape[2], values.shape[2]))
            and is_aligned(query, keys, values)
            # Every query must see a key, or its log-sum-exp would be plus infinity.
            and len(query) > 0
            and len(keys) >= (len(query) if scoring.causal else 1)
            and (scoring.causal or not scoring.window)
        )

    def _unpaged(self, backend: Backend, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        key_size, value_size = keys.shape[2], values.shape[2]
        if not self._takes_sizes(key_size, value_size):
            values = F.pad(values, (0, key_size - value_size))
        out = backend.empty(*query.shape[:2], values.shape[2], dtype=query.dtype)
        query_starts, key_starts = (
            torch.arange(0, len(x) + 1, len(x), dtype=torch.int32, device=x.device) for x in (query, keys)
        )
        _, lse = fa_utils.flash_attn_varlen_func(
            q=query,
            k=keys,
            v=values,
            cu_seqlens_q=query_starts,
            max_seqlen_q=len(query),
            cu_seqlens_k=key_starts,
            max_seqlen_k=len(keys),
            **flash_options(self._version, scoring, out),
        )
        return Partial(out[..., :value_size], lse.T.contiguous())


def _takes_latent(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    return (
        selected is None
        and _takes_batch(query, cache, sequences, out)
        and _is_deepseek(cache, scoring)
        and takes_mask(sequences, scoring)
        and cache.block_size % 16 == 0
    )


def _flash_attention_latent(
    backend: CudaBackend,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    *,
    selected: None = None,
    out: Tensor | None = None,
) -> Partial:
    """FlashAttention 3 takes the rope parts as query and key, and adds the product of `q_v` with the values."""
    prepare_for_prefill(backend, query, cache, sequences, scoring)
    queries, out = queries_of(sequences, len(query)), output_for(backend, query, cache, out)
    query, entries = query[: queries.tokens], by_slot(cache.keys)
    _, lse = fa_utils.flash_attn_varlen_func(
        q=query[..., LATENT_RANK:],
        k=entries[..., LATENT_RANK:],
        v=entries[..., :LATENT_RANK],
        q_v=query[..., :LATENT_RANK],
        **paged_options(queries, cache),
        **flash_options(3, scoring, out[: queries.tokens]),
    )
    return as_partial(backend, out, lse.T, sequences)


def _takes_dense_decode(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    """FlashMLA takes queries of one length only, so it gets those that are single tokens."""
    return (
        (sequences.max_query_len == 1 or sequences.visible is not None)
        and _takes_latent(query, cache, sequences, scoring, selected, out)
        and cache.block_size == FLASHMLA_BLOCK_SIZE
        and query.is_contiguous()
    )


@once_per_pass
def _schedule(queries: Queries, heads: int) -> Any:
    """FlashMLA fills it in the first layer that uses it. It holds for these lengths only."""
    return flashmla.get_mla_metadata()[0]


def _flashmla_dense(
    backend: CudaBackend,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    *,
    selected: None = None,
    out: Tensor | None = None,
) -> Partial:
    prepare_for_prefill(backend, query, cache, sequences, scoring)
    queries, out = queries_of(sequences, len(query)), output_for(backend, query, cache, out)
    _, lse = flashmla.flash_mla_with_kvcache(
        q=query[: queries.tokens].unsqueeze(1),
        k_cache=by_slot(cache.keys),
        block_table=queries.block_table,
        cache_seqlens=queries.kv_lens,
        head_dim_v=LATENT_RANK,
        tile_scheduler_metadata=_schedule(queries, query.shape[1]),
        softmax_scale=float(scoring.scale),
        causal=True,
        out=out[: queries.tokens].unsqueeze(1),
    )
    return as_partial(backend, out, lse[..., 0], sequences)


def _takes_sparse(
    query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, selected: Tensor | None, out: Tensor | None
) -> bool:
    return (
        selected is not None
        and _takes_batch(query, cache, sequences, out)
        and _is_deepseek(cache, scoring)
        and query.dtype == torch.bfloat16
        and query.shape[1] <= SPARSE_HEAD_COUNTS[-1]
        and selected.shape[1] % SPARSE_STEP == 0
        # The kernel reads the whole cache as one list of rows.
        and cache.keys.stride(2) == cache.key_size
        and cache.keys.stride(0) % cache.key_size == 0
    )


def _sparse_heads(tokens: int, heads: int) -> int:
    """How many heads the kernel is given. Hopper has one for few heads, which pays once the tokens fill the GPU."""
    if heads in FEW_SPARSE_HEADS and tokens > TOKENS_FOR_FEW_HEADS and capability() == 90:
        return heads
    return next(count for count in SPARSE_HEAD_COUNTS if count >= heads)


def _flashmla_sparse(
    backend: Backend,
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    *,
    selected: Tensor,
    out: Tensor | None = None,
) -> Partial:
    (tokens, heads, size), block_size = query.shape, cache.block_size
    rows_per_block = cache.keys.stride(0) // size  # other layers' pages may lie between two blocks
    rows = cache.keys.as_strided(((len(cache.keys) - 1) * rows_per_block + block_size, 1, size), (size, size, 1))
    requests, is_padding = requests_of_tokens(sequences, tokens)
    # Nothing is promised of a padding token's selection, so it must not be used as an index.
    positions = selected.masked_fill(is_padding[:, None], -1)
    blocks = sequences.block_table[requests[:, None], positions // block_size]
    indices = torch.add(positions % block_size, blocks, alpha=rows_per_block).masked_fill_(positions < 0, -1)
    if extra_heads := _sparse_heads(tokens, heads) - heads:
        query = F.pad(query, (0, 0, 0, extra_heads))
    result, _, lse = flashmla.flash_mla_sparse_fwd(query, rows, indices[:, None], float(scoring.scale))
    result = result[:, :heads]
    if out is not None or sequences.visible is not None:  # a result that goes to other ranks must be dense
        result = output_for(backend, result, cache, out).copy_(result)
    return as_partial(backend, result, lse[:, :heads], sequences)
