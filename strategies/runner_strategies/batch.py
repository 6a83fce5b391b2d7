"""The records of one step. R counts requests and T tokens."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
from attrs import define, evolve, frozen
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


class Phase(IntEnum):
    UNDECIDED = 0
    DECODE = 1
    PREFILL = 2


def starts_of(lengths: Ints) -> Ints:
    """Where each of several packed runs begins, followed by their total."""
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, out=starts[1:])
    return starts


@frozen(eq=False, kw_only=True)
class Batch:
    """Which tokens one forward pass computes. Arrays are on the host; tensors are on the device.

    Only the device knows how many drafts the last step accepted, so positions are given as
    offsets from `anchors`, and the host's `positions_bound` may overshoot.
    """

    request_ids: list[str]  # [R]
    rows: Ints  # [R] each request's row in the runner's state, kept for as long as it runs
    query_lens: Ints  # [R] tokens to compute, drafts included
    draft_lens: Ints  # [R] drafts at the end of each query
    prefill_lens: Ints  # [R] tokens known on admission: the prompt, and earlier output after a preemption
    anchors: Tensor  # [state rows] a position for each row
    offsets: Ints  # [R] from the anchor to the first token
    positions_bound: Ints  # [R] the first token's position, or more
    exact: bool  # whether `positions_bound` is the position itself
    num_decodes: int = 0  # classification puts this many decoding requests first
    token_shift: int = 0  # each position is fed the token this far ahead of it
    hidden: Tensor | None = None  # [T, width] a second input, for a draft head or a later pipeline stage

    @property
    def num_tokens(self) -> int:
        return sum(self.query_lens.tolist())

    @property
    def samples(self) -> NDArray[np.bool_]:
        """[R] whether the query reaches the end of what is known, so that a token follows."""
        return self.positions_bound + self.query_lens >= self.prefill_lens

    def advanced(self, tokens: int) -> "Batch":
        """The same queries, this much further on."""
        return evolve(self, offsets=self.offsets + tokens, positions_bound=self.positions_bound + tokens)

    def take(self, indices: Ints) -> "Batch":
        """These requests in this order, not yet classified and without `hidden`."""
        return evolve(
            self,
            request_ids=[self.request_ids[index] for index in indices],
            rows=self.rows[indices],
            query_lens=self.query_lens[indices],
            draft_lens=self.draft_lens[indices],
            prefill_lens=self.prefill_lens[indices],
            offsets=self.offsets[indices],
            positions_bound=self.positions_bound[indices],
            num_decodes=0,
            hidden=None,
        )


@frozen(eq=False)
class Share:
    """One rank's part of a batch."""

    batch: Batch
    restore: Callable[[Tensor], Tensor]  # per-token results of the part -> those of the whole batch


@define(eq=False)
class Lengths:
    """Integers on the device, with a copy on the host that is fetched only when asked for."""

    device: Tensor
    known: Ints | None = None

    def on_host(self) -> list[int]:
        """Waits for the device, unless the host knew the values already."""
        if self.known is None:
            self.known = self.device.cpu().numpy().copy()
        values: list[int] = self.known.tolist()
        return values

    def first(self, count: int) -> "Lengths":
        return Lengths(self.device[:count], None if self.known is None else self.known[:count])


@frozen(eq=False)
class Sequences:
    """Where a batch's tokens and their past lie in one KV cache group.

    In a graph the records are padded: padding requests have no tokens, and padding tokens
    come last, belong to no request and have a negative slot.
    """

    query_starts: Lengths  # [R + 1]
    kv_lens: Lengths  # [R] cached tokens, this step's included
    block_table: Tensor  # [R, blocks] int32; -1 where nothing is allocated
    slots: Tensor  # [T] where each token's keys go; a negative slot is not written
    visible: Lengths | None = None  # [T] keys that each token sees, where the queries are not simply the last keys
    pooled: bool = False  # the requests are those of several ranks: attend to all at once, and read no keys

    def first(self, requests: int, tokens: int) -> "Sequences":
        return Sequences(
            self.query_starts.first(requests + 1),
            self.kv_lens.first(requests),
            self.block_table[:requests],
            self.slots[:tokens],
            None if self.visible is None else self.visible.first(tokens),
        )


@frozen(eq=False)
class ModelInputs:
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    hidden: Tensor | None  # [T, width]
    metadata: tuple[object, ...]  # one entry for each kind of attention layer


@frozen(eq=False)
class ModelOutput:
    """The result of a replay lies in the graphs' memory, and lasts until that model runs again."""

    hidden: Tensor  # [T, width] what logits are computed from
    features: Tensor  # [T, any] what a draft head continues from
    logits: Tensor | None = None  # [T, vocabulary] if the pass has computed them already
    tokens: Tensor | None = None  # [T] if it has drawn from them too

    def first(self, tokens: int) -> "ModelOutput":
        hidden = self.hidden[:tokens]
        features = hidden if self.features is self.hidden else self.features[:tokens]
        logits, drawn = (None if whole is None else whole[:tokens] for whole in (self.logits, self.tokens))
        return ModelOutput(hidden, features, logits, drawn)
