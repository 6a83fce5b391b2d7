"""The `logits_processors` plugin. The adapter presents a step in the form that vLLM's interface has."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from runner_strategies import Plugin, SampledRows, hookimpl


class Processors(Protocol):
    def add(self, request_id: str, row: int, tokens: Sequence[int], prompt_len: int) -> bool: ...

    def apply(self, logits: Tensor, sampled: SampledRows) -> None: ...


class LogitsProcessors(Plugin):
    """Custom logits processors, which are written for vLLM's `LogitsProcessor`."""

    role = "feature"
    vllm_adapter = "runner_plugins.logits_processors.vllm_adapter"
    processors: Processors | None = None  # the adapter sets it, on the ranks that sample

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "logits_processors"

    @hookimpl
    def edits_logits(self, request_id: str, row: int, tokens: Sequence[int], prompt_len: int) -> bool:
        return self.processors is not None and self.processors.add(request_id, row, tokens, prompt_len)

    @hookimpl
    def edit_logits(self, logits: Tensor, sampled: SampledRows) -> None:
        assert self.processors is not None
        self.processors.apply(logits, sampled)

    def scratch_bytes(self) -> int:
        """The table of tokens that processors may read, and the copy of the logits that undoes one that fails."""
        engine = self.engine
        return 4 * engine.max_requests * (engine.max_model_len + (engine.max_drafts + 1) * engine.model.vocab_size)
