"""No value of any field of SamplingParams ends the engine, or changes a neighbour's answer."""

import math

import msgspec
import pytest
from hypothesis import event, example, given, settings
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind, StructuredOutputsParams

from runner_core.handback import REQUEST_FAULT, RESUME, RESUMED_COUNT
from support.checkpoints import VOCAB, tiny, with_tokenizer
from support.engines import engine, greedy
from support.oracle import assert_matches, prompts
from support.quantized import rewritten

PROMPT, NEIGHBOUR = prompts(5, 9)
LONGEST = 24
OVERRIDING = {"trace_decode_token_ids", "thinking_token_budget"}  # these force tokens, allowed or not
one_of = st.sampled_from

HUGE = [1 << 31, (1 << 63) - 1, 1 << 63, 1 << 70]
counts = one_of([0, 1, 2, 3, -1, VOCAB - 1, VOCAB, VOCAB + 1, -2, *HUGE, -(1 << 70)])
reals = one_of([1e39, 3e38, 1e30, 1e-30, 2e-38, 1e-46, 5e-324, -1e39, -3e38, math.inf, -math.inf, math.nan, 0.5, 2.0])
shares = one_of([0.0, 1.0, 5e-324, 1e-46, 1e-38, 1e-9, 1 - 1e-16, 0.5, math.nan])
penalties = one_of([-2.0, 2.0, 5e-324, math.nan])
tokens = one_of([0, 2, 9, 9, 9, *PROMPT, VOCAB - 1, VOCAB, -1, 1 << 31, 1 << 70])
token_lists = st.lists(tokens, max_size=3) | st.just(list(range(VOCAB)))
words = st.lists(one_of(["\x06", "a", "ab" * 300, " ", "é", "\x00", "</s>"]), max_size=3)
FIELDS = {
    **dict.fromkeys(["top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"], counts),
    **dict.fromkeys(["prompt_logprob_start", "stream_interval", "thinking_token_budget"], counts),
    **dict.fromkeys(["output_text_buffer_length", "routed_experts_prompt_start"], counts),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "logprob_token_ids"], token_lists),
    **dict.fromkeys(["ignore_eos", "flat_logprobs", "detokenize", "skip_special_tokens", "skip_clone"], st.booleans()),
    **dict.fromkeys(["spaces_between_special_tokens", "include_stop_str_in_output", "watermarking"], st.booleans()),
    "skip_reading_prefix_cache": st.booleans(),
    "n": one_of([2, 9, 0, 1 << 70]),
    "temperature": shares | st.just(2.0),
    "top_p": shares,
    "min_p": shares,
    "presence_penalty": penalties,
    "frequency_penalty": penalties,
    "repetition_penalty": reals,
    "logit_bias": st.dictionaries(tokens, reals, max_size=3) | reals.map(lambda x: dict.fromkeys(range(VOCAB), x)),
    "stop": words,
    "bad_words": words,
    "trace_decode_token_ids": token_lists,
    "prompt_logprob_token_ids": st.lists(tokens, max_size=2).map(lambda row: [row] * (len(PROMPT) - 1)),
    "output_kind": one_of(RequestOutputKind),
    "extra_args": st.dictionaries(one_of([RESUME, RESUMED_COUNT, "x"]), counts | token_lists, max_size=2),
    "structured_outputs": one_of([{"regex": "a+"}, {"regex": "é"}, {"choice": ["a"]}, {"regex": "("}]).map(
        lambda kind: StructuredOutputsParams(**kind)
    ),
    "repetition_detection": one_of([(1, 1, 2), (1 << 70, 0, 1 << 70), (1 << 62, 1 << 62, 2)]).map(
        lambda sizes: RepetitionDetectionParams(*sizes)
    ),
}


def is_constructible(options):
    try:
        SamplingParams(**options)
    except (VLLMValidationError, ValueError, TypeError):
        return False
    return True


@st.composite
def extreme_options(draw):
    """Leaves out what SamplingParams itself refuses, or few examples would reach the engine."""
    options = {"max_tokens": 4, "temperature": draw(one_of([0.0, 0.01, 1.0]))}
    for name in draw(st.lists(one_of(sorted(FIELDS)), min_size=1, max_size=5, unique=True)):
        if is_constructible(extended := {**options, name: draw(FIELDS[name])}):
            options = extended
    return options


def test_every_field_has_extreme_values():
    assert {field.name for field in msgspec.structs.fields(SamplingParams) if field.name[0] != "_"} == set(FIELDS)


@pytest.fixture(scope="module", params=[None, "ngram"])
def running(request):
    flags = {"max_model_len": LONGEST, "max_logprobs": -1, "enable_trace_replay": not request.param}
    flags["reasoning_config"] = ReasoningConfig(reasoning_start_str="a", reasoning_end_str="bc")
    with engine(with_tokenizer(rewritten(tiny("llama"))), request.param, skip_tokenizer_init=False, **flags) as e:
        alone = e.generate([NEIGHBOUR], greedy(4))
        assert_matches(tiny("llama"), alone)
        yield e, list(alone[0].outputs[0].token_ids)


@settings(max_examples=250)
@given(options=extreme_options())
@example(options={"structured_outputs": StructuredOutputsParams(regex="a+"), "thinking_token_budget": 0})
def test_a_request_is_answered_or_fails_alone(running, options):
    e, expected = running
    try:
        e.add("extreme", PROMPT, SamplingParams(**options))
    except (VLLMValidationError, ValueError):
        event("refused")
    e.add("neighbour", NEIGHBOUR, greedy(4))
    finished = {output.request_id: output for output in e.drain()}
    assert list(finished.pop("neighbour").outputs[0].token_ids) == expected
    for answer in (answer for output in finished.values() for answer in output.outputs):
        event(answer.finish_reason)
        if answer.finish_reason == "error":
            assert answer.stop_reason.startswith(REQUEST_FAULT)
            assert "Error" not in answer.stop_reason  # which no check foresaw
        assert all(0 <= token < VOCAB for token in answer.token_ids)
        assert not any(math.isnan(entry.logprob) for row in answer.logprobs or () for entry in row.values())
        if (allowed := options.get("allowed_token_ids")) and not options.keys() & OVERRIDING:
            assert set(answer.token_ids) <= set(allowed)
