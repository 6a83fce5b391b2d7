"""Our default scheduler."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from runner_core.bridge.engine_calls import forget_prefixes, wrap_engine_calls
from runner_core.bridge.scheduler.choice import users_scheduler
from runner_core.bridge.scheduler.failing import FailsRequests


class CorrectedScheduler(FailsRequests):
    """vLLM's scheduler, extended to fail single requests and to schedule drafts correctly."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        wrap_engine_calls()  # The scheduler is our only class that always runs in the engine's process.
        if spec := self.vllm_config.speculative_config:
            # A draft model's slot comes out of the budget. vLLM forgets that when it checks whether a whole block of
            # a recurrent model fits in a step, and would wait for ever for room for one.
            budget = self.scheduler_config.max_num_batched_tokens - spec.max_num_new_slots_for_drafting
            self.max_num_scheduled_tokens: int = min(self.max_num_scheduled_tokens, budget)
        self._early_drafts: dict[str, list[int]] = {}

    def add_request(self, request: Request) -> None:
        if request.lora_request and request.lora_request.load_inplace:  # the worker will read the adapter anew
            forget_prefixes(self)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Also tells the worker each new request's `cache_salt`, which vLLM keeps to the scheduler."""
        output = super().schedule(*args, **kwargs)
        for new in output.scheduled_new_reqs:
            vars(new)["cache_salt"] = self.requests[new.req_id].cache_salt or ""
        return output

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """With pipeline parallelism, drafts arrive before the sampled token that they follow, so they wait for it."""
        if self.use_pp:
            self._early_drafts = dict(zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True))
        else:
            super().update_draft_token_ids(draft_token_ids)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        if self._early_drafts:
            sampled = zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids or (), strict=False)
            due = [request_id for request_id, tokens in sampled if tokens and request_id in self._early_drafts]
            super().update_draft_token_ids(DraftTokenIds(due, [self._early_drafts.pop(key) for key in due]))
        return by_client


class AsyncCorrectedScheduler(CorrectedScheduler, AsyncScheduler):
    """The same for async scheduling."""


def make_scheduler(vllm_config: VllmConfig, **arguments: Any) -> CorrectedScheduler:
    """Extends the user's scheduler, or else vLLM's sync or async one. vLLM picks between those only by default."""
    if base := users_scheduler(vllm_config):
        kind: type[CorrectedScheduler] = type(base.__name__, (CorrectedScheduler, base), {})
    else:
        kind = AsyncCorrectedScheduler if vllm_config.scheduler_config.async_scheduling else CorrectedScheduler
    return kind(vllm_config=vllm_config, **arguments)
