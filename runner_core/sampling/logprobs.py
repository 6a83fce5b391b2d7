"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence

import torch
from attrs import frozen
from torch import Tensor

from runner_core.schedule import NewRequest

# A whole prompt's logits would be by far the largest tensor. So they are computed in chunks, and each chunk is scored
# in smaller slices, because scoring makes temporaries.
MOST_ROWS, CHUNK_BYTES, SLICE_BYTES = 128, 30 << 20, 2 << 20


def _rows_within(size: int, vocab_size: int) -> int:
    """Returns how many rows of float32 logits fit in `size` bytes, from 1 to `MOST_ROWS`."""
    return max(1, min(MOST_ROWS, size // (4 * vocab_size)))


def scoring_bytes(vocab_size: int, max_tokens: int) -> int:
    """Returns the peak memory of prompt logprobs: one chunk of logits, and three temporaries the size of a slice."""
    chunk_rows, slice_rows = (min(_rows_within(size, vocab_size), max_tokens) for size in (CHUNK_BYTES, SLICE_BYTES))
    return 4 * vocab_size * (chunk_rows + 3 * slice_rows)


@frozen(eq=False)
class Scores:
    """Logprobs at N positions, like vLLM's `LogprobsTensors`. Column 0 is the sampled token, or the prompt's own."""

    ids: Tensor  # [N, 1 + reported] int32
    values: Tensor  # [N, 1 + reported] float32
    ranks: Tensor  # [N] int32, the rank of column 0's token; the likeliest has rank 1

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """Concatenates the parts' rows. Narrower parts are padded with id 0 and minus infinity."""
        width = max(part.ids.shape[1] for part in parts)

        def padded(tensor: Tensor, fill: float) -> Tensor:
            return torch.nn.functional.pad(tensor, (0, width - tensor.shape[1]), value=fill)

        return Scores(
            torch.cat([padded(part.ids, 0) for part in parts]),
            torch.cat([padded(part.values, -torch.inf) for part in parts]),
            torch.cat([part.ranks for part in parts]),
        )


def score(logits: Tensor, chosen: Tensor, reported: int | Sequence[int], *, normalize: bool) -> Scores:
    """Returns the logprobs of the `chosen` tokens and of the `reported` ones, or their logits without `normalize`.

    `reported` is a list of ids, or a number of top tokens, where -1 means all.
    """
    if isinstance(reported, int):
        ids = logits.topk(min(reported, logits.shape[1]) if reported >= 0 else logits.shape[1]).indices
    else:
        ids = torch.tensor(reported, device=logits.device).expand(len(logits), -1)
    ids = torch.cat([chosen[:, None], ids], dim=1)
    values = logits.gather(1, ids)
    ranks = (logits >= values[:, :1]).sum(1, dtype=torch.int32)
    return Scores(ids.int(), values - logits.logsumexp(1, keepdim=True) if normalize else values, ranks)


class PromptScorer:
    """Collects one request's prompt logprobs across its prefill steps. Position p scores the token at p + 1."""

    def __init__(
        self, request: NewRequest, logits: Callable[[Tensor], Tensor], vocab_size: int, *, normalize: bool
    ) -> None:
        self._options = request.sampling
        self._prompt = request.tokens
        self._logits = logits
        self._chunk_rows, self._slice_rows = (_rows_within(size, vocab_size) for size in (CHUNK_BYTES, SLICE_BYTES))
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
        size = self._slice_rows
        slices = [(first + start, logits[start : start + size]) for start in range(0, len(logits), size)]
        if self._options.prompt_logprobs is not None:
            self._top.append((first, Scores.join([self._score_top(*part) for part in slices])))
        if self._options.prompt_logprob_ids is not None:
            self._chosen.append((first, torch.cat([self._score_chosen(*part) for part in slices])))

    def _score_top(self, first: int, logits: Tensor) -> Scores:
        next_tokens = torch.tensor(self._prompt[first + 1 : first + 1 + len(logits)], device=logits.device)
        return score(logits, next_tokens, self._options.prompt_logprobs or 0, normalize=self._normalize)

    def _score_chosen(self, first: int, logits: Tensor) -> Tensor:
        asked = self._options.prompt_logprob_ids
        assert asked is not None
        rows = asked[first - self._options.prompt_logprob_start :][: len(logits)]
        ids = torch.tensor(rows, dtype=torch.int64, device=logits.device)
        values = (logits.log_softmax(1) if self._normalize else logits).gather(1, ids.clamp(min=0))
        return values.masked_fill(ids < 0, -torch.inf)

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
