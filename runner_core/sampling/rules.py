"""Logits processors, called rules here. A rule changes one request's logits at all its sampled positions."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from runner_core.sampling.options import SamplingOptions, ThinkingMarkers
from runner_core.schedule import NewRequest

FORBIDDEN = -torch.inf
LARGEST_BIAS = 1e30  # exceeds any logit, yet does not overflow when divided by a temperature
NEVER = 1 << 62  # a count of tokens that int64 holds, and no request reaches
# A request's last tokens may still change, because they are drafts or are not written yet. Far fewer than this many
# can, so earlier tokens count as settled.
UNSETTLED = 256


@frozen(eq=False)
class RequestLogits:
    """One request's rows of the logits: N consecutive positions, of which all but the first follow a draft."""

    logits: Tensor  # [N, vocabulary], changed in place
    positions: Tensor  # [N] of the token that each row will give
    tokens: Tensor  # the request's tokens and drafts, at least up to the last position
    has_grammar: bool = False

    def preceding(self, count: int, floor: int) -> Tensor:
        """[N, count] The tokens just before each position, with -1 for those at positions below `floor`."""
        index = self.positions[:, None] + torch.arange(-count, 0, device=self.positions.device)
        return self.tokens[index.clamp(min=0)].masked_fill(index < floor, -1)


Rule = Callable[[RequestLogits], None]


def _ids(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)


def allow_only(ids: Tensor) -> Rule:
    """The rule for `allowed_token_ids`."""

    def rule(view: RequestLogits) -> None:
        kept = view.logits[:, ids]
        view.logits.fill_(FORBIDDEN)[:, ids] = kept

    return rule


def add_bias(ids: Tensor, bias: Tensor) -> Rule:
    """The rule for `logit_bias`."""

    def rule(view: RequestLogits) -> None:
        view.logits[:, ids] += bias

    return rule


def no_stop_before(position: int, stop_ids: Tensor) -> Rule:
    """The rule for `min_tokens`: it forbids the stop tokens before `position`."""

    def rule(view: RequestLogits) -> None:
        stops = view.logits[:, stop_ids]
        view.logits[:, stop_ids] = FORBIDDEN
        may_stop = view.positions >= position
        if view.has_grammar:  # a finished grammar allows only stop tokens, so they must stay allowed
            may_stop |= view.logits.amax(1) == FORBIDDEN
        view.logits[:, stop_ids] = stops.masked_fill(~may_stop[:, None], FORBIDDEN)

    return rule


def ban_words(words: Sequence[Sequence[int]], prompt_len: int, device: torch.device) -> Rule:
    """The rule for `bad_words`: it forbids a word's last token when the output ends with the rest of the word."""
    longest = max(map(len, words))
    # Words are padded on the left with -1, which matches any token.
    table = _ids([[-1] * (longest - len(word)) + list(word) for word in words], device)
    prefixes, endings = table[:, :-1], table[:, -1]

    def rule(view: RequestLogits) -> None:
        recent = view.preceding(longest - 1, prompt_len)[:, None]
        prefix_matches = ((recent == prefixes) | (prefixes < 0)).all(-1)
        view.logits.index_add_(1, endings, torch.where(prefix_matches, FORBIDDEN, 0.0))

    return rule


def force(view: RequestLogits, where: Tensor, tokens: Tensor) -> None:
    """In each row for which `where` is true, forbids every token but that row's entry in `tokens`."""
    only = torch.full_like(view.logits, FORBIDDEN).scatter_(1, tokens[:, None], 0.0)
    view.logits.copy_(torch.where(where[:, None], only, view.logits))


class MarkerSearch:
    """Finds, for each sampled position, where a marker last ended before it.

    A call returns [N] positions, each just after the marker, or 0 if it has not appeared. The result for settled tokens
    is kept, so each step searches only the request's last tokens.
    """

    def __init__(self, marker: Sequence[int], device: torch.device) -> None:
        self._marker = _ids(marker, device)
        self._settled = 0
        self._found = _ids([0], device)  # the answer for position `_settled`

    def __call__(self, view: RequestLogits) -> Tensor:
        size, length = len(self._marker), len(view.tokens)
        if length < self._settled + UNSETTLED // 2:  # the request is still short, or was rewound
            self._settled, self._found = 0, torch.zeros_like(self._found)
        first = self._settled
        padded = torch.nn.functional.pad(view.tokens[max(first - size, 0) :], (max(size - first, 0), 0), value=-1)
        ends_here = (padded.unfold(0, size, 1) == self._marker).all(1)
        candidates = torch.arange(first, length + 1, device=padded.device)
        ends = torch.where(ends_here, candidates, self._found).cummax(0).values
        self._settled = max(length - UNSETTLED, first)
        self._found = ends[self._settled - first]
        return ends[view.positions - first]


def limit_thinking(budget: int, markers: ThinkingMarkers, device: torch.device) -> Rule:
    """The rule for a thinking budget: it forces the end marker once an open reasoning section has `budget` tokens."""
    forced_end = _ids(markers.forced_end, device)
    searches = [MarkerSearch(marker, device) for marker in (markers.start, markers.natural_end, markers.forced_end)]

    def rule(view: RequestLogits) -> None:
        opened, *endings = (search(view) for search in searches)
        written = torch.zeros_like(opened)  # how many tokens of the forced end marker are in the output already
        for count in range(1, len(forced_end)):
            written[(view.preceding(count, 0) == forced_end[:count]).all(1)] = count
        over_budget = (opened > torch.maximum(*endings)) & (view.positions - opened >= min(budget, NEVER))
        force(view, over_budget, forced_end[written])

    return rule


class Penalties:
    """The rule for repetition, frequency and presence penalties.

    It keeps a running count of each token in the output, so a step costs the same however long the output is.
    """

    BYTES_PER_TOKEN = 5  # for each token of the vocabulary: a float32 count, and whether the prompt has it

    def __init__(self, request: NewRequest, vocab_size: int, device: torch.device) -> None:
        self._options = request.sampling
        self._vocab_size = vocab_size
        self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        self._in_prompt[_ids(request.tokens[: request.prompt_len], device)] = True
        self.recount(_ids(request.tokens[request.prompt_len :], device))

    def recount(self, output: Tensor) -> None:
        self._counts = output.bincount(minlength=self._vocab_size).float()

    def __call__(self, view: RequestLogits) -> None:
        counts, options = self._counts[None], self._options
        if len(view.positions) > 1:  # each row also counts the drafts before it
            drafts = torch.zeros_like(view.logits)
            drafts[1:].scatter_(1, view.preceding(1, 0)[1:].long(), 1.0)
            counts = counts + drafts.cumsum(0)
        if options.repetition_penalty != 1:
            factor = torch.where(self._in_prompt | (counts > 0), options.repetition_penalty, 1.0)
            view.logits.mul_(torch.where(view.logits > 0, 1 / factor, factor))
        view.logits.sub_(counts * options.frequency_penalty + (counts > 0) * options.presence_penalty)

    def count(self, tokens: Tensor, kept: Tensor) -> None:
        """Adds a step's sampled tokens to the counts. `kept` is false for those after a rejected draft."""
        self._counts.index_add_(0, tokens, kept.float())


def has_penalties(options: SamplingOptions) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1)


def rules_for(
    request: NewRequest,
    penalties: Penalties | None,
    thinking: ThinkingMarkers | None,
    vocab_size: int,
    device: torch.device,
) -> list[Rule]:
    """Returns the rules that a request's options ask for, in the order in which vLLM applies them."""
    options, rules = request.sampling, []
    if options.allowed_ids:
        rules.append(allow_only(_ids(options.allowed_ids, device)))
    if options.logit_bias:
        bias = torch.tensor(list(options.logit_bias.values()), dtype=torch.float32, device=device)
        rules.append(add_bias(_ids(list(options.logit_bias), device), bias.clamp(max=LARGEST_BIAS)))
    # The tokenizer's EOS token may lie outside the model's vocabulary. It then has no logit to forbid.
    if options.min_tokens and (stops := [token for token in options.stop_ids if 0 <= token < vocab_size]):
        rules.append(no_stop_before(request.prompt_len + min(options.min_tokens, NEVER), _ids(stops, device)))
    if penalties is not None:
        rules.append(penalties)
    if options.bad_words:
        rules.append(ban_words(options.bad_words, request.prompt_len, device))
    if options.thinking_budget is not None and thinking is not None:
        rules.append(limit_thinking(options.thinking_budget, thinking, device))
    return rules


def forbidden_by(bitmask: np.ndarray, vocab_size: int) -> np.ndarray:
    """Unpacks a grammar's bitmask into [rows, vocabulary] booleans, which are true for forbidden tokens."""
    return np.unpackbits(~bitmask.view(np.uint8), axis=1, count=vocab_size, bitorder="little").view(np.bool_)
