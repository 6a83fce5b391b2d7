"""The part of our scheduler that ends a request with the worker's error."""

from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from runner_core.bridge.compat import VersionFixes, append_output
from runner_core.handback import REQUEST_FAULT
from runner_core.sampling.failures import Failure

logger = init_logger("vllm.runner_core")


def request_error(failure: Failure) -> RequestError:
    """A server answers the first code with status 400, and any other with 500."""
    return RequestError("validation_error" if failure.by_options else "no_answer", f"{REQUEST_FAULT}: {failure.cause}")


def _explain_broken_grammars(outputs: EngineCoreOutputs) -> None:
    """vLLM ends such a request without a message. Its other errors have no tokens."""
    for output in outputs.outputs:
        if output.finish_reason == FinishReason.ERROR and output.new_token_ids and output.stop_reason is None:
            cause = "its grammar refused a token, which another option such as thinking_token_budget may have forced"
            output.error = request_error(Failure(cause, by_options=True))
            output.stop_reason = output.error.message


class FailsRequests(VersionFixes):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._failures: dict[str, Failure] = {}  # of the step that is being taken in
        self._errors: dict[str, RequestError] = {}  # for the requests that they have ended
        self._suspect_blocks: set[int] = set()

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._failures = getattr(model_runner_output, "failures", {})
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        if scheduler_output.has_structured_output_requests:
            for outputs in by_client.values():
                _explain_broken_grammars(outputs)
        if self._errors:
            for outputs in by_client.values():
                self._attach_errors(outputs)
            self.kv_cache_manager.evict_blocks(self._suspect_blocks)
            self._errors, self._suspect_blocks = {}, set()
        return by_client

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """vLLM calls this only for a step that counts, and not, say, for one whose cache failed to load."""
        if (failure := self._failures.get(request.request_id)) is None:
            return super()._update_request_with_output(request, new_token_ids, is_stale)
        tokens, stopped = super()._update_request_with_output(request, new_token_ids[: failure.tokens_before], is_stale)
        if not stopped:
            self._fail(request, failure)
        return tokens, True

    def _fail(self, request: Request, failure: Failure) -> None:
        self._errors[request.request_id] = error = request_error(failure)
        request.status, request.stop_reason, request.resumable = RequestStatus.FINISHED_ERROR, error.message, False
        if not failure.by_options:
            logger.warning("Request %s failed: %s", request.request_id, failure.cause)
            # If NaN came from the cache, it must not reach later requests through a shared prefix.
            for group in self.kv_cache_manager.get_block_ids(request.request_id):
                self._suspect_blocks.update(group)

    def _attach_errors(self, outputs: EngineCoreOutputs) -> None:
        for output in [output for output in outputs.outputs if output.request_id in self._errors]:
            if output.new_token_ids:  # a server drops the tokens of an output that has an error
                ending = EngineCoreOutput(output.request_id, [], num_nans_in_logits=output.num_nans_in_logits)
                output.finish_reason = output.stop_reason = None
                append_output(outputs, ending)
            else:
                ending = output
            ending.error = error = self._errors[output.request_id]
            ending.finish_reason, ending.stop_reason = FinishReason.ERROR, error.message
