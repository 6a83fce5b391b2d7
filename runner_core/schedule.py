"""What a scheduler asks of one step."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from runner_core.sampling.options import SamplingOptions

BlockIds = Sequence[Sequence[int]]  # for each cache group


@frozen
class NewRequest:
    request_id: str
    tokens: Sequence[int]  # the prompt, and earlier output after a preemption
    prompt_len: int
    computed: int  # tokens that are in the cache already
    blocks: BlockIds
    sampling: SamplingOptions


@frozen
class Progress:
    """Of the requests that were running already."""

    request_ids: Sequence[str] = ()
    computed: Sequence[int] = ()  # as if every draft still in flight were accepted
    new_blocks: Sequence[BlockIds | None] = ()


@frozen(kw_only=True)
class Schedule:
    tokens: Mapping[str, int]  # to compute for each request, room for drafts included
    draft_room: Mapping[str, int] = field(factory=dict)
    receiving: Collection[str] = ()
    finished: Collection[str] = ()
    preempted: Collection[str] = ()
    added: Sequence[NewRequest] = ()
    continuing: Progress = Progress()


@frozen(eq=False)
class Grammar:
    request_ids: Sequence[str]
    bitmask: NDArray[np.int32]  # the same number of rows for each request, one for each position
