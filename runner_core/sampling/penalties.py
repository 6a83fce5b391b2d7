"""The repetition, frequency and presence penalties."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from runner_core.sampling.rules import Rule, Step
from runner_core.sampling.transfers import Arrays
from runner_core.schedule import NewRequest
from runner_core.state import RequestState
from runner_strategies import Ints, TokenPenalties

IN_PROMPT = 1e-30  # the count of a prompt's token: only the repetition penalty notices it


class Penalties(Rule[int]):
    """Keeps a running count of each request's tokens, so a step costs the same however long the output is.

    A request's setting is the length of its prompt.
    """

    BYTES_PER_TOKEN = 4  # for each request and each token of the vocabulary

    def __init__(self, state: RequestState, vocab_size: int) -> None:
        super().__init__(state, vocab_size)
        # [4, requests] The repetition penalty, its inverse, the frequency penalty and the presence penalty.
        self._factors = np.zeros((4, state.padding_row), dtype=np.float32)
        self._repetition = False  # whether any request of the present step has a repetition penalty

    @cached_property
    def _counts(self) -> Tensor:
        """[requests, vocabulary] It is allocated when a request first has a penalty."""
        size = self.BYTES_PER_TOKEN * self._state.padding_row * self._vocab_size
        return self._backend.allocate(size).view(torch.float32).view(-1, self._vocab_size)

    def add(self, row: int, request: NewRequest) -> None:
        options = request.sampling
        if options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1:
            repetition = np.float32(options.repetition_penalty)
            self._factors[:, row] = repetition, 1 / repetition, options.frequency_penalty, options.presence_penalty
            self.settings[row] = request.prompt_len
            self.rewind(row, self._state.tokens[row, : len(request.tokens)])

    def rewind(self, row: int, tokens: Tensor) -> None:
        weights = np.ones(len(tokens), dtype=np.float32)
        weights[: self.settings[row]] = IN_PROMPT
        self._counts[row].zero_().index_add_(0, tokens, self._backend.upload(weights))

    def operands(self, step: Step, indices: Ints, settings: list[int]) -> Arrays:
        sampled = step.sampled
        rows, before = sampled.rows[indices], sampled.drafts_before[indices]
        factors = self._factors[:, rows]
        self._repetition = bool((factors[0] != 1).any())
        # Every row of logits adds its token to a count. The others add 0 to the first request's.
        starts, weights = np.zeros(sampled.size, dtype=np.int64), np.zeros(sampled.size, dtype=np.float32)
        starts[indices], weights[indices] = rows * self._vocab_size, 1
        draft_counts = (np.arange(sampled.most_drafts, 0, -1) <= before[:, None]).astype(np.float32)
        drafts_after = sampled.batch.draft_lens[sampled.requests] - sampled.drafts_before
        return indices, rows, factors, draft_counts, starts, weights, sampled.requests, drafts_after.astype(np.int32)

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        indices, rows, factors, draft_counts = operands[:4]
        drafts = draft_counts.view(torch.int32)  # empty, in a step without drafts
        if most := step.sampled.most_drafts:
            drafts = step.sampled.preceding(indices, most).clamp_(min=0)
        penalties = TokenPenalties(indices, self._counts, rows, factors, self._repetition, drafts, draft_counts)
        self._backend.penalize_logits(logits, penalties)

    def count(self, tokens: Tensor, rejected: Tensor | None, operands: list[Tensor]) -> None:
        """Adds a step's [L] tokens to the counts, except those that follow a rejected draft."""
        starts, weights, requests, drafts_after = operands[4:]
        if rejected is not None:
            weights = weights.masked_fill(drafts_after < rejected.index_select(0, requests), 0)
        self._counts.view(-1).index_add_(0, starts + tokens, weights)
