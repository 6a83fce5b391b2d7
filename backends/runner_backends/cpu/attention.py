"""The cpu backend's kernels that write or read a KV cache."""

import torch
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import Library
from runner_strategies import Backend, KVCache, LatentProlog, Partial, Scoring, Sequences, kernel

TOKENS_SCORED_AT_ONCE = 16  # by the indexer
WIDEST_VECTOR = 16  # floats; the indexer pads each row of scores to whole vectors


def _is_standard(cache: KVCache) -> bool:
    """A subclass has a format that the C does not know."""
    return type(cache) is KVCache


class AttentionKernels(HostBackend):
    """Cache writes, attention, the latent prolog and the indexer."""

    library: Library

    @kernel(Backend.write_kv, when=_is_standard)
    def _write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        self.library.launch("write_cache", cache.keys, keys, slots)
        if values is not None:
            self.library.launch("write_cache", cache.values, values, slots)

    @kernel(Backend.paged_attention, when=_is_standard)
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
        self.library.launch("attend", out, lse, query, cache.keys, cache.values, *where, *how)
        return Partial(out, lse)

    @kernel(Backend.attention)
    def _attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        return self._paged_attention(query, *KVCache.of_one_request(keys, values, len(query)), scoring)

    @kernel(Backend.merge)
    def _merge(self, first: Partial, second: Partial) -> Partial:
        out, lse = (self.empty(*tensor.shape, dtype=torch.float32) for tensor in (first.out, first.lse))
        self.library.launch("merge", out, lse, first.out, first.lse, second.out, second.lse)
        return Partial(out, lse)

    @kernel(Backend.latent_prolog, when=_is_standard)
    def _latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """After the products, one launch does both ropes, the latent's norm and the cache write."""
        query, latent, source = prolog.project(self, hidden)
        absorbed, rope = prolog.absorb_nope(self, query), prolog.rope_size
        tensors = absorbed[..., -rope:], cache.keys, query[..., -rope:], latent
        norm = prolog.latent_norm.gain, float(prolog.latent_norm.eps)
        angles = positions, prolog.rotary.table, prolog.rotary.interleaved
        self.library.launch("finish_prolog", *tensors, *norm, *angles, slots)
        return absorbed, source

    @kernel(Backend.select_tokens, when=_is_standard)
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
        self.library.launch("select_tokens", out, scores, query, weights, cache.keys, *where, scratch)
