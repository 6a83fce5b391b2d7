"""What a proposer is given and what it returns."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol

from attrs import field, frozen, validators
from torch import Tensor

from runner_strategies.batch import Batch, Ints, ModelOutput
from runner_strategies.engine import Speculation
from runner_strategies.plugin import Plugin

MAX_DRAFTS = 8


class _Table(Protocol):
    """Is indexed like a tensor of [rows, positions]."""

    def __getitem__(self, index: Any) -> Tensor: ...

    def __setitem__(self, index: Any, tokens: Tensor) -> None: ...


@frozen(eq=False, kw_only=True)
class Verified:
    """A step after sampling. S counts the requests that sampled a token; only they get drafts."""

    batch: Batch  # what the target computed
    features: Tensor  # [T, any] the target's hidden states for it
    following: Batch  # [S] one token each: the newest, which the target has not seen yet
    last_kept: Tensor  # [S] index into T of the token that the newest one followed
    _rows: Tensor  # [S] on the device
    _tokens: _Table  # every token so far; drafts go after the newest
    _choose: Callable[[Tensor, Tensor], Tensor]  # logits, positions -> tokens

    def histories(self) -> list[Ints]:
        """All tokens of each of the S requests. Waits for the device."""
        newest = self.following.anchors[self._rows].tolist()
        rows = self.following.rows.tolist()
        return [self._tokens[row, : end + 1].cpu().numpy() for row, end in zip(rows, newest, strict=True)]

    def draft(self, logits: Tensor, index: int) -> Tensor:
        """Picks each request's draft number `index` from [S, vocabulary], and leaves it for a drafter to read.

        Unless drafts are greedy, it draws with the noise that the target will use there, so that the two agree more.
        """
        positions = self.following.anchors[self._rows] + (index + 1)
        tokens = self._choose(logits, positions)
        self._tokens[self._rows, positions] = tokens.int()
        return tokens


@frozen(eq=False)
class Drafts:
    tokens: Tensor  # [S, at most `count`]; any valid id where a request has fewer
    lengths: Ints | None = None  # [S] when requests differ


class Drafter(Protocol):
    """A second model, run through the target's own path: split, metadata and graphs."""

    @property
    def max_len(self) -> int: ...

    def run(self, batch: Batch) -> ModelOutput: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary."""


@frozen
class ProposerOptions:
    tokens: int = field(default=0, validator=[validators.ge(0), validators.le(MAX_DRAFTS)])  # 0: not set here
    adaptive: bool = True  # draft fewer tokens, or none, when more would not pay


class Proposer(Plugin):
    """Implements `propose`. One whose `vllm_adapter` loads a draft model finds it in `drafter`."""

    role = "proposer"
    Options: ClassVar[type[Any]] = ProposerOptions
    # What its adapter loads: a head that continues the target's hidden states, or a model that reads only tokens.
    drafter_kind: ClassVar[Literal["head", "model"] | None] = None
    learns: ClassVar[bool] = False  # whether a request's drafts may depend on other requests
    extra_tokens: ClassVar[int] = 0  # by which the drafter's queries are longer than the target's
    drafter: Drafter | None = None
    rests = False  # whether the drafter does nothing in a step without drafts

    @classmethod
    def vllm_settings(cls, options: Any) -> dict[str, Any]:
        """The fields of vLLM's speculative config that these options set."""
        return {"num_speculative_tokens": options.tokens} if options.tokens else {}

    @classmethod
    def with_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Fills in what neither the profile nor the caller set."""
        return {"num_speculative_tokens": 3, **settings}

    @property
    def speculation(self) -> Speculation:
        assert self.engine.speculation is not None
        return self.engine.speculation
