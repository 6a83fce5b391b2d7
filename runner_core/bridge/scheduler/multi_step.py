"""The part of our scheduler that lets the worker run several decode steps in one call.

On a CPU nothing overlaps with the model, so vLLM's scheduler and front end add their time to each token. With
`--stream-interval N` the user has agreed to get N tokens at a time, so they need to run only once for that many.
"""

from time import monotonic
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from runner_core.bridge.scheduler.failing import FailsRequests

LONGEST_CALL_SECONDS = 0.05  # a new request waits for the call, and one that stops early wastes the rest of it


def _most_steps(config: VllmConfig, has_states: bool) -> int:
    """It is 1 where the scheduler has work of its own between two steps, or where its time is hidden anyway."""
    parallel = config.parallel_config
    has_work_between_steps = (
        config.speculative_config  # which gives several tokens a step already
        or has_states  # their blocks are allocated one step at a time
        or config.kv_transfer_config
        or config.aux_output_config.enable_return_routed_experts
        or parallel.pipeline_parallel_size * parallel.data_parallel_size > 1
    )
    if has_work_between_steps or config.device_config.device_type != "cpu" or config.model_config.pooler_config:
        return 1
    return min(config.scheduler_config.stream_interval, config.scheduler_config.max_num_batched_tokens)


class MultiStep(FailsRequests):
    """Adds `num_steps` to a `SchedulerOutput` in which every request decodes. Each then gets that many tokens."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_steps = _most_steps(self.vllm_config, self.has_mamba_layers)
        self._step_seconds = LONGEST_CALL_SECONDS  # of the last call that only decoded
        self._last_result_at = 0.0

    def _steps_left(self, request: Request) -> int:
        """How many steps the request can run before the scheduler must see it again."""
        if request.is_prefill_chunk or request.use_structured_output or request.resumable:
            return 1
        room = min(request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
        return room - request.num_output_placeholders

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._most_steps == 1:
            return super().schedule(*args, **kwargs)
        running, waiting = self.get_request_counts()
        in_time = int(LONGEST_CALL_SECONDS / self._step_seconds) if running and not waiting else 1
        steps = max(min(self._most_steps, in_time, *map(self._steps_left, self.running)), 1)
        self.num_lookahead_tokens = steps - 1  # so vLLM allocates their blocks
        output = super().schedule(*args, **kwargs)
        if 0 < output.total_num_scheduled_tokens == len(output.num_scheduled_tokens) and not output.scheduled_new_reqs:
            vars(output).update(num_steps=steps, scheduled_at=monotonic())
            for request_id in output.num_scheduled_tokens:
                self._count_steps(self.requests[request_id], steps - 1)
        return output

    def _count_steps(self, request: Request, more: int) -> None:
        """Counts as vLLM would have, had it scheduled these steps itself."""
        request.num_computed_tokens += more
        request.num_in_flight_tokens += more
        if self.scheduler_config.async_scheduling:
            request.num_output_placeholders += more
            request.num_output_placeholder_steps += more

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if steps := getattr(scheduler_output, "num_steps", 0):
            now, started = monotonic(), max(vars(scheduler_output)["scheduled_at"], self._last_result_at)
            self._step_seconds, self._last_result_at = (now - started) / steps, now
            # vLLM takes the scheduled tokens off those in flight, and one step.
            scheduler_output.num_scheduled_tokens = dict.fromkeys(scheduler_output.num_scheduled_tokens, steps)
            for request in filter(None, map(self.requests.get, scheduler_output.num_scheduled_tokens)):
                request.num_output_placeholder_steps = max(request.num_output_placeholder_steps - (steps - 1), 0)
        return super().update_from_output(scheduler_output, model_runner_output)
