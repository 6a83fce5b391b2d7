"""The `ngram` proposer. `lookup` keeps each request's text, and `text_index` searches it."""

from typing import Any

from attrs import field, frozen, validators

from runner_plugins.proposers.lookup import LookupProposer
from runner_plugins.proposers.text_index import doubling_lengths
from runner_strategies import Backend, EngineTraits, ProposerOptions

LONGEST_MATCH = 64


@frozen
class NgramOptions(ProposerOptions):
    # The shortest and longest suffix to look up. 0 leaves them to --speculative-config.
    min_match: int = field(default=0, validator=[validators.ge(0), validators.le(LONGEST_MATCH)])
    max_match: int = field(default=0, validator=[validators.ge(0), validators.le(LONGEST_MATCH)])


class Ngram(LookupProposer):
    """Drafts by looking the newest tokens up in the request's own text. Pays when the answer quotes or edits."""

    Options = NgramOptions

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        shortest, self._longest = (self.speculation.settings[f"prompt_lookup_{end}"] for end in ("min", "max"))
        self.key_lengths = doubling_lengths(shortest, self._longest)

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        shortest = settings.get("prompt_lookup_min") or min(3, settings.get("prompt_lookup_max") or 3)
        lookup = {"prompt_lookup_min": shortest, "prompt_lookup_max": max(shortest, 6)}
        return {"num_speculative_tokens": 8, **lookup, **settings}

    @classmethod
    def vllm_settings(cls, options: NgramOptions) -> dict[str, Any]:
        own = {"prompt_lookup_min": options.min_match, "prompt_lookup_max": options.max_match}
        return super().vllm_settings(options) | {key: value for key, value in own.items() if value}

    def look_up(self, row: int, count: int) -> list[int]:
        """What followed the latest occurrence of the longest suffix."""
        text = self.texts[row]
        _, positions = text.longest_matches(text.tokens[-self._longest :])
        return text.continuation(positions[0], count) if positions else []
