"""Attention in both directions within an image, as in Gemma 3.

A token sees what causal attention shows it, and also the later tokens of its image. The two parts are merged.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from runner_strategies import Backend, Batch, CacheReader, KVCache, Partial, Scoring, Sequences, starts_of

Span = tuple[int, int, int, int]  # a request's index, the span's first token in the pass, its position, and its end


def spans_in(batch: Batch, images: Mapping[str, Sequence[tuple[int, int]]]) -> list[Span]:
    """The parts of images that the pass computes. One may begin within its image, after a prefix hit."""
    spans, starts = [], starts_of(batch.query_lens).tolist()
    for index, (request_id, position) in enumerate(zip(batch.request_ids, batch.positions_bound.tolist(), strict=True)):
        for begin, end in images.get(request_id, ()):
            first, end = max(begin, position), min(end, position + starts[index + 1] - starts[index])
            if end - first > 1:
                spans.append((index, starts[index] + first - position, first, end))
    return spans


class SpanReader:
    """A `CacheReader` that computes the tokens in `spans` again. Whoever owns that list refills it for each pass."""

    def __init__(self, inner: CacheReader, backend: Backend, spans: Sequence[Span]) -> None:
        self._inner, self._backend, self._spans = inner, backend, spans

    def read_keys(self, *arguments: Any) -> Tensor:
        return self._inner.read_keys(*arguments)

    def select_tokens(self, *arguments: Any, **keywords: Any) -> None:
        self._inner.select_tokens(*arguments, **keywords)

    def paged_attention(
        self, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, **keywords: Any
    ) -> Partial:
        result = self._inner.paged_attention(query, cache, sequences, scoring, **keywords)
        upload = self._backend.upload_lengths
        for request, token, first, end in self._spans:
            # The last token has no later one.
            tokens, blocks = slice(token, token + end - 1 - first), sequences.block_table[request : request + 1]
            own = Sequences(
                query_starts=upload(np.array([0, end - 1 - first])),
                kv_lens=upload(np.array([end - 1])),
                block_table=blocks,
                slots=sequences.slots[tokens],
                visible=upload(np.arange(first + 1, end)),  # a backend promises the log-sum-exp only with this
            )
            earlier = self._inner.paged_attention(query[tokens], cache, own, scoring)
            later = self._later(query[tokens], cache, blocks[0], first, end, scoring)
            result.out[tokens] = self._backend.merge(earlier, later).out
        return result

    def _later(self, query: Tensor, cache: KVCache, blocks: Tensor, first: int, end: int, scoring: Scoring) -> Partial:
        """Attention over the keys after each token, which is causal attention read backwards."""
        columns, offsets = self._backend.upload_all(*np.divmod(np.arange(end - 1, first, -1), cache.block_size))
        keys, values = (each.to(query.dtype) for each in cache.gather(blocks[columns].long(), offsets))
        backwards = self._backend.attention(query.flip(0), keys, values, evolve(scoring, window=0))
        return Partial(backwards.out.flip(0), backwards.lse.flip(0))
