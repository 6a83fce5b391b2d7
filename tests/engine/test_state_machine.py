"""vLLM's scheduler and our runner under any order of arrivals, aborts, preemptions and reused ids."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from support.drafters import served
from support.engines import engine, greedy
from support.marks import slow
from support.oracle import assert_matches, prompts

OPTIONS = [
    {},
    {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 1},
    {"presence_penalty": -1.0, "repetition_penalty": 1.2},
    {"temperature": 1.0, "seed": 2, "allowed_token_ids": [5, 6, 7], "logprobs": None},
    {"logit_bias": {9: 50}, "stop_token_ids": [9], "min_tokens": 5, "ignore_eos": False, "prompt_logprobs": 1},
]
STEM = prompts(32)[0]
PROMPTS = [*prompts(1, 7, 50), [*STEM, 3], [*STEM, 4, 5, 6]]
JOBS = [(prompt, options) for prompt in PROMPTS for options in OPTIONS]
TOKENS, MOST_STEPS = 12, 400


def expected_answers(pair):
    """Each job alone, on the reference backend without graphs, drafts or a prefix cache."""
    with engine(pair.target, "reference", enable_prefix_caching=False, async_scheduling=False) as e:
        outputs = [e.generate([prompt], greedy(TOKENS, **options))[0] for prompt, options in JOBS]
    assert_matches(pair.oracle, outputs[:: len(OPTIONS)])
    return [list(output.outputs[0].token_ids) for output in outputs]


class Serving(RuleBasedStateMachine):
    def __init__(self, e, answers, seen):
        super().__init__()
        self.e, self.answers, self.seen = e, answers, seen
        self.open = {}  # request id -> the tokens it must end with

    @rule(request_id=st.sampled_from("abcdefgh"), job=st.integers(0, len(JOBS) - 1), tokens=st.integers(6, TOKENS))
    def add(self, request_id, job, tokens):
        if request_id in self.open:
            self.abort_id(request_id)
        # vLLM's scheduler would give the new request what is still in flight for the old one.
        in_flight = self.e.llm.llm_engine.engine_core.engine_core.batch_queue or ()
        while any(request_id in scheduled.num_scheduled_tokens for _, scheduled, _ in in_flight):
            self.judge(self.e.step())
        prompt, options = JOBS[job]
        self.e.add(request_id, prompt, greedy(tokens, **options))
        self.open[request_id] = self.answers[job][:tokens]

    def abort_id(self, request_id):
        self.e.llm.llm_engine.abort_request([request_id])
        del self.open[request_id]
        self.seen["aborted"] += 1

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def abort(self, data):
        self.abort_id(data.draw(st.sampled_from(sorted(self.open))))

    @precondition(lambda self: self.open)
    @rule()
    def preempt_all(self):
        self.e.llm.reset_prefix_cache(reset_running_requests=True)

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 4))
    def step(self, count):
        self.judge(self.e.step(count))

    def judge(self, finished):
        for output in finished:
            assert list(output.outputs[0].token_ids) == self.open.pop(output.request_id)
            self.seen["finished"] += 1

    @invariant()
    def no_row_is_lost(self):
        state = self.e.runner.state
        assert sorted([*state.rows.values(), *state._free]) == list(range(state.padding_row))

    def teardown(self):
        for _ in range(MOST_STEPS):
            self.judge(self.e.step() if self.open else [])
        self.e.llm.llm_engine.abort_request(list(self.open))
        assert not self.open


@pytest.mark.parametrize(("name", "overlapped"), [("mtp-sfa", True), ("draft_model", False), slow("deepseek_v3", True)])
def test_every_answer_is_that_of_the_request_alone(name, overlapped, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1")  # or the runner would never see an id twice
    (pair, profile), seen = served(name), Counter()
    answers = expected_answers(pair)
    limits = {"max_model_len": 80, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 13}
    with engine(pair.target, profile, async_scheduling=overlapped, **limits) as e:
        quick = settings(max_examples=25, stateful_step_count=30, suppress_health_check=list(HealthCheck))
        run_state_machine_as_test(lambda: Serving(e, answers, seen), settings=quick)
        assert min(seen["aborted"], seen["finished"], e.stats["preemptions"]) > 10
