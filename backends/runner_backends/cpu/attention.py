"""The cpu backend's kernels that write or read a KV cache."""

from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import Library
from runner_strategies import (
    Backend,
    CacheEncoding,
    CacheFormat,
    CachePart,
    KVCache,
    LatentProlog,
    Partial,
    QuantizedCache,
    Scoring,
    Sequences,
    kernel,
)

SCORINGS = "chunk", "alibi"
TOKENS_SCORED_AT_ONCE = 16  # by the indexer
WIDEST_VECTOR = 16  # floats; the indexer pads each row of scores to whole vectors
NOT_QUANTIZED = *[None] * 8, False  # the fields of an absent `QuantizedCache` in cache.h


def _is_standard(cache: KVCache) -> bool:
    return type(cache) is KVCache


def _is_quantized(cache: KVCache) -> bool:
    return type(cache) is QuantizedCache


def _is_known(cache: KVCache) -> bool:
    """Any other subclass has a format that the C does not know."""
    return type(cache) in (KVCache, QuantizedCache)


def _takes_attention(cache: KVCache, scoring: Scoring, selected: Tensor | None) -> bool:
    """With selected keys, the C counts keys and not positions."""
    return _is_known(cache) and (selected is None or not scoring.extensions)


def _dense(encoding: CacheEncoding) -> CacheEncoding:
    scale, zero_point = (None if t is None else t.contiguous() for t in (encoding.scale, encoding.zero_point))
    return evolve(encoding, scale=scale, zero_point=zero_point)


def _part(part: CachePart | None) -> tuple[Tensor | None, ...]:
    """The fields of `Part` in cache.h."""
    if part is None:
        return None, None, None, None
    token_scales = None if part.token_scales is None else part.token_scales[..., None]
    return part.data, token_scales, part.encoding.scale, part.encoding.zero_point


def _parts(cache: QuantizedCache) -> tuple[Any, ...]:
    """The fields of `QuantizedCache` in cache.h."""
    return *_part(cache.key_part), *_part(cache.value_part), cache.format.site.is_latent


class AttentionKernels(HostBackend):
    """Cache writes, attention, the latent prolog and the indexer."""

    library: Library
    batch_invariant: bool

    def quantized_cache(self, pages: Tensor, format: CacheFormat, rope_pages: Tensor | None = None) -> KVCache:
        """A format may expand one scale over all channels, but the kernels load a vector of them."""
        dense = evolve(format, keys=_dense(format.keys), values=_dense(format.values))
        return super().quantized_cache(pages, dense, rope_pages)

    @kernel(Backend.write_kv, when=_is_standard)
    def _write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        self.library.launch("write_cache", cache.keys, keys, slots)
        if values is not None:
            self.library.launch("write_cache", cache.values, values, slots)

    @kernel(Backend.write_kv, when=_is_quantized)
    def _write_quantized(self, cache: QuantizedCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        if values is None:
            values, keys = keys[..., : cache.value_size], keys[..., cache.value_size :]
        self.library.launch("write_quantized", *_parts(cache), keys, values, slots)

    @kernel(Backend.read_keys, when=_is_quantized)
    def _read_quantized(self, cache: QuantizedCache, blocks: Tensor, start: int, end: int) -> Tensor:
        if not 0 <= start <= end <= len(blocks) * cache.block_size:
            raise IndexError(f"positions {start} to {end} are not within {len(blocks)} blocks")
        out = self.empty(end - start, cache.heads, cache.key_size, dtype=cache.dtype)
        self.library.launch("read_quantized", out, *_parts(cache), blocks[None], start)
        return out

    @kernel(Backend.paged_attention, when=_takes_attention, honours=SCORINGS)
    def _paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        if out is None:
            out = self.empty(*query.shape[:2], cache.value_size, dtype=query.dtype)
        lse = self.empty(*query.shape[:2], dtype=torch.float32)
        lengths = self.lengths_for_launch(sequences.query_starts), self.lengths_for_launch(sequences.kv_lens)
        where = sequences.block_table, *lengths, sequences.visible and sequences.visible.device, selected
        how = float(scoring.scale), scoring.window, float(scoring.soft_cap), scoring.causal
        operands = out, lse, query, cache.keys, cache.values, *where, *how, scoring.chunk, scoring.alibi_slopes
        parts = _parts(cache) if isinstance(cache, QuantizedCache) else NOT_QUANTIZED
        self.library.launch("attend", *operands, self.empty(1, dtype=torch.int64), self.batch_invariant, *parts)
        return Partial(out, lse)

    @kernel(Backend.attention, honours=SCORINGS)
    def _attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        return self._paged_attention(query, *KVCache.of_one_request(keys, values, len(query)), scoring)

    @kernel(Backend.merge)
    def _merge(self, first: Partial, second: Partial) -> Partial:
        out, lse = (self.empty(*tensor.shape, dtype=torch.float32) for tensor in (first.out, first.lse))
        self.library.launch("merge", out, lse, first.out, first.lse, second.out, second.lse)
        return Partial(out, lse)

    @kernel(Backend.add_sinks)
    def _add_sinks(self, attended: Partial, sinks: Tensor, out: Tensor) -> None:
        self.library.launch("add_sinks", out, attended.out, attended.lse, sinks)

    @kernel(Backend.latent_prolog, when=_is_known, honours=["adapters"])
    def _latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """After the products, one launch does both ropes, the latent's norm and a standard cache's write."""
        query, latent, source = prolog.project(self, hidden)
        absorbed, rope = prolog.absorb_nope(self, query), prolog.rope_size
        norm, is_direct = prolog.latent_norm, _is_standard(cache)
        entries = cache.keys if is_direct else self.empty(len(latent), 1, 1, cache.key_size, dtype=latent.dtype)
        tensors = absorbed[..., -rope:], entries, query[..., -rope:], latent, norm.gain
        angles = positions, prolog.rotary.table, prolog.rotary.interleaved
        where = slots if is_direct else None
        self.library.launch("finish_prolog", *tensors, float(norm.eps), *angles, where, norm.bias, norm.centred)
        if not is_direct:
            self.write_kv(cache, entries[:, 0], None, slots)
        return absorbed, source

    @kernel(Backend.select_tokens, when=_is_known)
    def _select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        longest = sequences.block_table.shape[1] * cache.block_size
        scratch = self.empty(TOKENS_SCORED_AT_ONCE, longest + WIDEST_VECTOR, dtype=torch.float32)
        lengths = sequences.query_starts.device, sequences.kv_lens.device
        where = sequences.block_table, *lengths, sequences.visible and sequences.visible.device
        operands = out, scores, query, weights, cache.keys, *where, scratch
        if isinstance(cache, QuantizedCache):
            self.library.launch("select_quantized", *operands, *_parts(cache))
        else:
            self.library.launch("select_tokens", *operands)
