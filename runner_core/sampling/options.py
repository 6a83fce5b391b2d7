"""What a request, and the engine as a whole, can ask of the sampler."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from runner_strategies import Refusal

FLOAT32 = np.finfo(np.float32)


@frozen(eq=False, kw_only=True)
class SamplingOptions:
    """The parts of vLLM's `SamplingParams` that the worker acts on."""

    temperature: float = 0.0
    top_k: int = 0  # 0 or less for all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(factory=dict)
    allowed_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_ids: Collection[int] = ()
    thinking_budget: int | None = None
    forced_ids: Sequence[int] = ()  # tokens to output, whatever the logits say
    logprobs: int | None = None  # -1 for all
    logprob_ids: Sequence[int] = ()  # report these tokens' logprobs instead of the top ones
    prompt_logprobs: int | None = None
    prompt_logprob_ids: NDArray[np.int32] | None = None  # [scored positions, ids]; -1 pads a row
    prompt_logprob_start: int = 0

    def check_numbers(self) -> None:
        """Raises `Refusal` for numbers that the sampler cannot compute with."""
        low, high = float(FLOAT32.tiny), float(FLOAT32.max)
        if not low <= self.repetition_penalty <= high:
            raise Refusal(f"repetition_penalty must be from {low:.2g} to {high:.2g}, not {self.repetition_penalty}")
        if any(bias != bias for bias in self.logit_bias.values()):
            raise Refusal("logit_bias holds NaN")
        for name in ("logprobs", "prompt_logprobs", "prompt_logprob_start"):
            if not isinstance(count := getattr(self, name), Integral | None):
                raise Refusal(f"{name} must be an integer, not {count!r}")

    def check_ids(self, vocab_size: int) -> None:
        """Raises `Refusal` for a token that has no logit. On an accelerator, such an index would be fatal."""
        in_prompt = self.prompt_logprob_ids
        named = {
            "allowed_token_ids": self.allowed_ids,
            "bad_words": [word[-1] for word in self.bad_words],
            "logit_bias": self.logit_bias.keys(),
            "logprob_token_ids": self.logprob_ids,
            "prompt_logprob_token_ids": () if in_prompt is None else [in_prompt.max(initial=0)],
            "trace_decode_token_ids": self.forced_ids,
        }
        for name, ids in named.items():
            if outside := [token for token in ids if not 0 <= token < vocab_size]:
                raise Refusal(f"{name} names token {outside[0]}, but the model's tokens are 0 to {vocab_size - 1}")


@frozen
class ThinkingMarkers:
    """The token sequences that open and close a reasoning section. `forced_end` is written when the budget is spent."""

    start: Sequence[int]
    natural_end: Sequence[int]
    forced_end: Sequence[int]


@frozen(kw_only=True)
class SamplerSettings:
    """Engine-wide settings of the sampler."""

    seed: int = 0  # generates the seeds of requests that have none
    report_processed: bool = False  # logprobs after penalties, temperature and truncation
    report_logits: bool = False  # logits in place of logprobs
    count_nans: bool = False  # only for the report: NaN fails a request whether or not it is counted
    masked_ids: Sequence[int] = ()  # tokens that no request may sample
    thinking: ThinkingMarkers | None = None
