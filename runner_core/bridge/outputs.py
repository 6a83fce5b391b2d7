"""A step's results, in vLLM's terms."""

from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from runner_core.sampling.result import StepResult


class PendingOutput(AsyncModelRunnerOutput):
    """Waits for the device only when the engine asks, by which time the next step is under way."""

    def __init__(self, result: StepResult, transfers: KVConnectorOutput | None) -> None:
        self._result = result
        self._transfers = transfers

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._transfers

    def get_output(self) -> ModelRunnerOutput:
        result = self._result
        drafts = result.batch.draft_lens.tolist()
        output = ModelRunnerOutput(
            req_ids=result.batch.request_ids,
            sampled_token_ids=result.tokens(),
            kv_connector_output=self._transfers,
            num_drafted_tokens_per_req=drafts,
            num_verified_tokens_per_req=drafts,
        )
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
        return output
