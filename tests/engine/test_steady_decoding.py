"""Steps that skip the hooks give what transformers gives, and no plugin is skipped without its consent."""

import random

import pytest

from runner_plugins.classify.decode import Decode
from runner_strategies import hookimpl
from support.checkpoints import tiny
from support.engines import engine, greedy
from support.oracle import assert_matches, output_logits, prompts

PROMPTS = prompts(5, 40, 18)  # three requests, in the graph for four


def assert_greedy(model, outputs):
    for output in outputs:
        assert list(output.outputs[0].token_ids) == output_logits(model, output).argmax(-1).tolist()


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v2"])
def test_most_steps_are_steady_whether_the_graph_draws_or_the_sampler(family, is_async):
    with engine(model := tiny(family), async_scheduling=is_async) as e:
        assert_matches(model, e.generate(PROMPTS, greedy(40)))
        assert e.stats["steady_steps"] >= 36
        assert_greedy(model, e.generate(PROMPTS, greedy(40, logprobs=None)))
        assert e.stats["steady_steps"] >= 72


def test_the_tables_of_tokens_and_blocks_grow_meanwhile():
    with engine(model := tiny("llama"), max_model_len=400) as e:
        assert_greedy(model, e.generate(prompts(2), greedy(390, logprobs=None)))
        assert e.stats["steady_steps"] >= 386


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_requests_come_and_go_and_are_preempted(is_async):
    chance, finished = random.Random(0), []
    small = {"num_gpu_blocks_override": 10, "max_model_len": 112}
    with engine(model := tiny("llama"), async_scheduling=is_async, **small) as e:
        for index, prompt in enumerate(prompts(*(chance.randint(1, 40) for _ in range(24)))):
            e.add(str(index), prompt, greedy(chance.randint(1, 60), logprobs=chance.choice([None, None, 1])))
            finished += e.step(chance.randint(0, 12))
            if chance.random() < 0.2:
                e.llm.llm_engine.abort_request([str(index)])
        finished += e.drain()
        assert e.stats["preemptions"]
        assert e.stats["steps"] / 3 < e.stats["steady_steps"] < e.stats["steps"] - 24
    assert len(finished) > 12
    assert_greedy(model, finished)


def test_a_hook_without_the_mark_fires_in_every_step(monkeypatch):
    calls, classify = [], Decode.classify

    @hookimpl
    def unmarked(self, batch):
        calls.append(batch)
        return classify(self, batch)

    monkeypatch.setattr(Decode, "classify", unmarked)
    with engine(model := tiny("llama")) as e:
        assert_matches(model, e.generate(PROMPTS))
        assert (len(calls), e.stats["steady_steps"]) == (e.stats["steps"], 0)


@pytest.mark.parametrize(
    ("family", "profile"),
    [
        ("gpt_oss", {}),  # its sinks need metadata that is computed from the lengths
        ("llama", {"graph": {"verify": 2}}),
        ("llama", {"strategies": {"graph_update": "host_params"}}),
    ],
    ids=["new metadata", "verified", "update tasks"],
)
def test_a_step_that_needs_more_than_its_buffers_is_not_steady(family, profile):
    with engine(model := tiny(family), profile) as e:
        assert_matches(model, e.generate(PROMPTS))
        assert e.stats["graph_replays"] > 10
        assert e.stats["steady_steps"] == 0
