"""What a proposer is given and what it returns."""

from typing import Any, ClassVar, Protocol

from attrs import field, frozen, validators
from torch import Tensor

from runner_strategies.batch import Batch, Ints, ModelOutput
from runner_strategies.plugin import Plugin

MAX_DRAFTS = 8


@frozen(eq=False, kw_only=True)
class Verified:
    """A step after sampling. S counts the requests that sampled a token; only they get drafts."""

    batch: Batch  # what the target computed
    features: Tensor  # [T, any] the target's hidden states for it
    following: Batch  # [S] one token each: the newest, which the target has not seen yet
    last_kept: Tensor  # [S] index into T of the token that the newest one followed
    tokens: Tensor  # [state rows, positions] every token so far; drafts go after the newest

    def history(self, index: int) -> Ints:
        """All tokens of one request of `following`. Waits for the device."""
        row = self.following.rows[index]
        return self.tokens[row, : int(self.following.anchors[row]) + 1].cpu().numpy()


@frozen(eq=False)
class Drafts:
    tokens: Tensor  # [S, at most `count`]; any valid id where a request has fewer
    lengths: Ints | None = None  # [S] when requests differ


class Drafter(Protocol):
    """A second model, run through the target's own path: split, metadata and graphs."""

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
    default_tokens: ClassVar[int] = 3
    extra_tokens: ClassVar[int] = 0  # by which the drafter's queries are longer than the target's
    drafter: Drafter | None = None

    @classmethod
    def vllm_settings(cls, options: Any) -> dict[str, Any]:
        """The fields of vLLM's speculative config that these options set."""
        return {"num_speculative_tokens": options.tokens} if options.tokens else {}
