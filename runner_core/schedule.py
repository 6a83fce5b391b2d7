"""What a scheduler asks of one step. These records mirror vLLM's `SchedulerOutput`, without importing vLLM."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import define, field, frozen
from numpy.typing import NDArray

from runner_core.sampling.options import SamplingOptions

BlockIds = Sequence[Sequence[int]]  # for each cache group


@frozen
class NewRequest:
    """A request that needs a row: a new one, or one that resumes after a preemption."""

    request_id: str
    tokens: Sequence[int]  # the prompt, and earlier output after a preemption
    prompt_len: int
    computed: int  # tokens that are in the cache already
    blocks: BlockIds
    sampling: SamplingOptions
    cache_salt: str | None = ""  # None if the scheduler does not say


@define
class Progress:
    """The scheduler's update for requests that have a row already, like vLLM's `CachedRequestData`."""

    request_ids: Sequence[str] = ()
    computed: Sequence[int] = ()  # tokens in the cache, if every draft still in flight is accepted
    new_blocks: Sequence[BlockIds | None] = ()


@define(kw_only=True)
class Schedule:
    """One step's work, and the changes to the set of requests that come before it."""

    tokens: Mapping[str, int]  # how many to compute for each request, `draft_room` included
    draft_room: Mapping[str, int] = field(factory=dict)  # how many of those tokens are reserved for drafts
    receiving: Collection[str] = ()  # requests whose KV cache a connector has begun to fetch
    finished: Collection[str] = ()
    preempted: Collection[str] = ()
    added: Sequence[NewRequest] = ()
    continuing: Progress = field(factory=Progress)


@frozen(eq=False)
class Grammar:
    """The tokens that structured output allows, as one bit for each token of the vocabulary."""

    request_ids: Sequence[str]
    bitmask: NDArray[np.int32]  # the same number of rows for each request, one for each position
