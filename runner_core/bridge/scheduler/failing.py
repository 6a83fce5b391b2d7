"""The part of our scheduler that ends a request with the worker's error."""

from collections.abc import Mapping
from typing import Any

import torch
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
REFUSED_BY_GRAMMAR = Failure(
    "its grammar refused a token, which another option such as thinking_token_budget may have forced", by_options=True
)


def request_error(failure: Failure) -> RequestError:
    """The error for the client. vLLM's server answers `validation_error` with status 400, and other codes with 500."""
    return RequestError("validation_error" if failure.by_options else "no_answer", f"{REQUEST_FAULT}: {failure.cause}")


def _is_refused_by_grammar(output: EngineCoreOutput) -> bool:
    """vLLM ends such a request without a message. It is the only one of vLLM's errors that comes with tokens."""
    return output.finish_reason == FinishReason.ERROR and bool(output.new_token_ids) and output.stop_reason is None


class FailsRequests(VersionFixes):
    """Ends each request that the worker reports as failed, and lets the rest of its batch go on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._failures: dict[str, Failure] = {}  # what the worker reported for the current step
        self._errors: dict[str, RequestError] = {}  # for the requests that those failures have ended
        self._suspect_blocks: set[int] = set()  # blocks that may hold NaN

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._failures = getattr(model_runner_output, "failures", {})
        ended = self._end_at_once(getattr(model_runner_output, "refused", {}))
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        for client, output in ended:
            append_output(by_client.setdefault(client, EngineCoreOutputs()), output)
        if self._errors or scheduler_output.has_structured_output_requests:
            for outputs in by_client.values():
                self._attach_errors(outputs)
        if self._errors:
            self.kv_cache_manager.evict_blocks(self._suspect_blocks)
            self._errors, self._suspect_blocks = {}, set()
        return by_client

    def _end_at_once(self, causes: Mapping[str, str]) -> list[tuple[int, EngineCoreOutput]]:
        """Ends the requests that plugins have failed, even within a prefill. Returns their clients' outputs."""
        ended = []
        for request_id, cause in causes.items():
            if (request := self.requests.get(request_id)) is None or request.is_finished():
                continue
            self.kv_cache_manager.evict_blocks(set().union(*self.kv_cache_manager.get_block_ids(request_id)))
            self.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
            error = request_error(Failure(cause, by_options=True))
            ending: dict[str, Any] = {"finish_reason": FinishReason.ERROR, "stop_reason": error.message, "error": error}
            if request.pooling_params:  # `LLM.encode` needs a result, and does not pass the error on
                logger.warning("Request %s failed: %s", request_id, cause)
                ending["pooling_output"] = torch.empty(0)
            ended.append((request.client_index, EngineCoreOutput(request_id, [], **ending)))
        return ended

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Failures are applied here because vLLM skips this for a step that it discards, as after a failed KV load."""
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
        for output in list(outputs.outputs):
            error = self._errors.get(output.request_id)
            if error and output.new_token_ids:
                # The server drops the tokens of an output that has an error, so the error follows in a second output.
                output.finish_reason = output.stop_reason = None
                output = EngineCoreOutput(output.request_id, [], num_nans_in_logits=output.num_nans_in_logits)
                append_output(outputs, output)
            if error or _is_refused_by_grammar(output):
                output.error = error or request_error(REFUSED_BY_GRAMMAR)
                output.finish_reason, output.stop_reason = FinishReason.ERROR, output.error.message
