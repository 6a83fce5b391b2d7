"""Drafts never change the output. A scripted third-party proposer drives each acceptance length."""

import json

import pytest
import torch
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.sampling_params import StructuredOutputsParams

from support.checkpoints import SMOLLM, VOCAB, tiny
from support.drafters import eagle
from support.engines import DECODE_ONLY, FEW_GRAPHS, engine, greedy, refused
from support.marks import slow
from support.oracle import assert_matches, logits_of, prompts
from support.statistics import assert_drawn_from

INPUTS = prompts(1, 4, 66, 30)
OPTIONS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 3},
    "penalties": {"presence_penalty": -1.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    "bias": {"logit_bias": {9: 3.0}, "allowed_token_ids": list(range(5, 60))},
    "min_tokens": {"logit_bias": {9: 50}, "stop_token_ids": [9], "min_tokens": 7, "ignore_eos": False},
    "trace": {"trace_decode_token_ids": list(range(20, 40))},
}


def scripted(tokens=3, **rest):
    return {
        "strategies": {"proposer": "scripted"},
        "plugins": {"scripted": {"tokens": tokens, "adaptive": False, **rest}},
    }


def script(e, outputs, **behaviour):
    """The proposer learns these outputs; `behaviour` replaces how it errs."""
    proposer = e.runner.selection.proposer
    vars(proposer).update(answers=[list(o.prompt_token_ids) + list(o.outputs[0].token_ids) for o in outputs])
    for name in ("right", "offered", "wrong"):
        vars(proposer).pop(name, None)
    vars(proposer).update(behaviour)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert list(ours.outputs[0].token_ids) == list(theirs.outputs[0].token_ids)
        for row, other in zip(ours.outputs[0].logprobs, theirs.outputs[0].logprobs, strict=True):
            values = [{token: entry.logprob for token, entry in entries.items()} for entries in (row, other)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)


@pytest.fixture(scope="module")
def without_drafts():
    with engine(tiny("llama"), enable_trace_replay=True) as e:
        return {name: e.generate(INPUTS, greedy(25, **options)) for name, options in OPTIONS.items()}


class TestScripted:
    @pytest.fixture(scope="class", params=[True, False], ids=["async", "sync"])
    @classmethod
    def e(cls, request, without_drafts):
        flags = {"async_scheduling": request.param, "enable_trace_replay": True, "disable_log_stats": False}
        with engine(tiny("llama"), {**scripted(), "graph": DECODE_ONLY}, **flags) as running:
            yield running

    @pytest.mark.parametrize("right", [0, 1, 2, 3])
    def test_each_acceptance_length(self, e, without_drafts, right):
        script(e, without_drafts["greedy"], right=lambda position: right)
        before = e.stats
        assert_matches(tiny("llama"), e.generate(INPUTS[1:2], greedy(25)))
        gained = [new - old for new, old in zip(*(s["accepted_by_position"] for s in (e.stats, before)), strict=True)]
        assert gained[:right] == [24 // (right + 1)] * right
        assert max(gained[right:], default=0) <= 1  # a step in flight may run past the script

    @pytest.mark.parametrize("name", OPTIONS)
    def test_every_option_at_every_draft_position(self, e, without_drafts, name):
        script(e, without_drafts[name])
        before = e.stats["accepted_by_position"][2]
        assert_same(e.generate(INPUTS, greedy(25, **OPTIONS[name])), without_drafts[name])
        assert e.stats["accepted_by_position"][2] > before

    def test_rows_with_fewer_drafts_keep_the_batch_in_a_graph(self, e, without_drafts):
        script(e, without_drafts["greedy"], offered=lambda position: position % 4)
        assert_matches(tiny("llama"), e.generate(INPUTS, greedy(25)))
        assert set(e.stats["eager_steps"]) == {"prefill"}

    def test_an_id_outside_the_vocabulary_never_reaches_the_model(self, e, without_drafts):
        script(e, without_drafts["greedy"], wrong=lambda token: -1 if token % 2 else 10**6)
        assert_matches(tiny("llama"), e.generate(INPUTS, greedy(25)))

    def test_abort_and_a_full_prefix_hit_beside_verifying_requests(self, e, without_drafts):
        script(e, without_drafts["greedy"])
        cached = prompts(33, seed=9)[0]  # comes back as one token, which the scheduler pads with room for drafts
        e.generate([cached])
        for index, prompt in enumerate(INPUTS):
            e.add(str(index), prompt, greedy(25))
        finished = e.step(4)
        e.llm.llm_engine.abort_request(["1"])
        e.add("1", cached, greedy(9))
        finished += e.drain()
        assert len(finished) == 4
        assert_matches(tiny("llama"), finished)

    def test_vllms_own_metrics(self, e, without_drafts):
        def counters():
            values = {metric.name: getattr(metric, "value", None) for metric in e.llm.get_metrics()}
            return [values[f"vllm:spec_decode_num_{name}"] for name in ("drafts", "draft_tokens", "accepted_tokens")]

        script(e, without_drafts["greedy"], right=lambda position: 1, offered=lambda position: 2)
        before = counters()
        e.generate(INPUTS[1:2], greedy(21))
        assert [new - old for new, old in zip(counters(), before, strict=True)] == [10, 20, 10]


def test_a_token_budget_that_cuts_drafts_and_skips_requests(without_drafts):
    with engine(tiny("llama"), scripted(), max_num_batched_tokens=10, max_num_seqs=4) as e:
        script(e, without_drafts["greedy"])
        assert_matches(tiny("llama"), e.generate(INPUTS, greedy(25)))
        assert e.stats["accepted"] > 0


def test_sampling_with_drafts_keeps_the_targets_distribution():
    pair, prompt = eagle(), INPUTS[1]
    with engine(pair.target, pair.profile(2, graph={"sizes": [64]}), max_num_seqs=64, max_num_batched_tokens=256) as e:
        params = SamplingParams(n=3000, seed=2, temperature=2.0, max_tokens=2, ignore_eos=True)
        drawn = [completion.token_ids for completion in e.generate([prompt], params)[0].outputs]
        assert 0 < e.stats["accepted"] < e.stats["drafted"]
    first = (logits_of(pair.target, prompt)[-1] / 2).softmax(0)
    second = torch.stack([(logits_of(pair.target, [*prompt, token])[-1] / 2).softmax(0) for token in range(VOCAB)])
    assert_drawn_from([tokens[1] for tokens in drawn], first @ second)  # the position that was drafted


@pytest.mark.parametrize("overlapped", [True, slow(False)], ids=["async", "sync"])
def test_options_that_depend_on_the_text(overlapped):
    schema = {
        "type": "object",
        "properties": {"wet": {"type": "boolean"}},
        "required": ["wet"],
        "additionalProperties": False,
    }
    requests = {
        "The most famous tower in Paris is the": {"bad_words": ["Eiffel Tower", "Paris"]},
        "Why?\n<think>": {"thinking_token_budget": 4},
        "Is water wet? JSON:": {"structured_outputs": StructuredOutputsParams(json=schema), "ignore_eos": False},
        "A code:": {"structured_outputs": StructuredOutputsParams(regex="[A-F]{3}(-[0-9]){6}"), "ignore_eos": False},
    }
    asked = list(requests), [greedy(20, **options) for options in requests.values()]
    reasoning = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str=" Enough.</think>")
    with engine(SMOLLM, scripted() | FEW_GRAPHS, reasoning_config=reasoning, async_scheduling=overlapped) as e:
        script(e, [], offered=lambda position: 0)
        expected = e.generate(*asked)
        assert e.stats["drafted"] == 0
        script(e, expected)
        assert_same(e.generate(*asked), expected)
        assert e.stats["accepted_by_position"][2] > 0
    assert "Enough.</think>" in expected[1].outputs[0].text
    assert set(json.loads(expected[2].outputs[0].text)) == {"wet"}


@pytest.mark.parametrize("overlapped", [True, False], ids=["async", "sync"])
def test_the_grammar_starts_when_reasoning_ends_inside_a_draft(overlapped):
    marked = tiny("llama", vocab_size=49154)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(marked)
    start, end, illegal = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "cat"])
    params = greedy(
        30,
        ignore_eos=False,
        structured_outputs=StructuredOutputsParams(json={"enum": [{"a": 1}, {"b": 2}]}),
        thinking_token_budget=2,
        logit_bias={illegal: 50},  # what the model would say, were the grammar skipped
    )
    flags = {"reasoning_parser": "deepseek_r1", "skip_tokenizer_init": False, "async_scheduling": overlapped}
    with engine(marked, scripted(), **flags) as e:
        proposer = e.runner.selection.proposer
        proposer.answers, proposer.right = [[5, start, illegal, illegal, end, illegal, illegal]], lambda position: 9
        tokens = e.tokens([[5, start]], params)[0]
        assert e.stats["accepted"] >= 2
    assert tokens[:3] == [illegal, illegal, end]
    assert json.loads(tokenizer.decode(tokens[3:], skip_special_tokens=True)) in ({"a": 1}, {"b": 2})


@pytest.mark.parametrize("how", [slow("profile"), "flag"])
def test_ngram_speeds_through_a_quotation(how):
    text = "The committee will meet on the first Tuesday of every month, unless that day is a public holiday."
    chosen = {"profile": "ngram"} if how == "profile" else {"speculative_config": {"method": "ngram"}}
    with engine(SMOLLM, **chosen, max_num_seqs=1) as e:
        assert_matches(SMOLLM, e.generate([f"{text} {text} The committee"], greedy(18)))
        assert e.stats["steps"] < 9


def test_drafting_adapts_to_acceptance_and_load():
    inputs = prompts(*[5] * 32)
    with engine(
        tiny("llama"),
        {**scripted(8, adaptive=True), "graph": {**DECODE_ONLY, "sizes": [1, 32]}},
        max_num_seqs=32,
        max_num_batched_tokens=512,
    ) as e:

        def drafts_per_token(requests):
            before = e.stats["drafted"]
            outputs = e.generate(inputs[:requests], greedy(200))
            return outputs, (e.stats["drafted"] - before) / (200 * requests)

        outputs, when_wrong_and_busy = drafts_per_token(32)
        _, when_wrong = drafts_per_token(1)
        script(e, outputs, right=lambda position: 9)
        steps = e.stats["steps"]
        assert_same(drafts_per_token(1)[0], outputs[:1])
        assert e.stats["steps"] - steps < 60
        assert set(e.stats["eager_steps"]) == {"prefill"}
    assert when_wrong_and_busy == 0
    assert 0 < when_wrong < 0.7


@pytest.mark.parametrize(
    ("profile", "settings", "message"),
    [
        ("ngram", {"method": "scripted"}, "proposer 'ngram' and --speculative-config's method 'scripted' disagree"),
        (scripted(3), {"num_speculative_tokens": 2}, "sets num_speculative_tokens to 3 but --speculative-config has 2"),
        (None, {"method": "ngram", "num_speculative_tokens": 17}, "more than 16 tokens"),
        (
            None,
            {"method": "ngram", "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
            "synthetic",
        ),
        (None, {"method": "ngram_gpu", "num_speculative_tokens": 2}, "unknown plugin 'ngram_gpu'"),
        (None, {"method": "watcher"}, "has the role classify"),
    ],
    ids=["method", "tokens", "too-many", "synthetic", "other-method", "role"],
)
def test_settings_that_cannot_be_honoured(profile, settings, message):
    refused(message, tiny("llama"), profile, speculative_config=settings)
