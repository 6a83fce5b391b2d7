"""Converts a step's results to vLLM's `ModelRunnerOutput`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor
from vllm import envs
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.utils import raise_if_nan_logits

from runner_core.bridge.class_paths import CORRECTED
from runner_core.bridge.step.transfers import TransferReport
from runner_core.sampling.failures import Failure
from runner_core.sampling.result import StepResult
from runner_strategies import Batch, Ints


@dataclass
class StepOutput(ModelRunnerOutput):
    """Adds failed requests to the output, for our scheduler. vLLM itself gives a worker no way to fail one request."""

    failures: dict[str, Failure] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)  # the causes that plugins have given


def transfers_only(transfers: TransferReport | None) -> ModelRunnerOutput:
    """The output of a step that samples nothing on this rank."""
    return ModelRunnerOutput.with_kv_conn_output_only(transfers.close() if transfers else None)


def _stop_engine(request_id: str, cause: str) -> NoReturn:
    """Without our scheduler, that is better than returning a wrong answer."""
    raise RuntimeError(f"request {request_id} failed: {cause}. With --scheduler-cls {CORRECTED}, it would fail alone")


def _checked(refused: Mapping[str, str], failures_are_read: bool) -> Mapping[str, str]:
    if refused and not failures_are_read:
        _stop_engine(*next(iter(refused.items())))
    return refused


def read_out_output(
    batch: Batch,
    results: Sequence[Tensor | None],
    transfers: TransferReport | None,
    refused: Mapping[str, str],
    *,
    failures_are_read: bool,
) -> ModelRunnerOutput:
    """The output of an engine that does not generate. It waits for the device."""
    on_host = [None if result is None else result.to("cpu", copy=True) for result in results]
    broken = {
        request_id: "its result is not finite; look for a broken weight, or an overflow in this --dtype"
        for request_id, result in zip(batch.request_ids, on_host, strict=True)
        if result is not None and not result.isfinite().all()
    }
    return StepOutput(
        req_ids=batch.request_ids,
        pooler_output=on_host,
        kv_connector_output=transfers.close() if transfers else None,
        refused=_checked({**broken, **refused}, failures_are_read),
    )


class PendingOutput(AsyncModelRunnerOutput):
    """A step's output, which waits for the device only when the engine asks for it.

    With async scheduling, the next step is under way by then. `failures_are_read` says whether the engine has our
    scheduler. `additions` are what `WorkerExtension.after_sampling` returned.
    """

    def __init__(
        self,
        result: StepResult,
        transfers: TransferReport | None,
        refused: Mapping[str, str],
        additions: Sequence[Callable[[ModelRunnerOutput, Ints], None]],
        *,
        failures_are_read: bool,
    ) -> None:
        self._result = result
        self._transfers = transfers
        self._refused = _checked(refused, failures_are_read)
        self._additions = additions
        self._failures_are_read = failures_are_read

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._transfers.close() if self._transfers else None

    def get_output(self) -> ModelRunnerOutput:
        result = self._result
        drafts = result.batch.draft_lens.tolist()
        output = StepOutput(
            req_ids=result.batch.request_ids,
            sampled_token_ids=result.tokens(),
            num_drafted_tokens_per_req=drafts,
            num_verified_tokens_per_req=drafts,
            refused=self._refused,
        )
        for add in self._additions:
            add(output, result.rejected_on_host())
        if result.logprobs is not None:
            scores = result.logprobs.wait()
            arrays = scores.ids.numpy(), scores.values.numpy(), scores.ranks.numpy()
            output.logprobs = LogprobsLists(*arrays, result.logprob_starts)
        for request_id, download in result.prompts.items():
            top, chosen = download.wait()
            if top is not None:
                output.prompt_logprobs_dict[request_id] = LogprobsTensors(top.ids, top.values, top.ranks)
            if chosen is not None:
                output.prompt_token_id_logprobs_dict[request_id] = chosen
        if self._transfers:
            self._transfers.wait_for_cache()
            output.kv_connector_output = self._transfers.close()
        if failures := result.failures():
            self._report_failures(output, {output.req_ids[index]: failure for index, failure in failures.items()})
        return output

    def _report_failures(self, output: StepOutput, failures: dict[str, Failure]) -> None:
        output.failures = failures
        output.num_nans_in_logits = {request_id: failure.nans for request_id, failure in failures.items()}
        if envs.VLLM_RAISE_ON_LOGIT_NANS:
            raise_if_nan_logits(output.num_nans_in_logits)
        if not self._failures_are_read:
            request_id, failure = next(iter(failures.items()))
            _stop_engine(request_id, failure.cause)
