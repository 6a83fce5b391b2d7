"""Validates vLLM's sampling parameters, and converts its scheduler output to the core's `Schedule`."""

from functools import cache
from typing import Any

from msgspec import MsgspecError
from msgspec.structs import FieldInfo, fields
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from runner_core.bridge.step.connector import receiving_requests
from runner_core.handback import RESUMED_COUNT
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule
from runner_strategies import Refusal

# The fields of `SamplingParams` that our sampler acts on, each with its name in `SamplingOptions`.
SAMPLED_HERE = {
    **{
        name: name
        for name in (
            *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "min_tokens"),
            *("presence_penalty", "frequency_penalty", "repetition_penalty"),
            *("logprobs", "prompt_logprobs", "prompt_logprob_start"),
        )
    },
    "allowed_token_ids": "allowed_ids",
    "_bad_words_token_ids": "bad_words",
    "_all_stop_token_ids": "stop_ids",
    "thinking_token_budget": "thinking_budget",
    "trace_decode_token_ids": "forced_ids",
    "logprob_token_ids": "logprob_ids",
    "prompt_logprob_token_ids": "prompt_logprob_ids",
}
# The fields that vLLM's front end or scheduler acts on.
DONE_BY_THE_ENGINE = {
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "bad_words", "repetition_detection"),
    *("structured_outputs", "skip_reading_prefix_cache", "extra_args", "flat_logprobs", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "output_kind"),
    *("stream_interval", "skip_clone", "output_text_buffer_length", "routed_experts_prompt_start"),
}
KNOWN = SAMPLED_HERE.keys() | DONE_BY_THE_ENGINE
# vLLM turns this field from lists into an array after validation, so its type cannot be checked yet.
CONVERTED_LATER = "prompt_logprob_token_ids"


@cache
def _public_fields(kind: Any) -> list[FieldInfo]:
    """Returns the fields to validate. The result is cached, because msgspec takes half a millisecond to list them."""
    return [field for field in fields(kind) if not field.name.startswith("_") and field.name != CONVERTED_LATER]


def _refuse_unsendable(field: FieldInfo, value: Any) -> None:
    """Refuses a value that would not survive the trip to the engine's process.

    That process drops a request that it cannot decode, and the client would then wait for ever.
    """
    try:
        MsgpackDecoder(field.type).decode(MsgpackEncoder().encode(value))
    except (MsgspecError, OverflowError, TypeError, ValueError) as error:
        raise VLLMValidationError(f"{field.name} is not valid: {error}", parameter=field.name) from error


def validate(params: Any) -> None:
    """Rejects invalid or unsupported sampling parameters before the request reaches the engine.

    The worker checks the numbers again, and also checks what depends on the model, such as token ids.
    """
    if not isinstance(params, SamplingParams):  # vLLM's own pooler acts on all pooling parameters
        return
    for field in _public_fields(params.__class__):
        if (value := getattr(params, field.name)) is field.default:
            continue
        if field.name not in KNOWN and value and value != field.default:  # it would be silently ignored
            raise VLLMValidationError(f"runner-core does not support {field.name}", parameter=field.name)
        if envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            _refuse_unsendable(field, value)
    try:
        _sampling_options(params).check_numbers()
    except Refusal as refusal:
        raise VLLMValidationError(str(refusal)) from refusal


def _sampling_options(params: SamplingParams | None) -> SamplingOptions:
    if params is None:
        return SamplingOptions()
    values = {ours: getattr(params, theirs) for theirs, ours in SAMPLED_HERE.items()}
    return SamplingOptions(**{name: value for name, value in values.items() if value is not None})


def _resumed_count(params: SamplingParams | None, prompt_len: int) -> int:
    """Returns how many tokens at the end of the prompt are really output, generated before a hand-back."""
    count = ((params and params.extra_args) or {}).get(RESUMED_COUNT)
    return count if isinstance(count, int) and 0 < count < prompt_len else 0


def schedule_of(output: SchedulerOutput) -> Schedule:
    running = output.scheduled_cached_reqs
    return Schedule(
        tokens=output.num_scheduled_tokens,
        draft_room={key: len(drafts) for key, drafts in output.scheduled_spec_decode_tokens.items()},
        receiving=receiving_requests(output),
        finished=output.finished_req_ids,
        preempted=output.preempted_req_ids or (),
        added=[
            NewRequest(
                new.req_id,
                new.prefill_token_ids,
                new.prompt_len - _resumed_count(new.sampling_params, new.prompt_len),
                new.num_computed_tokens,
                new.block_ids,
                _sampling_options(new.sampling_params),
                getattr(new, "cache_salt", None),  # our scheduler adds it
            )
            for new in output.scheduled_new_reqs
        ],
        continuing=Progress(running.req_ids, running.num_computed_tokens, running.new_block_ids),
    )
