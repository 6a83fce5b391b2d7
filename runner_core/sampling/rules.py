"""Logits processors, called rules here. A rule serves all its requests at once, in a fixed number of launches.

In shapes, L is the number of rows of logits, and N the number of them whose requests have the rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from runner_core.sampling.positions import NO_TOKEN, SampledPositions
from runner_core.sampling.transfers import Arrays
from runner_core.schedule import Grammar, NewRequest
from runner_core.state import RequestState
from runner_strategies import Ints

FORBIDDEN = -torch.inf
LARGEST_BIAS = 1e30  # exceeds any logit, yet does not overflow when divided by a temperature
NEVER = 1 << 62  # a count of tokens that int64 holds, and no request reaches
UNSETTLED = 256  # the host's bound on a position exceeds it by the drafts in flight, which are far fewer than this

Setting = TypeVar("Setting")


@frozen(eq=False)
class Step:
    """What a rule knows of a step."""

    sampled: SampledPositions
    has_grammar: NDArray[np.bool_]  # [L]


class Rule(ABC, Generic[Setting]):
    """In each step `operands` prepares arrays on the host, and the call gets them as tensors."""

    def __init__(self, state: RequestState, vocab_size: int) -> None:
        self.settings: dict[int, Setting] = {}  # by row of the request state
        self._state = state
        self._backend = state.backend
        self._vocab_size = vocab_size

    @abstractmethod
    def add(self, row: int, request: NewRequest) -> None:
        """Stores the request's setting, if it asks for this rule."""

    def rewind(self, row: int, tokens: Tensor) -> None:
        """Rebuilds what the rule remembers of a request, which now has only these tokens."""

    @abstractmethod
    def operands(self, step: Step, indices: Ints, settings: list[Setting]) -> Arrays:
        """Returns the arrays for the N rows of logits at `indices`, or none if there is nothing to do."""

    @abstractmethod
    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        """Changes the contiguous [L, vocabulary] logits in place."""

    def _entries(self, indices: Ints, ids: Sequence[Ints]) -> tuple[Ints, Ints]:
        """Joins each row's token ids. Returns each one's index into N, and its index into the flattened logits."""
        owners = np.arange(len(ids)).repeat([len(part) for part in ids])
        return owners, indices[owners] * self._vocab_size + np.concatenate(ids)


def as_ints(values: Sequence[int]) -> Ints:
    return np.array(values, dtype=np.int64)


def padded_left(sequences: Sequence[Sequence[int]], width: int) -> NDArray[np.int32]:
    """[sequences, width] Patterns for `matches`."""
    return np.array([[NO_TOKEN] * (width - len(tokens)) + list(tokens) for tokens in sequences], dtype=np.int32)


def matches(tokens: Tensor, patterns: Tensor) -> Tensor:
    """Whether the tokens equal a pattern along the last dimension. A pattern's padding matches any token."""
    return ((tokens == patterns) | (patterns == NO_TOKEN)).all(-1)


def forbidding(where: Tensor) -> Tensor:
    """What to add to logits, to forbid those for which `where` is true."""
    return torch.zeros_like(where, dtype=torch.float32).masked_fill_(where, FORBIDDEN)


def grammar_masks(grammar: Grammar, sampled: SampledPositions) -> tuple[Ints, NDArray[np.uint8]]:
    """Returns the rows of logits that a grammar constrains, and their bitmasks, for `Backend.mask_logits`."""
    order = {request_id: index for index, request_id in enumerate(sampled.batch.request_ids)}
    firsts = np.full(len(order), -1)  # of each request's rows in the bitmask
    rows_each = len(grammar.bitmask) // len(grammar.request_ids)
    firsts[[order[request_id] for request_id in grammar.request_ids]] = np.arange(len(grammar.request_ids)) * rows_each
    indices = (firsts[sampled.requests] >= 0).nonzero()[0]
    return indices, grammar.bitmask[(firsts[sampled.requests] + sampled.drafts_before)[indices]].view(np.uint8)


class AllowedIds(Rule[NDArray[np.uint8]]):
    """The rule for `allowed_token_ids`. A request's setting is their bitmask."""

    def add(self, row: int, request: NewRequest) -> None:
        if ids := request.sampling.allowed_ids:
            allowed = np.zeros(self._vocab_size, dtype=np.bool_)
            allowed[as_ints(ids)] = True
            self.settings[row] = np.packbits(allowed, bitorder="little")

    def operands(self, step: Step, indices: Ints, settings: list[NDArray[np.uint8]]) -> Arrays:
        return indices, np.array(settings)

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        self._backend.mask_logits(logits, *operands)


class LogitBias(Rule[tuple[Ints, NDArray[np.float32]]]):
    """The rule for `logit_bias`. A request's setting is the ids and their biases."""

    def add(self, row: int, request: NewRequest) -> None:
        if bias := request.sampling.logit_bias:
            values = torch.tensor(list(bias.values()), dtype=torch.float32, device="cpu").clamp(max=LARGEST_BIAS)
            self.settings[row] = as_ints(list(bias)), values.numpy()

    def operands(self, step: Step, indices: Ints, settings: list[tuple[Ints, NDArray[np.float32]]]) -> Arrays:
        ids, biases = zip(*settings, strict=True)
        return self._entries(indices, ids)[1], np.concatenate(biases)

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        entries, biases = operands
        logits.view(-1).index_add_(0, entries, biases)


class MinTokens(Rule[tuple[Ints, int]]):
    """The rule for `min_tokens`. A request's setting is its stop tokens, and the first position that may have one."""

    def add(self, row: int, request: NewRequest) -> None:
        options = request.sampling
        # The tokenizer's EOS token may lie outside the model's vocabulary. It then has no logit to forbid.
        if options.min_tokens and (stops := {token for token in options.stop_ids if 0 <= token < self._vocab_size}):
            self.settings[row] = as_ints(list(stops)), request.prompt_len + min(options.min_tokens, NEVER)

    def operands(self, step: Step, indices: Ints, settings: list[tuple[Ints, int]]) -> Arrays:
        stops, firsts = zip(*settings, strict=True)
        if (step.sampled.bounds[indices] >= as_ints(firsts) + (0 if step.sampled.batch.exact else UNSETTLED)).all():
            return ()
        owners, entries = self._entries(indices, stops)
        return entries, indices[owners], as_ints(firsts)[owners], step.has_grammar[indices[owners]]

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        entries, indices, firsts, has_grammar = operands
        flat, too_early = logits.view(-1), step.sampled.positions.device.index_select(0, indices) < firsts
        if step.has_grammar.any():  # a finished grammar allows only stop tokens, so they must stay allowed
            stops = flat.index_select(0, entries)
            flat.index_copy_(0, entries, torch.full_like(stops, FORBIDDEN))
            too_early &= ~has_grammar | (logits.amax(1).index_select(0, indices) > FORBIDDEN)
            flat.index_copy_(0, entries, stops)
        flat.index_add_(0, entries, forbidding(too_early))


class BadWords(Rule[tuple[NDArray[np.int32], int]]):
    """The rule for `bad_words`: it forbids a word's last token when the output ends with the rest of the word.

    A request's setting is its padded words, and the length of its prompt.
    """

    def add(self, row: int, request: NewRequest) -> None:
        if words := request.sampling.bad_words:
            # At least one column comes before the last token, so that no tensor is empty.
            self.settings[row] = padded_left(words, max(2, *map(len, words))), request.prompt_len

    def operands(self, step: Step, indices: Ints, settings: list[tuple[NDArray[np.int32], int]]) -> Arrays:
        tables, prompt_lens = zip(*settings, strict=True)
        owners, entries = self._entries(indices, [words[:, -1] for words in tables])
        prefixes = np.full((len(entries), max(words.shape[1] for words in tables) - 1), NO_TOKEN, dtype=np.int32)
        start = 0
        for words in tables:
            prefixes[start : start + len(words), 1 - words.shape[1] :] = words[:, :-1]
            start += len(words)
        return entries, indices[owners], prefixes, as_ints(prompt_lens)[owners, None]

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        entries, indices, prefixes, prompt_lens = operands
        recent = step.sampled.preceding(indices, prefixes.shape[1], prompt_lens)
        logits.view(-1).index_add_(0, entries, forbidding(matches(recent, prefixes)))


class ForcedTokens(Rule[tuple[Ints, int]]):
    """The rule for `trace_decode_token_ids`. It runs after the draw, and changes the [L] tokens instead of the logits.

    A request's setting is its forced output, and the length of its prompt.
    """

    def add(self, row: int, request: NewRequest) -> None:
        if forced := request.sampling.forced_ids:
            self.settings[row] = as_ints(forced), request.prompt_len

    def operands(self, step: Step, indices: Ints, settings: list[tuple[Ints, int]]) -> Arrays:
        """Each row gets the token for every position that it may have, counting back from its bound."""
        bounds, distances = step.sampled.bounds[indices], np.arange(1 if step.sampled.batch.exact else UNSETTLED)
        candidates = [
            forced.take(bound - prompt_len - distances, mode="clip")
            for (forced, prompt_len), bound in zip(settings, bounds, strict=True)
        ]
        return indices, bounds, np.array(candidates)

    def __call__(self, step: Step, tokens: Tensor, operands: list[Tensor]) -> None:
        indices, bounds, candidates = operands
        distances = bounds - step.sampled.positions.device.index_select(0, indices)
        tokens.index_copy_(0, indices, candidates.gather(1, distances[:, None].clamp(0, UNSETTLED - 1))[:, 0])
