"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence

import torch
from attrs import frozen
from torch import Tensor

from runner_core.schedule import NewRequest

# A prompt's logits would be the largest tensor by far. They are computed in pieces, and those are scored in slices.
MOST_ROWS, PIECE_BYTES, SLICE_BYTES = 128, 30 << 20, 2 << 20


def _rows_within(size: int, vocab_size: int) -> int:
    return max(1, min(MOST_ROWS, size // (4 * vocab_size)))


def scoring_bytes(vocab_size: int, max_tokens: int) -> int:
    """A piece of a prompt's logits, and three temporaries of a slice."""
    piece, part = (min(_rows_within(size, vocab_size), max_tokens) for size in (PIECE_BYTES, SLICE_BYTES))
    return 4 * vocab_size * (piece + 3 * part)


@frozen(eq=False)
class Scores:
    """The chosen token comes first in each row."""

    ids: Tensor  # [N, 1 + reported] int32
    values: Tensor  # [N, 1 + reported] float32
    ranks: Tensor  # [N] int32, of the chosen token, from 1

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """Narrow parts are padded with minus infinity."""
        width = max(part.ids.shape[1] for part in parts)

        def padded(tensor: Tensor, fill: float) -> Tensor:
            return torch.nn.functional.pad(tensor, (0, width - tensor.shape[1]), value=fill)

        return Scores(
            torch.cat([padded(part.ids, 0) for part in parts]),
            torch.cat([padded(part.values, -torch.inf) for part in parts]),
            torch.cat([part.ranks for part in parts]),
        )


def score(logits: Tensor, chosen: Tensor, others: int | Sequence[int], *, normalize: bool) -> Scores:
    """Reports `others` too: that many of the likeliest tokens (-1 for all), or those ids."""
    if isinstance(others, int):
        ids = logits.topk(min(others, logits.shape[1]) if others >= 0 else logits.shape[1]).indices
    else:
        ids = torch.tensor(others, device=logits.device).expand(len(logits), -1)
    ids = torch.cat([chosen[:, None], ids], dim=1)
    values = logits.gather(1, ids)
    ranks = (logits >= values[:, :1]).sum(1, dtype=torch.int32)
    return Scores(ids.int(), values - logits.logsumexp(1, keepdim=True) if normalize else values, ranks)


class PromptScorer:
    """Collects one prompt's scores over its chunks. Position p scores the token at p + 1."""

    def __init__(
        self, request: NewRequest, logits: Callable[[Tensor], Tensor], vocab_size: int, *, normalize: bool
    ) -> None:
        self._options = request.sampling
        self._prompt = request.tokens
        self._logits = logits
        self._piece, self._slice = (_rows_within(size, vocab_size) for size in (PIECE_BYTES, SLICE_BYTES))
        self._normalize = normalize
        self._top: list[tuple[int, Scores]] = []  # by first position
        self._chosen: list[tuple[int, Tensor]] = []

    @staticmethod
    def wanted_by(request: NewRequest) -> bool:
        asked = request.sampling.prompt_logprobs is not None or request.sampling.prompt_logprob_ids is not None
        return asked and len(request.tokens) == request.prompt_len  # a resumed request has had them

    def add(self, hidden: Tensor, position: int) -> None:
        end = min(position + len(hidden), len(self._prompt) - 1)
        for first in range(max(position, self._options.prompt_logprob_start), end, self._piece):
            self._add_piece(first, self._logits(hidden[first - position : min(first + self._piece, end) - position]))

    def _add_piece(self, first: int, logits: Tensor) -> None:
        slices = [(first + start, logits[start : start + self._slice]) for start in range(0, len(logits), self._slice)]
        if self._options.prompt_logprobs is not None:
            self._top.append((first, Scores.join([self._score_top(*part) for part in slices])))
        if self._options.prompt_logprob_ids is not None:
            self._chosen.append((first, torch.cat([self._score_chosen(*part) for part in slices])))

    def _score_top(self, first: int, logits: Tensor) -> Scores:
        following = torch.tensor(self._prompt[first + 1 : first + 1 + len(logits)], device=logits.device)
        return score(logits, following, self._options.prompt_logprobs or 0, normalize=self._normalize)

    def _score_chosen(self, first: int, logits: Tensor) -> Tensor:
        asked = self._options.prompt_logprob_ids
        assert asked is not None
        rows = asked[first - self._options.prompt_logprob_start :][: len(logits)]
        ids = torch.tensor(rows, dtype=torch.int64, device=logits.device)
        values = (logits.log_softmax(1) if self._normalize else logits).gather(1, ids.clamp(min=0))
        return values.masked_fill(ids < 0, -torch.inf)

    def rewind(self, position: int) -> None:
        self._top = [
            (first, Scores(*(tensor[: position - first] for tensor in (part.ids, part.values, part.ranks))))
            for first, part in self._top
            if first < position
        ]
        self._chosen = [(first, part[: position - first]) for first, part in self._chosen if first < position]

    def top(self) -> Scores | None:
        return Scores.join([part for _, part in self._top]) if self._top else None

    def chosen(self) -> Tensor | None:
        """None if a prefix-cache hit skipped some of the positions that were asked for."""
        whole = self._chosen and self._chosen[0][0] == self._options.prompt_logprob_start
        return torch.cat([part for _, part in self._chosen]) if whole else None
