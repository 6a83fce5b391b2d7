"""Every difference between the versions of vLLM that we support. The rest of the bridge is the same for all."""

from typing import Any

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from runner_core.versions import installed_vllm

IS_0_35 = installed_vllm() == "0.35"


def append_output(outputs: EngineCoreOutputs, output: EngineCoreOutput) -> None:
    """Adds an output without logprobs. vLLM 0.36 packs all logprobs into one table, where it needs an empty entry."""
    outputs.outputs.append(output)
    if not IS_0_35 and (table := outputs.packed_logprobs) is not None:
        assert table.cu_num_generated_tokens is not None
        table.cu_num_generated_tokens.append(len(table.logprobs))


def prepend_tokens(outputs: EngineCoreOutputs, index: int, tokens: list[int]) -> None:
    """Inserts tokens at the start of one output. If the output has logprobs, each new token gets a logprob of zero."""
    output: Any = outputs.outputs[index]
    output.new_token_ids = tokens + output.new_token_ids
    if IS_0_35:
        if output.new_logprobs is not None:
            output.new_logprobs = LogprobsLists(*_with_rows(output.new_logprobs, 0, tokens))
    elif (table := outputs.packed_logprobs) is not None and len(table.slice_request(index).logprobs):
        starts = table.cu_num_generated_tokens
        assert starts is not None
        moved = [start + len(tokens) * (other > index) for other, start in enumerate(starts)]
        outputs.packed_logprobs = LogprobsLists(*_with_rows(table, starts[index], tokens), moved)


def _with_rows(table: LogprobsLists, row: int, tokens: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ids, values, ranks = (np.insert(array, [row] * len(tokens), 0, axis=0) for array in table[:3])
    ids[row : row + len(tokens)] = np.array(tokens)[:, None]
    return ids, values, ranks


class VersionFixes(Scheduler):
    """Corrections that only some versions' schedulers need."""

    if IS_0_35:

        def _handle_invalid_blocks(self, *args: Any, **kwargs: Any) -> set[str]:
            """Drops the steps in flight of a request whose cache failed to load. vLLM 0.36 preempts the request."""
            affected = super()._handle_invalid_blocks(*args, **kwargs)
            for request in map(self.requests.__getitem__, affected):
                request.drop_stale_output, request.num_stale_output_tokens = True, request.num_in_flight_tokens
                request.num_output_placeholders = request.num_output_placeholder_steps = 0
                request.spec_token_ids = []
            return affected
