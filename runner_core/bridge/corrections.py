"""vLLM's scheduler, with two of its mistakes corrected. The platform chooses it only where one would occur."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput


class Corrected(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._early_drafts: dict[str, list[int]] = {}

    def _handle_invalid_blocks(self, invalid_block_ids: set[int], num_scheduled_tokens: dict[str, int]) -> set[str]:
        """Forgets the steps in flight for a request whose cache failed to load."""
        affected = super()._handle_invalid_blocks(invalid_block_ids, num_scheduled_tokens)
        for request in map(self.requests.__getitem__, affected):  # as a preemption would
            request.drop_stale_output, request.num_stale_output_tokens = True, request.num_in_flight_tokens
            request.num_output_placeholders = request.num_output_placeholder_steps = 0
            request.spec_token_ids = []
        return affected

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """In a pipeline, drafts arrive before the token that they follow, and would be scheduled without it."""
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


class AsyncCorrected(Corrected, AsyncScheduler):
    pass
