"""The scheduler of prefill and decode servers.

A decode server does not prefill a preempted request again. It ends the request, which hands it back to the proxy.
The proxy then sends it anew, with the tokens that it has generated so far. Inside the engine, those tokens become part
of the prompt. The front end still gets them as output, so that stop strings, parsers and usage see the whole answer.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from runner_core.bridge.compat import append_output, prepend_tokens
from runner_core.bridge.scheduler.corrections import CorrectedScheduler
from runner_core.bridge.scheduler.failing import request_error
from runner_core.handback import HANDED_BACK, RESUME, RESUMED_COUNT
from runner_core.sampling.failures import Failure


class HandbackScheduler(CorrectedScheduler):
    """Hands preempted requests back to the proxy, and resumes requests that began on another server."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        transfer = self.vllm_config.kv_transfer_config
        self._hands_back = transfer is not None and transfer.kv_role == "kv_consumer"
        self._endings: list[tuple[int, EngineCoreOutput]] = []  # (client, last output) for requests that we ended
        self._unreported: dict[str, list[int]] = {}  # resumed tokens not yet sent to the front end
        self._unparsed: dict[str, list[int]] = {}  # resumed tokens not yet fed to the grammar

    def add_request(self, request: Request) -> None:
        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        extra.pop(RESUMED_COUNT, None)
        tokens = extra.pop(RESUME, None)
        only_prefills = (request.kv_transfer_params or {}).get("do_remote_decode")
        tokens_left = min(
            self.max_model_len - request.num_tokens, self.max_model_len if only_prefills else request.max_tokens
        )
        vocabulary = range(self.vllm_config.model_config.get_vocab_size())
        valid = (
            isinstance(tokens, list)
            and len(tokens) < tokens_left
            and all(type(t) is int and t in vocabulary for t in tokens)
        )
        if tokens and valid:
            extra[RESUMED_COUNT] = len(tokens)
            if not only_prefills:
                self._continue_after(request, tokens)
            self._extend_prompt(request, tokens)
        super().add_request(request)
        if tokens and not valid:
            error = request_error(Failure(f"{RESUME} must hold fewer than {tokens_left} token ids", by_options=True))
            self._end([request.request_id], FinishReason.ERROR, error.message, error)

    def _continue_after(self, request: Request, tokens: list[int]) -> None:
        request.max_tokens -= len(tokens)
        self._unreported[request.request_id] = tokens
        if request.use_structured_output:
            # On its first call for a request, vLLM decides from the prompt whether reasoning has ended.
            # That must happen before the resumed tokens join the prompt.
            self.structured_output_manager.trim_spec_tokens(request, [])
            self._unparsed[request.request_id] = tokens

    @staticmethod
    def _extend_prompt(request: Request, tokens: list[int]) -> None:
        """The tokens must be part of the prompt, because connectors transfer only the prompt's cache."""
        assert request.prompt_token_ids is not None
        request.prompt_token_ids.extend(tokens)
        request.num_prompt_tokens += len(tokens)
        request.append_output_token_ids(tokens)
        request._output_token_ids.clear()

    def _end(self, request_ids: Any, reason: FinishReason, why: str, error: RequestError | None = None) -> None:
        for request in self.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED):
            ending = EngineCoreOutput(request.request_id, [], finish_reason=reason, stop_reason=why, error=error)
            self._endings.append((request.client_index, ending))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self._hands_back and output.preempted_req_ids:
            self._end(output.preempted_req_ids - output.num_scheduled_tokens.keys(), FinishReason.STOP, HANDED_BACK)
        for request_id in output.finished_req_ids:
            self._unreported.pop(request_id, None)
            self._unparsed.pop(request_id, None)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        for request_id in self._unparsed.keys() & scheduler_output.num_scheduled_tokens.keys() & self.requests.keys():
            self.structured_output_manager.accept_tokens(self.requests[request_id], self._unparsed.pop(request_id))
        return super().get_grammar_bitmask(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        if self._unreported:
            for outputs in by_client.values():
                for index, output in enumerate(outputs.outputs):
                    if output.new_token_ids and (tokens := self._unreported.pop(output.request_id, None)):
                        prepend_tokens(outputs, index, tokens)  # The client already has their logprobs.
        for client, ending in self._endings:
            append_output(by_client.setdefault(client, EngineCoreOutputs()), ending)
        self._endings.clear()
        return by_client


class AsyncHandbackScheduler(HandbackScheduler, AsyncScheduler):
    """The same for async scheduling."""


def make_scheduler(vllm_config: VllmConfig, **arguments: Any) -> HandbackScheduler:
    """Makes the sync or the async scheduler. vLLM picks between those only when no scheduler is named."""
    overlapped = vllm_config.scheduler_config.async_scheduling
    return (AsyncHandbackScheduler if overlapped else HandbackScheduler)(vllm_config, **arguments)
