"""Latent attention, from hidden states to each head's value."""

import torch
from attrs import evolve
from torch import Tensor

from runner_plugins.attention.mla.metadata import MLAMetadata, PrefillPart, PrefillRequest, Span
from runner_plugins.attention.mla.weights import Prepared, can_fuse
from runner_strategies import (
    AnyWeight,
    Backend,
    CacheLayer,
    LatentProlog,
    LatentSite,
    Partial,
    Refusal,
    Scoring,
    Sequences,
)


class RopePages(CacheLayer):
    """The rope keys' own pages, for a backend that keeps them apart from the latents."""

    @property
    def entry_bytes(self) -> int | None:
        """The keys' part of an entry."""
        return self.cache_format.key_bytes if self.cache_format else None

    def bind(self, pages: Tensor) -> None:
        """Keeps the pages for the layer that attends, which is bound later."""
        self.pages = pages


class MLALayer(CacheLayer):
    """One layer of latent attention.

    Short queries are absorbed: they move into the latent's space, and read the cache as it is. Long prefills are
    expanded: the cached latents become ordinary keys and values. `fused` uses the backend's `latent_prolog`.
    """

    def __init__(self, site: LatentSite, backend: Backend, weights: Prepared, *, fused: bool) -> None:
        super().__init__(site.name)
        self._rope = None if site.rope_name is None else RopePages(site.rope_name)
        self.caches: list[CacheLayer] = [self] if self._rope is None else [self, self._rope]
        for cache in self.caches:
            cache.cache_format = site.cache_format
        self.backend = backend
        self.weights = weights
        self.sizes = weights.sizes
        self._scoring = Scoring(scale=site.scale)
        self._fused = fused and can_fuse(site, backend)
        self._adapters = site.adapters

    @property
    def entry_bytes(self) -> int | None:
        """Without the keys' part, if that has pages of its own."""
        return self.cache_format.value_bytes if self.cache_format and self._rope else super().entry_bytes

    def bind(self, pages: Tensor) -> None:
        """Takes its cache, whose entry is the latent and then the rope key."""
        if self._rope is not None and self._rope.slot is not self.slot:
            raise Refusal(
                f"this backend needs the latents and rope keys of {self.name} in one cache group; "
                "pass --disable-hybrid-kv-cache-manager"
            )
        rope_pages = None if self._rope is None else self._rope.pages
        self._cache = self.lay_out(self.backend, pages, self.sizes.rank + self.sizes.rope, self.sizes.rank, rope_pages)

    def receive(self, blocks: Tensor) -> None:
        """Lets the backend convert blocks that a prefill node has sent."""
        self.backend.adopt_blocks(self._cache, blocks)

    def attend(self, hidden: Tensor, positions: Tensor, out: Tensor, selected: Tensor | None = None) -> None:
        """Fills `out`, [T, heads, value size]. `selected` takes the place of the layer's own `select`."""
        metadata: MLAMetadata = self.slot.value
        sequences, prolog = metadata.sequences, self.weights.prolog
        if metadata.prefill is not None:
            self._attend_with_prefill(hidden, positions, sequences.slots, metadata.prefill, out)
            return
        if self._fused:
            query, source = self.access.writer.latent_prolog(hidden, positions, prolog, self._cache, sequences.slots)
        else:
            query, source = self._project_and_cache(prolog, hidden, positions, sequences.slots)
            query = prolog.absorb_query(self.backend, query)
        selected = self.select(hidden, source, positions) if selected is None else selected
        self._attend_absorbed(query, sequences, selected, out)

    def select(self, hidden: Tensor, query_source: Tensor, positions: Tensor) -> Tensor | None:
        """The cached positions that each token attends to, or None for all."""
        return None

    def _attend_absorbed(self, query: Tensor, sequences: Sequences, selected: Tensor | None, out: Tensor) -> None:
        latents = self.access.reader.paged_attention(query, self._cache, sequences, self._scoring, selected=selected)
        self.backend.linear_per_head(latents.out, self.weights.value_up, out)
        if self._adapters:
            self._adapters.add_absorbed_values(out, latents.out)

    def _project_and_cache(
        self, prolog: LatentProlog, hidden: Tensor, positions: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Caches each token's latent. Returns the rotated query, and what `query_up` was applied to."""
        query, entries, source = prolog.project_and_rotate(self.backend, hidden, positions)
        self.access.writer.write_kv(self._cache, entries, None, slots)
        return query, source

    def _attend_with_prefill(
        self, hidden: Tensor, positions: Tensor, slots: Tensor, part: PrefillPart, out: Tensor
    ) -> None:
        """Latents become ordinary keys and values, which costs less when many queries share them."""
        expansion = self.weights.expansion
        assert expansion is not None, "a layer without prefill weights must get no prefill part"
        queries, _ = self._project_and_cache(expansion, hidden, positions, slots)
        if absorbed := part.requests[0].tokens.start:
            query = expansion.absorb_query(self.backend, queries[:absorbed])
            self._attend_absorbed(query, part.absorbed, None, out[:absorbed])
        out[part.requests[-1].tokens.stop :].zero_()  # padding
        unmasked = evolve(self._scoring, causal=False)
        for request in part.requests:
            query = queries[request.tokens]
            result = self._attend_expanded(query, request, request.new, expansion.latent_up, self._scoring)
            for chunk in request.context:
                result = self.backend.merge(
                    result, self._attend_expanded(query, request, chunk, expansion.latent_up, unmasked)
                )
            out[request.tokens] = result.out

    def _attend_expanded(
        self, query: Tensor, request: PrefillRequest, span: Span, latent_up: AnyWeight, scoring: Scoring
    ) -> Partial:
        """Attention of one request over a run of its positions."""
        sizes, cached = self.sizes, self.access.reader.read_keys(self._cache, request.blocks, *span)
        latent, rope = cached.split([sizes.rank, sizes.rope], dim=2)
        expanded = self.backend.linear(latent, latent_up)
        if adapters := self._adapters and self._adapters.latent_up:
            adapters.add_to(expanded, latent, adapters.slots[request.tokens.start].expand(len(latent)))
        expanded = expanded.view(len(latent), sizes.heads, -1)
        keys = torch.cat([expanded[..., : sizes.nope], rope.expand(-1, sizes.heads, -1)], dim=2)
        return self.backend.attention(query, keys, expanded[..., sizes.nope :], scoring)
