"""The rule that lets plugins change logits."""

from torch import Tensor

from runner_core.hooks import Hooks
from runner_core.sampling.rules import Rule, Step
from runner_core.sampling.transfers import Arrays
from runner_core.schedule import NewRequest
from runner_core.state import RequestState
from runner_strategies import Ints


class PluginEdits(Rule[list[str]]):
    """A request's setting is the names of the plugins that have claimed it."""

    def __init__(self, state: RequestState, vocab_size: int, hooks: Hooks) -> None:
        super().__init__(state, vocab_size)
        self._hooks = hooks
        self._due: set[str] = set()

    def add(self, row: int, request: NewRequest) -> None:
        text = {"tokens": request.tokens, "prompt_len": request.prompt_len}
        if plugins := self._hooks.logits_editors(request_id=request.request_id, row=row, **text):
            self.settings[row] = plugins

    def operands(self, step: Step, indices: Ints, settings: list[list[str]]) -> Arrays:
        self._due = set().union(*settings)
        return (indices,)  # a rule without operands would be skipped

    def __call__(self, step: Step, logits: Tensor, operands: list[Tensor]) -> None:
        self._hooks.edit_logits(self._due, logits, step.sampled)
