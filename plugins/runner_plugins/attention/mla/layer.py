"""Latent attention, from hidden states to each head's value."""

import torch
from attrs import evolve
from torch import Tensor

from runner_plugins.attention.mla.metadata import MLAMetadata, PrefillPart, Span
from runner_plugins.attention.mla.weights import Prepared
from runner_strategies import AnyWeight, Backend, CacheLayer, LatentSite, Partial, Scoring, Sequences


class RopePages(CacheLayer):
    """The rope keys' own pages, for a backend that keeps them apart from the latents."""

    def bind(self, pages: Tensor) -> None:
        self.pages = pages


class MLALayer(CacheLayer):
    def __init__(self, site: LatentSite, backend: Backend, weights: Prepared, *, fused: bool) -> None:
        super().__init__(site.name)
        self._rope = None if site.rope_name is None else RopePages(site.rope_name)
        self.caches: list[CacheLayer] = [self] if self._rope is None else [self, self._rope]
        self.backend = backend
        self.weights = weights
        self.sizes = weights.sizes
        self._scoring = Scoring(scale=site.scale)
        self._fused = fused

    def bind(self, pages: Tensor) -> None:
        rope_pages = None if self._rope is None else self._rope.pages
        self._cache = self.backend.kv_cache(pages, self.sizes.rank + self.sizes.rope, self.sizes.rank, rope_pages)

    def receive(self, blocks: Tensor) -> None:
        self.backend.adopt_blocks(self._cache, blocks)

    def attend(self, hidden: Tensor, positions: Tensor, out: Tensor) -> None:
        """Fills `out`, [T, heads, value size]."""
        metadata: MLAMetadata = self.slot.value
        sequences, prolog = metadata.sequences, self.weights.prolog
        if metadata.prefill is not None:
            self._attend_with_prefill(hidden, positions, sequences.slots, metadata.prefill, out)
            return
        if self._fused:
            query, source = self.access.writer.latent_prolog(hidden, positions, prolog, self._cache, sequences.slots)
        else:
            heads, source = self._project(hidden, positions, prolog.down, prolog.query_up, sequences.slots)
            query = self._absorb(heads)
        self._attend_absorbed(query, sequences, self.select(hidden, source, positions), out)

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor) -> Tensor | None:
        """The cached positions that each token attends to, or None for all."""
        return None

    def _absorb(self, heads: Tensor) -> Tensor:
        """Queries move into the latent space, so all heads read the one cached entry of each token."""
        sizes = self.sizes
        query = heads.new_empty(len(heads), sizes.heads, sizes.rank + sizes.rope)
        self.backend.linear_per_head(heads[..., : sizes.nope], self.weights.prolog.absorb, query[..., : sizes.rank])
        query[..., sizes.rank :] = heads[..., sizes.nope :]
        return query

    def _attend_absorbed(self, query: Tensor, sequences: Sequences, selected: Tensor | None, out: Tensor) -> None:
        latents = self.access.reader.paged_attention(query, self._cache, sequences, self._scoring, selected=selected)
        self.backend.linear_per_head(latents.out, self.weights.value_up, out)

    def _project(
        self, hidden: Tensor, positions: Tensor, down: AnyWeight, query_up: AnyWeight, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Caches each token's latent. Returns the rotated query, and what `query_up` was applied to."""
        backend, prolog, sizes = self.backend, self.weights.prolog, self.sizes
        low = backend.linear(hidden, down)
        low_query, latent, rope = low.tensor_split([-sizes.rank - sizes.rope, -sizes.rope], dim=1)
        source = hidden if prolog.query_norm is None else backend.normalize(low_query, prolog.query_norm)
        query = backend.linear(source, query_up).unflatten(1, (sizes.heads, -1))
        backend.rotate(query[..., sizes.nope :], positions, prolog.rotary)
        backend.rotate(rope[:, None], positions, prolog.rotary)
        entry = torch.cat([backend.normalize(latent, prolog.latent_norm), rope], dim=1)
        self.access.writer.write_kv(self._cache, entry[:, None], None, slots)
        return query, source

    def _attend_with_prefill(
        self, hidden: Tensor, positions: Tensor, slots: Tensor, part: PrefillPart, out: Tensor
    ) -> None:
        """Latents become ordinary keys and values, which costs less when many queries share them."""
        expansion = self.weights.expansion
        assert expansion is not None, "a layer without prefill weights must get no prefill part"
        queries, _ = self._project(hidden, positions, expansion.down, expansion.query_up, slots)
        if absorbed := part.requests[0].tokens.start:
            self._attend_absorbed(self._absorb(queries[:absorbed]), part.absorbed, None, out[:absorbed])
        out[part.requests[-1].tokens.stop :] = 0  # padding
        everything = evolve(self._scoring, causal=False)
        for request in part.requests:
            query = queries[request.tokens]
            result = self._over(query, request.blocks, request.new, expansion.latent_up, self._scoring)
            for chunk in request.context:
                result = self.backend.merge(
                    result, self._over(query, request.blocks, chunk, expansion.latent_up, everything)
                )
            out[request.tokens] = result.out

    def _over(self, query: Tensor, blocks: Tensor, span: Span, latent_up: AnyWeight, scoring: Scoring) -> Partial:
        sizes = self.sizes
        latent, rope = self.access.reader.read_keys(self._cache, blocks, *span).split([sizes.rank, sizes.rope], dim=2)
        expanded = self.backend.linear(latent, latent_up).view(len(latent), sizes.heads, -1)
        keys = torch.cat([expanded[..., : sizes.nope], rope.expand(-1, sizes.heads, -1)], dim=2)
        return self.backend.attention(query, keys, expanded[..., sizes.nope :], scoring)
