"""What a request, and the engine as a whole, can ask of the sampler."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray


@frozen(eq=False, kw_only=True)
class SamplingOptions:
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
    forced_ids: Sequence[int] = ()  # the output, whatever the model prefers
    logprobs: int | None = None  # -1 for all
    logprob_ids: Sequence[int] = ()  # report these instead of the likeliest
    prompt_logprobs: int | None = None
    prompt_logprob_ids: NDArray[np.int32] | None = None  # [scored positions, ids]; -1 pads a row
    prompt_logprob_start: int = 0


@frozen
class ThinkingMarkers:
    start: Sequence[int]
    natural_end: Sequence[int]
    forced_end: Sequence[int]


@frozen(kw_only=True)
class SamplerSettings:
    seed: int = 0  # for requests that bring none
    report_processed: bool = False  # logprobs after penalties, temperature and truncation
    report_logits: bool = False  # not normalised
    masked_ids: Sequence[int] = ()
    thinking: ThinkingMarkers | None = None
