"""What a proposer is given and what it returns."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_strategies.batch import Batch, ModelOutput
from runner_strategies.engine import Speculation
from runner_strategies.lengths import Ints, starts_of
from runner_strategies.plugin import Plugin


class _TokenTable(Protocol):
    """It is indexed like a tensor of [rows, positions]."""

    def __getitem__(self, index: Any) -> Tensor: ...

    def __setitem__(self, index: Any, tokens: Tensor) -> None: ...


@frozen(eq=False, kw_only=True)
class Verified:
    """A step after its tokens were sampled and its drafts were verified. The runner makes it for `propose`.

    T counts the step's tokens. S counts the requests that sampled a token, which are those that get drafts.
    A request in the middle of its prompt is in `batch`, but is not one of the S.
    """

    batch: Batch
    """What the target computed in this step, with the drafts that it has just rejected."""
    features: Tensor
    """[T, any] The target's hidden states for `batch`."""
    following: Batch
    """The S requests, with one token each: the one just sampled, which the target has not read yet."""
    last_kept: Tensor
    """[S] For each request, the index into T of the token from whose hidden state the newest was sampled."""
    _rows: Tensor  # [S] `following.rows` on the device
    _tokens: _TokenTable  # every token so far; drafts go after the newest
    _choose: Callable[[Tensor, Tensor], Tensor]  # logits, positions -> tokens

    def histories(self) -> list[Ints]:
        """All tokens of each of the S requests, from the prompt to the newest. This waits for the device."""
        newest = self.following.anchors[self._rows].tolist()
        rows = self.following.rows.tolist()
        return [self._tokens[row, : end + 1].cpu().numpy() for row, end in zip(rows, newest, strict=True)]

    def tokens_from(self, starts: Ints) -> list[Ints]:
        """Like `histories`, but each request's tokens begin at its position in `starts`, [S].

        A proposer that keeps what it has read can so fetch only what is new, in one transfer for the whole batch.
        """
        lengths = self.following.anchors[self._rows].cpu().numpy() + 1 - starts
        firsts = starts_of(lengths)
        index = np.stack([self.following.rows.repeat(lengths), (starts - firsts[:-1]).repeat(lengths)])
        index[1] += np.arange(firsts[-1])
        tokens = self._tokens[tuple(self._rows.new_tensor(index))].cpu().numpy()
        return [tokens[first:end] for first, end in pairwise(firsts.tolist())]

    def newest_tokens(self) -> Tensor:
        """[S] The token that each request has just sampled, on the device."""
        return self._tokens[self._rows, self.following.anchors[self._rows]].long()

    def fill(self, token: int, count: int) -> None:
        """Puts `token` in the place of each request's first `count` drafts, as a block head's mask."""
        distances = torch.arange(1, count + 1, device=self._rows.device)
        positions = self.following.anchors[self._rows][:, None] + distances
        self._tokens[self._rows[:, None], positions] = torch.full_like(positions, token, dtype=torch.int32)

    def draft(self, logits: Tensor, index: int) -> Tensor:
        """Picks each request's draft number `index` from float32 [S, vocabulary], and stores it for the next pass.

        Unless drafts are greedy, it draws with the noise that the target will use there, so that the two agree more.
        """
        positions = self.following.anchors[self._rows] + (index + 1)
        tokens = self._choose(logits, positions)
        self._tokens[self._rows, positions] = tokens.int()
        return tokens


@frozen(eq=False)
class Drafts:
    """A proposer's answer, with a row for each request of `Verified.following`."""

    tokens: Tensor
    """[S, at most `count`] Token ids on the device. A request with fewer drafts is padded with any valid id."""
    lengths: Ints | None = None
    """[S] How many drafts each request has, on the host. None means that all rows are full."""


class Drafter(Protocol):
    """A second model, which runs the same way as the target: split between ranks, with metadata and graphs."""

    @property
    def max_len(self) -> int:
        """The longest text for which it can draft."""

    def run(self, batch: Batch) -> ModelOutput:
        """One forward pass, which also fills the drafter's KV cache."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits over the target's vocabulary."""


@frozen
class ProposerOptions:
    """The options that every proposer has. Subclass it to add more."""

    tokens: int = field(default=0, validator=validators.ge(0))
    """The most drafts in a step, up to the proposer's `max_drafts`. 0 leaves it to `--speculative-config`."""
    adaptive: bool = True
    """Whether the runner asks for fewer drafts, or none, when more would not pay."""


class Proposer(Plugin):
    """A plugin that implements `propose`. Its attributes tell the runner and vLLM's scheduler what it needs."""

    role = "proposer"
    Options: ClassVar[type[Any]] = ProposerOptions
    max_drafts: ClassVar[int] = 8
    """The most drafts that it can give a request in one step."""
    vllm_method: ClassVar[str | None] = None
    """The speculative method of vLLM's whose checkpoints it drafts with, such as `eagle` or `draft_model`.

    vLLM then configures the draft model and reserves cache slots as it does for that method.
    """
    drafter_kind: ClassVar[Literal["head", "block_head", "model"] | None] = None
    """What its adapter loads: a head that continues the target's hidden states, or a model that reads only tokens.

    A block head has two passes. The first caches the target's hidden states, and the second reads a block of tokens.
    """
    learns: ClassVar[bool] = False
    """Whether a request's drafts may depend on other requests."""
    extra_tokens: int = 0
    """By how many tokens the drafter's queries are longer than the target's."""
    block_width: int = 0
    """If not 0, its drafting pass has this many tokens for each request, however many drafts are asked for."""
    drafter: Drafter | None = None
    """The draft model that its adapter loaded. The runner sets it."""
    drafters: Sequence[Drafter] = ()
    """That model once for each of its `DraftModule.passes`. The runner sets it, and `drafter` is the first."""
    rests: bool = False
    """An older way to say that `draft_passes(0)` is 0."""

    @classmethod
    def vllm_settings(cls, options: Any) -> dict[str, Any]:
        """The fields of vLLM's speculative config that these options set."""
        return {"num_speculative_tokens": options.tokens} if options.tokens else {}

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Fills in the fields of the speculative config that neither the profile nor the caller set."""
        return {"num_speculative_tokens": 3, **settings}

    def draft_passes(self, count: int) -> int:
        """How many passes of the drafter `count` drafts take. The runner weighs that when it chooses the count.

        By default each draft takes a pass, and a step without drafts takes one to keep the drafter's cache whole.
        """
        return count or (0 if self.rests else 1)

    @property
    def speculation(self) -> Speculation:
        """The engine's speculative settings."""
        assert self.engine.speculation is not None
        return self.engine.speculation
