from typing import Any

import numpy as np
from attrs import field, frozen, validators

from runner_strategies import Drafts, Ints, Proposer, ProposerOptions, Verified, hookimpl

LONGEST_MATCH = 64


@frozen
class NgramOptions(ProposerOptions):
    # The shortest and longest suffix to look up. 0 leaves them to --speculative-config.
    min_match: int = field(default=0, validator=[validators.ge(0), validators.le(LONGEST_MATCH)])
    max_match: int = field(default=0, validator=[validators.ge(0), validators.le(LONGEST_MATCH)])


def continuation(history: Ints, shortest: int, longest: int, count: int) -> Ints:
    """The tokens after the last earlier occurrence of the longest suffix. They are repeated if they are too few."""
    text, width = history.tobytes(), history.itemsize
    found = -1
    for length in range(shortest, min(longest, len(history) - 1) + 1):
        suffix, limit = text[-length * width :], len(text) - width
        while (start := text.rfind(suffix, 0, limit)) > 0 and start % width:  # a match across two tokens' bytes
            limit = start + len(suffix) - 1
        if start < 0:
            break
        found = start // width + length
    return history[:0] if found < 0 else np.resize(history[found:], count)


class Ngram(Proposer):
    """Drafts by looking the newest tokens up in the request's own text. Pays when the answer quotes or edits."""

    Options = NgramOptions

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        shortest = settings.get("prompt_lookup_min") or min(3, settings.get("prompt_lookup_max") or 3)
        lookup = {"prompt_lookup_min": shortest, "prompt_lookup_max": max(shortest, 6)}
        return {"num_speculative_tokens": 8, **lookup, **settings}

    @classmethod
    def vllm_settings(cls, options: NgramOptions) -> dict[str, Any]:
        own = {"prompt_lookup_min": options.min_match, "prompt_lookup_max": options.max_match}
        return super().vllm_settings(options) | {key: value for key, value in own.items() if value}

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        if not count:
            return None
        shortest, longest = (self.speculation.settings[f"prompt_lookup_{end}"] for end in ("min", "max"))
        found = [continuation(history, shortest, longest, count) for history in verified.histories()]
        lengths = np.array([len(tokens) for tokens in found])
        if not lengths.any():
            return None
        return Drafts(self.backend.upload(np.stack([np.resize(tokens, count) for tokens in found])), lengths)
