"""With `--stream-interval`, one call to the worker runs several decode steps, and no answer changes."""

import re

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from runner_core.bridge.scheduler import multi_step
from support.checkpoints import SMOLLM, tiny
from support.engines import FEW_GRAPHS, engine, greedy
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.ranks import apart, spread

INTERVAL = 6


@pytest.fixture(autouse=True)
def no_time_limit(monkeypatch):
    monkeypatch.setattr(multi_step, "LONGEST_CALL_SECONDS", 1e9)


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def shared(request):
    flags = {"async_scheduling": request.param, "stream_interval": INTERVAL, "num_gpu_blocks_override": 20}
    with engine(tiny("llama"), **flags) as running:
        yield running


def note_calls(e, monkeypatch):
    """Returns a list that gets the number of steps of each call that computes tokens."""
    calls, execute = [], e.worker.execute_model

    def noting(scheduled):
        if scheduled.num_scheduled_tokens:
            calls.append(getattr(scheduled, "num_steps", 1))
        return execute(scheduled)

    monkeypatch.setattr(e.worker, "execute_model", noting)
    return calls


@pytest.fixture
def e(shared, monkeypatch):
    shared.step(2)  # an asynchronous engine learns a step late that its last requests have finished
    assert shared.llm.reset_prefix_cache()
    shared.poison()
    shared.calls = note_calls(shared, monkeypatch)
    return shared


def one_step_at_a_time(e, monkeypatch, inputs, params):
    with monkeypatch.context() as patch:
        patch.setattr(multi_step, "LONGEST_CALL_SECONDS", 0)
        e.calls.clear()
        outputs = e.generate(inputs, params)
    assert set(e.calls) == {1}
    return outputs


def answers(outputs):
    return [(list(each.token_ids), each.finish_reason, each.stop_reason) for o in outputs for each in o.outputs]


def test_no_step_is_run_beyond_the_limits(e):
    before = e.stats["steps"]
    assert_matches(tiny("llama"), e.generate(prompts(9), greedy(40)))
    assert (e.stats["steps"] - before, sum(e.calls), max(e.calls)) == (40, 40, INTERVAL)
    outputs = e.generate(prompts(240), greedy(50))
    assert len(outputs[0].outputs[0].token_ids) == 16
    assert_matches(tiny("llama"), outputs)


def test_requests_join_leave_and_are_preempted(e):
    finished, before = [], e.stats["preemptions"]
    for index, prompt in enumerate(prompts(30, 40, 1, 70, 30, 22, 30)):
        e.add(str(index), prompt, greedy(60 + index, logprobs=index % 3))
        finished += e.step(1 + index % 2)
    finished += e.drain()
    assert sorted(len(output.outputs[0].token_ids) for output in finished) == list(range(60, 67))
    assert_matches(tiny("llama"), finished)
    assert e.stats["preemptions"] > before
    assert INTERVAL in e.calls


def test_what_was_decoded_is_a_valid_prefix(e):
    [first] = e.generate(prompts(9), greedy(45, logprobs=None))
    [second] = outputs = e.generate([[*first.prompt_token_ids, *first.outputs[0].token_ids]])
    assert second.num_cached_tokens == 48
    assert_matches(tiny("llama"), outputs)


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 1.0, "min_tokens": 5}], ids=["in the graph", "rules"])
def test_sampling_and_stop_tokens(e, monkeypatch, options):
    inputs = prompts(9, 20, 14)

    def params(seed, **more):
        return SamplingParams(temperature=1.0, seed=seed, max_tokens=30, ignore_eos=True, **options, **more)

    whole = e.tokens(inputs, [params(seed) for seed in range(3)])
    stopping = [params(seed, stop_token_ids=[whole[seed][8 + 5 * seed]]) for seed in range(3)]
    outputs = e.generate(inputs, stopping)
    assert INTERVAL in e.calls
    assert {output.outputs[0].finish_reason for output in outputs} == {"stop"}
    assert answers(outputs) == answers(one_step_at_a_time(e, monkeypatch, inputs, stopping))


def test_requests_may_change_places_between_steps(e, monkeypatch):
    hooks, turns = e.runner.hooks, np.random.default_rng(0)
    decoding = hooks.decoding
    monkeypatch.setattr(hooks, "decoding", lambda batch: [each and turns.random() < 0.6 for each in decoding(batch)])
    outputs = e.generate(prompts(9, 20, 14), [greedy(30, logprobs=count) for count in (0, None, 3)])
    assert_matches(tiny("llama"), outputs[::2])
    assert INTERVAL in e.calls


@pytest.mark.parametrize("kept", range(7, 7 + INTERVAL))
def test_a_request_fails_alone_at_its_own_token(e, kept):
    """Its only allowed token becomes a bad word. The cases put that at each step of a call."""
    stuck = greedy(30, allowed_token_ids=[5], logprobs=None)
    stuck._bad_words_token_ids = [[5] * (kept + 1)]
    failed, other = e.generate(prompts(15 - kept, 11), [stuck, greedy(30)])
    assert (list(failed.outputs[0].token_ids), failed.outputs[0].finish_reason) == ([5] * kept, "error")
    assert_matches(tiny("llama"), [other])
    assert INTERVAL in e.calls


@pytest.mark.parametrize(
    ("family", "profile", "most"),
    [
        ("gemma2", None, INTERVAL),  # blocks leave its window
        slow("deepseek_v3", None, INTERVAL),
        slow("llama", {"graph": {"mode": "none"}}, INTERVAL),
        slow("llama", {"strategies": {"proposer": "ngram"}}, 1),
    ],
)
def test_other_engines(family, profile, most, monkeypatch):
    with engine(tiny(family), profile, stream_interval=INTERVAL) as e:
        calls = note_calls(e, monkeypatch)
        assert_matches(tiny(family), e.generate(prompts(9, 40, 23), greedy(70)))
    assert max(calls) == most


@pytest.mark.slow
def test_recurrent_layers_take_one_step_at_a_time(monkeypatch):
    with engine(model := tiny_hybrid("qwen3_next"), stream_interval=INTERVAL) as e:
        calls = note_calls(e, monkeypatch)
        assert_matches(model, e.generate(prompts(9, 40), greedy(40)))
    assert max(calls) == 1


@pytest.mark.slow
def test_a_grammar_sees_every_token(monkeypatch):
    digits = SamplingParams(temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex=r"\d{12}"))
    with engine(SMOLLM, FEW_GRAPHS, stream_interval=INTERVAL) as e:
        calls = note_calls(e, monkeypatch)
        guided, _ = e.generate(["Once upon a time"] * 2, [digits, greedy(30)])
    assert re.fullmatch(r"\d{12}", guided.outputs[0].text)
    assert (max(calls[:12]), max(calls)) == (1, INTERVAL)


def _count_calls(wrapper):
    worker, execute = wrapper.worker, wrapper.worker.execute_model
    worker.calls = []
    worker.execute_model = lambda scheduled: (
        worker.calls.append(getattr(scheduled, "num_steps", 1)) or execute(scheduled)
    )


@pytest.mark.slow
@apart
def test_ranks_in_other_processes_run_the_same_steps():
    with spread(tiny("llama"), None, {"tp": 2}, stream_interval=INTERVAL) as e:
        e.on_ranks(_count_calls)
        assert_matches(tiny("llama"), e.generate(prompts(9, 40), greedy(40)))
        assert e.on_ranks(lambda wrapper: max(wrapper.worker.calls)) == [INTERVAL, INTERVAL]
