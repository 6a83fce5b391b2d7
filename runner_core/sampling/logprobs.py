"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from runner_core.sampling.options import SamplingOptions
from runner_core.sampling.transfers import Inputs, Outputs
from runner_core.schedule import NewRequest
from runner_strategies import Backend, Ints

# A whole prompt's logits would be by far the largest tensor, so they are computed in chunks.
MOST_ROWS, CHUNK_BYTES = 128, 30 << 20
HOST_SCRATCH = 6 << 20  # a host scores 2 MiB of logits at a time, with up to three temporaries of that size


def chunk_rows(vocab_size: int) -> int:
    """Returns how many positions of a prompt are scored at once."""
    return max(1, min(MOST_ROWS, CHUNK_BYTES // (4 * vocab_size)))


def scoring_bytes(vocab_size: int, max_tokens: int) -> int:
    """Returns the peak memory of prompt logprobs: one chunk of logits, and the temporaries that score it on a host."""
    chunk = 4 * vocab_size * min(chunk_rows(vocab_size), max_tokens)
    return chunk + min(3 * chunk, HOST_SCRATCH)


def _top_count(asked: int, vocab_size: int) -> int:
    return vocab_size if asked < 0 else min(asked, vocab_size)


@frozen(eq=False)
class Scores:
    """Logprobs at N positions, like vLLM's `LogprobsTensors`. Column 0 is the sampled token, or the prompt's own."""

    ids: Tensor  # [N, 1 + reported] int32
    values: Tensor  # [N, 1 + reported] float32
    ranks: Tensor  # [N] int32, the rank of column 0's token; the likeliest has rank 1

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """Concatenates the parts' rows."""
        return Scores(*map(torch.cat, zip(*((part.ids, part.values, part.ranks) for part in parts), strict=True)))


class SampledScorer:
    """Scores one step's sampled tokens, for the N rows of logits whose requests want logprobs.

    All rows are as wide as the widest. vLLM's engine reads only as many columns as a request asked for.
    """

    def __init__(
        self, indices: Ints, options: Sequence[SamplingOptions], size: int, vocab_size: int, inputs: Inputs
    ) -> None:
        """`indices` are those N of the `size` rows."""
        tops = [0 if each.logprob_ids else _top_count(each.logprobs or 0, vocab_size) for each in options]
        named = [token for each in options for token in each.logprob_ids]
        self._top = top = max(tops)
        self.shape = len(indices), 1 + max(top, *(len(each.logprob_ids) for each in options))
        # The ids are picked from one list: all sampled tokens, then the named tokens, and then each row's top tokens.
        sources = indices[:, None].repeat(self.shape[1], 1)
        sources[:, 1 : 1 + top] = size + len(named) + np.arange(len(indices) * top).reshape(len(indices), top)
        start = size
        for row, each in enumerate(options if named else ()):
            count = len(each.logprob_ids)
            sources[row, 1 : 1 + count] = np.arange(start, start + count)
            start += count
        self._staged = inputs.stage(indices, np.array(named, dtype=np.int64), sources.ravel())

    def rows_of(self, logits: Tensor) -> Tensor:
        """[N, vocabulary] A copy of the rows to report."""
        return logits.index_select(0, self._staged[0])

    def score(self, backend: Backend, logits: Tensor, tokens: Tensor, outputs: Outputs, *, normalize: bool) -> None:
        """Fills the outputs `ids`, `values` and `ranks` from the N rows of logits, and the tokens of all rows."""
        _, named, sources = self._staged
        top = [logits.topk(self._top).indices.flatten()] if self._top else []
        ids = torch.cat([tokens, named, *top]).index_select(0, sources).view(self.shape)
        backend.score_logits(logits, ids, outputs["values"].view(torch.float32), outputs["ranks"], normalize)
        outputs["ids"].copy_(ids)


class PromptScorer:
    """Collects one request's prompt logprobs across its prefill steps. Position p scores the token at p + 1."""

    def __init__(
        self,
        request: NewRequest,
        backend: Backend,
        logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        normalize: bool,
    ) -> None:
        self._backend = backend
        self._options = request.sampling
        self._prompt = request.tokens
        self._logits = logits
        self._chunk_rows = chunk_rows(vocab_size)
        self._normalize = normalize
        self._top: list[tuple[int, Scores]] = []  # (first position, scores) of each chunk
        self._chosen: list[tuple[int, Tensor]] = []

    @staticmethod
    def wanted_by(request: NewRequest) -> bool:
        asked = request.sampling.prompt_logprobs is not None or request.sampling.prompt_logprob_ids is not None
        return asked and len(request.tokens) == request.prompt_len  # a resumed request has had them

    def add(self, hidden: Tensor, position: int) -> None:
        """Scores the hidden states of one prefill step, whose first token is at `position`."""
        end = min(position + len(hidden), len(self._prompt) - 1)
        for first in range(max(position, self._options.prompt_logprob_start), end, self._chunk_rows):
            last = min(first + self._chunk_rows, end)
            self._add_chunk(first, self._logits(hidden[first - position : last - position]))

    def _add_chunk(self, first: int, logits: Tensor) -> None:
        options, upload = self._options, self._backend.upload
        if options.prompt_logprobs is not None:
            ids = upload(np.array(self._prompt[first + 1 : first + 1 + len(logits)], dtype=np.int64)[:, None])
            ids = torch.cat([ids, logits.topk(_top_count(options.prompt_logprobs, logits.shape[1])).indices], dim=1)
            self._top.append((first, Scores(ids.int(), *self._score(logits, ids))))
        if options.prompt_logprob_ids is not None:
            ids = upload(options.prompt_logprob_ids[first - options.prompt_logprob_start :][: len(logits)].astype(int))
            values, _ = self._score(logits[: len(ids)], ids.clamp(min=0))
            self._chosen.append((first, values.masked_fill(ids < 0, -torch.inf)))

    def _score(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values and the ranks."""
        values, ranks = logits.new_empty(ids.shape), ids.new_empty(len(ids), dtype=torch.int32)
        if ids.numel():
            self._backend.score_logits(logits, ids, values, ranks, self._normalize)
        return values, ranks

    def rewind(self, position: int) -> None:
        """Drops the scores from `position` on, which will be computed again."""
        self._top = [
            (first, Scores(*(tensor[: position - first] for tensor in (part.ids, part.values, part.ranks))))
            for first, part in self._top
            if first < position
        ]
        self._chosen = [(first, part[: position - first]) for first, part in self._chosen if first < position]

    def top(self) -> Scores | None:
        """Returns the result for `prompt_logprobs`, if any position was scored."""
        return Scores.join([part for _, part in self._top]) if self._top else None

    def chosen(self) -> Tensor | None:
        """Returns the result for `prompt_logprob_ids`, or None if a prefix-cache hit skipped some of its positions."""
        is_complete = self._chosen and self._chosen[0][0] == self._options.prompt_logprob_start
        return torch.cat([part for _, part in self._chosen]) if is_complete else None
