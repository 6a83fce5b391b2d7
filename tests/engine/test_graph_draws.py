"""Requests that want no logprobs get their tokens from the decode graph itself."""

import numpy as np
import pytest
from vllm.v1.core.sched.output import GrammarOutput

from runner_core.sampling.choices import SamplingTable
from support.checkpoints import VOCAB, tiny
from support.engines import engine, greedy
from support.oracle import assert_matches, prompts

PROMPTS = prompts(5, 40, 7, 70, 1, 19)


def plain(max_tokens, **options):
    return greedy(max_tokens, logprobs=None, **options)


ASKED = [
    plain(40, temperature=0.9, top_p=0.8, seed=1),
    plain(9),
    plain(25, temperature=1.3, top_k=5, seed=2),
    plain(31, temperature=0.6, min_p=0.1, seed=-3),
    plain(17, temperature=1.0, seed=4),
    plain(36),
]


@pytest.fixture(scope="module")
def expected():
    with engine(tiny("llama"), {"backend": "reference"}, enforce_eager=True) as e:
        return e.tokens(PROMPTS, ASKED)


@pytest.mark.parametrize(
    ("profile", "flags"),
    [
        ({}, {"async_scheduling": True}),
        ({}, {"async_scheduling": False, "num_gpu_blocks_override": 10, "max_model_len": 112}),
        ({"graph": {"mode": "piecewise"}}, {}),
        ({"strategies": {"proposer": "ngram"}}, {"async_scheduling": False}),
    ],
    ids=["async", "preempted", "piecewise", "ngram"],
)
def test_the_tokens_are_the_reference_backends(expected, profile, flags, monkeypatch):
    outside, choose = [], SamplingTable.choose
    monkeypatch.setattr(SamplingTable, "choose", lambda *call: outside.append(1) or choose(*call))
    with engine(tiny("llama"), profile, **flags) as e:
        assert e.tokens(PROMPTS, ASKED) == expected
        assert len(outside) < e.stats["steps"] - 5
        assert bool(e.stats["preemptions"]) == ("num_gpu_blocks_override" in flags)


def test_a_graph_that_drew_leaves_the_next_requests_logits_alone():
    with engine(tiny("llama")) as e:
        e.generate(PROMPTS[:1], plain(4, temperature=0.3, top_k=1))
        assert_matches(tiny("llama"), e.generate(PROMPTS[:1]))


def test_a_grammar_that_begins_while_decoding_sees_the_tokens_that_the_draw_cut_off(expected, monkeypatch):
    only_odd = np.full((1, -(-VOCAB // 32)), 0xAAAAAAAA, dtype=np.uint32).view(np.int32)
    start = next(index for index, token in enumerate(expected[5]) if index > 1 and token % 2 == 0)

    def answer(profile):
        with engine(tiny("llama"), profile, async_scheduling=False) as e:
            e.add("r", PROMPTS[5], plain(start + 4, temperature=1.0, top_k=1))
            e.step(start)
            sample, grammar = e.worker.sample_tokens, GrammarOutput(list(e.runner.state.rows), only_odd)
            monkeypatch.setattr(e.worker, "sample_tokens", lambda _: sample(grammar))
            return list(e.drain()[0].outputs[0].token_ids)

    tokens = answer({})
    assert tokens[:start] == expected[5][:start]
    assert all(token % 2 for token in tokens[start:])
    assert tokens == answer({"backend": "reference"})
