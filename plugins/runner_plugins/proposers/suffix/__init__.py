"""The `suffix` proposer. It builds on `lookup`, and `corpus` keeps the earlier answers."""

import logging
from collections import Counter
from hashlib import sha256
from typing import Any

from runner_plugins.proposers.lookup import LookupProposer
from runner_plugins.proposers.suffix.corpus import Corpus
from runner_plugins.proposers.text_index import doubling_lengths
from runner_strategies import Backend, EngineTraits, Refusal, hookimpl

logger = logging.getLogger(__name__)

DEFAULTS = {
    "num_speculative_tokens": 16,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_corpus_tokens": 1 << 20,
    "suffix_decoding_max_cached_requests": 10_000,
    "suffix_decoding_max_spec_factor": 1.0,
    "suffix_decoding_min_token_prob": 0.1,
}
SHORTEST_KEY, LONGEST_KEY = 2, 16
LONGEST_MATCH = 256
NO_SALTS = (
    "The scheduler does not pass cache salts on, so the suffix proposer will not learn from earlier requests. "
    "Pass --scheduler-cls runner_core.bridge.corrections.make_scheduler."
)


def most_common_path(continuations: list[list[int]], min_probability: float) -> list[int]:
    """Takes the most frequent token at each step, among the continuations that agree so far. The first wins a tie."""
    path: list[int] = []
    probability = 1.0
    while votes := Counter(tokens[len(path)] for tokens in continuations if len(tokens) > len(path)):
        [(token, count)] = votes.most_common(1)
        if (probability := probability * count / votes.total()) < min_probability:
            break
        path.append(token)
        continuations = [tokens for tokens in continuations if tokens[: len(path)] == path]
        if len(continuations) == 1:
            return continuations[0]
    return path


class Suffix(LookupProposer):
    """Drafts what most often followed the newest tokens, in the request's own text and in earlier answers."""

    learns = True

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        settings = self.speculation.settings
        self._depth = settings["suffix_decoding_max_tree_depth"]
        if self._depth > LONGEST_MATCH:
            raise Refusal(f"suffix_decoding_max_tree_depth must be at most {LONGEST_MATCH}, not {self._depth}")
        self._drafts_per_match = settings["suffix_decoding_max_spec_factor"]
        self._min_probability = settings["suffix_decoding_min_token_prob"]
        self.key_lengths = doubling_lengths(min(SHORTEST_KEY, self._depth), min(LONGEST_KEY, self._depth))
        limit = settings["suffix_decoding_corpus_tokens"] if settings["suffix_decoding_max_cached_requests"] else 0
        self._corpus = Corpus(limit, self.key_lengths)
        self._prompt_lens = [0] * engine.max_requests
        self._salts: list[bytes | None] = [None] * engine.max_requests
        self._has_warned = False

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return DEFAULTS | settings

    @hookimpl
    def request_added(self, row: int, prompt_len: int, cache_salt: str | None) -> None:
        self._prompt_lens[row] = prompt_len
        # A salt is the client's text, of any length. Its digest keeps the corpus within its limit.
        self._salts[row] = None if cache_salt is None else sha256(cache_salt.encode(errors="surrogatepass")).digest()
        if cache_salt is None and not self._has_warned:
            self._has_warned = True
            logger.warning(NO_SALTS)

    @hookimpl
    def request_finished(self, row: int | None) -> None:
        """The prompt's end is kept with the answer, so that the answer's first tokens can be found too."""
        if row is not None and (text := self.texts.pop(row, None)) and (salt := self._salts[row]):
            self._corpus.add(salt, text.tokens[max(self._prompt_lens[row] - self._depth, 0) :])

    def look_up(self, row: int, count: int) -> list[int]:
        """Only the longest matches count. A longer match is trusted with more drafts."""
        own, salt = self.texts[row], self._salts[row]
        suffix = own.tokens[-self._depth :]
        matches = [(text, *text.longest_matches(suffix)) for text in (own, *(self._corpus.of(salt) if salt else ()))]
        longest = max(length for _, length, _ in matches)
        count = min(count, max(int(longest * self._drafts_per_match), 0))
        found = [text.continuation(at, count) for text, length, each in matches if length == longest for at in each]
        return most_common_path(found, self._min_probability)

    def stats(self) -> dict[str, int]:
        return {"corpus_capacity": self._corpus.capacity}
