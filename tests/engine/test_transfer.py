"""Prefill in one engine and decode in the next, through connectors that use files."""

import pytest
from vllm.config import KVTransferConfig
from vllm.sampling_params import StructuredOutputsParams

from runner_core import SCHEDULER
from runner_core.bridge.compat import IS_0_35
from runner_core.handback import HANDED_BACK, RESUME
from support.checkpoints import tiny, with_tokenizer
from support.drafters import assert_drafts_match, record_drafts, served
from support.engines import engine, greedy, refused
from support.oracle import assert_matches, prompts
from support.transfers import connector, decode_profile

JOINING = prompts(33, 49, seed=5)


def prefill(pair, profile, folder, nesting=0):
    with engine(pair.target, profile, kv_transfer_config=connector(folder, "kv_producer", nesting=nesting)) as e:
        for prompt in JOINING:
            e.generate([prompt], greedy(1))


def join_a_running_batch(e):
    """Returns the joining requests' outputs, and the eager steps that they caused."""
    for index, prompt in enumerate(prompts(4, 5, 6)):
        e.add(f"running{index}", prompt, greedy(40))
    e.step(3)
    eager, finished = sum(e.stats["eager_steps"].values()), []
    for index, prompt in enumerate(JOINING):
        e.add(str(index), prompt)
        finished += e.step(2)
    return finished + e.drain(), sum(e.stats["eager_steps"].values()) - eager


@pytest.mark.parametrize(
    ("name", "nesting", "overlapped"),
    [
        ("llama", 0, True),
        ("deepseek_v3", 0, False),
        ("deepseek_v32", 2, True),
        ("mtp-mla", 0, True),
        ("mtp-sfa", 0, False),
    ],
)
def test_a_joining_request_keeps_the_batch_in_its_graph(name, nesting, overlapped, tmp_path):
    pair, profile = served(name)
    prefill(pair, profile, tmp_path, nesting)
    flags = {"kv_transfer_config": connector(tmp_path, "kv_consumer", nesting=nesting), "async_scheduling": overlapped}
    with engine(pair.target, decode_profile(profile), max_model_len=50, **flags) as e:
        made = record_drafts(e)
        outputs, eager = join_a_running_batch(e)
        assert_matches(pair.oracle, outputs)
        assert (eager, e.stats["plugin_stats"]["pd_recompute"]) == (0, {"waiting": 0, "recomputed": 2})
        if pair.proposer:
            assert_drafts_match(pair, [(history, drafts) for history, drafts in made if history[:33] == JOINING[0]])
    at_the_limit = next(output for output in outputs if len(output.prompt_token_ids) == 49)
    assert (at_the_limit.num_cached_tokens, len(at_the_limit.outputs[0].token_ids)) == (48, 1)
    assert at_the_limit.outputs[0].finish_reason == "length"


def test_vllms_own_file_connector(tmp_path):
    for role, cached in (("kv_producer", 0), ("kv_consumer", 32)):
        with engine(tiny("deepseek_v32"), kv_transfer_config=connector(tmp_path, role, "ExampleConnector")) as e:
            outputs = e.generate(prompts(40))
        assert_matches(tiny("deepseek_v32"), outputs)
        assert outputs[0].num_cached_tokens == cached


def test_without_the_plugin_each_joining_request_costs_an_eager_step(tmp_path):
    pair, profile = served("llama")
    prefill(pair, profile, tmp_path)
    with engine(
        pair.target, decode_profile(profile, ["decode"]), kv_transfer_config=connector(tmp_path, "kv_consumer")
    ) as e:
        assert join_a_running_batch(e)[1] == 2


@pytest.mark.parametrize(("overlapped", "role"), [(True, "decode"), (False, "decode"), (True, None)])
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_failed_load_gives_the_right_answer_or_fails_that_request(policy, overlapped, role, tmp_path):
    pair, profile = served("deepseek_v3")
    prefill(pair, profile, tmp_path)
    failing = connector(tmp_path, "kv_consumer", "Failing", kv_load_failure_policy=policy)
    profile = decode_profile(profile, ["watcher", "pd_recompute", "decode"]) | ({} if role else {"disaggregation": {}})
    with engine(pair.target, profile, kv_transfer_config=failing, async_scheduling=overlapped) as e:
        hurt, penalised, other = e.generate([*JOINING, [7, 8]], [greedy(), greedy(presence_penalty=-2.0), greedy()])
        assert_matches(pair.oracle, [other])
        events = [event[0] for event in e.runner.selection.plugins["watcher"].events]
    if policy == "fail":
        assert hurt.outputs[0].finish_reason == "error"
        return
    assert_matches(pair.oracle, [hurt])
    assert events.count("rewound" if IS_0_35 else "preempted") == 2
    with engine(pair.target) as e:
        assert e.tokens(JOINING[1:], greedy(presence_penalty=-2.0)) == [list(penalised.outputs[0].token_ids)]


def test_prefill_weights_are_released_only_where_no_prefill_is_asked_for(tmp_path):
    released, weights = [], []
    for role, scheduler in (
        ("kv_consumer", SCHEDULER),
        ("kv_consumer", None),
        ("kv_both", SCHEDULER),
        ("kv_producer", SCHEDULER),
    ):
        flags = {"kv_transfer_config": connector(tmp_path / f"{role}{scheduler}", role), "scheduler_cls": scheduler}
        with engine(tiny("deepseek_v3"), **flags) as e:
            assert_matches(tiny("deepseek_v3"), e.generate(prompts(100)))  # sent straight to it
            released.append(e.stats["plugin_stats"]["mla"]["released_bytes"])
            weights.append(e.stats["memory"]["weights"])
            packed = {16: 96, 32: 128}[e.runner.selection.backend.library.layout.panel]  # of 88 outputs
    assert released == [2 * packed * 24 * 4, 0, 0, 0]  # two layers' kv_b_proj
    assert weights[1] - weights[0] == released[0]


def test_a_role_without_its_scheduler_is_refused(tmp_path):
    flags = {"kv_transfer_config": connector(tmp_path, "kv_consumer"), "scheduler_cls": None}
    refused("needs --scheduler-cls", tiny("llama"), "pd-decode", **flags)


class TestHandbackScheduler:
    @pytest.fixture(scope="class", params=[True, False], ids=["async", "sync"])
    @classmethod
    def e(cls, request, tmp_path_factory):
        flags = {"async_scheduling": request.param, "num_gpu_blocks_override": 20, "skip_tokenizer_init": False}
        transfer = KVTransferConfig(
            kv_connector="LayerByLayer", kv_connector_module_path="fixture_connectors", kv_role="kv_consumer"
        )
        with engine(with_tokenizer(tiny("llama")), "pd-decode", kv_transfer_config=transfer, **flags) as running:
            yield running

    def test_a_preempted_request_is_handed_back_with_a_right_prefix(self, e):
        outputs = e.generate(prompts(*[30] * 6), greedy(60))
        reasons = {(len(o.outputs[0].token_ids) == 60, o.outputs[0].stop_reason) for o in outputs}
        assert reasons == {(True, None), (False, HANDED_BACK)}
        assert_matches(tiny("llama"), [output for output in outputs if output.outputs[0].token_ids])
        e.step(2)
        assert e.stats["running_requests"] == 0

    @pytest.mark.parametrize(
        "options",
        [
            {"temperature": 1.0, "seed": 4, "frequency_penalty": 0.8, "repetition_penalty": 1.2},
            {"logit_bias": {9: 50}, "stop_token_ids": [9], "min_tokens": 14, "ignore_eos": False},
            {"structured_outputs": StructuredOutputsParams(regex="[a-z]{6}[0-9]{9}[A-Z]{3}"), "ignore_eos": False},
        ],
        ids=["seed-and-penalties", "min-tokens", "grammar"],
    )
    def test_a_resumed_request_ends_as_if_it_had_never_moved(self, e, options):
        whole = e.generate(prompts(20), greedy(24, **options))[0].outputs[0]
        steps = e.stats["steps"]
        extra = {RESUME: list(whole.token_ids[:9])}
        resumed = e.generate(prompts(20), greedy(24, extra_args=extra, **options))[0].outputs[0]
        assert (list(resumed.token_ids), resumed.text) == (list(whole.token_ids), whole.text)
        assert resumed.finish_reason == whole.finish_reason
        assert e.stats["steps"] - steps <= len(whole.token_ids) - 9 + 1

    def test_a_resumed_request_leaves_every_logprob_in_its_place(self, e):
        whole = e.generate(prompts(20), greedy(12))[0].outputs[0]
        resuming = {"extra_args": {RESUME: list(whole.token_ids[:5])}}
        params = [greedy(), greedy(logprobs=None, **resuming), greedy(**resuming), greedy()]
        before, plain, resumed, after = e.generate([*prompts(4, seed=1), *prompts(20) * 2, *prompts(5, seed=2)], params)
        assert_matches(tiny("llama"), [before, after])
        assert list(plain.outputs[0].token_ids) == list(resumed.outputs[0].token_ids) == list(whole.token_ids)
        for token, ours, theirs in list(zip(whole.token_ids, resumed.outputs[0].logprobs, whole.logprobs, strict=True))[
            5:
        ]:
            assert ours[token].logprob == pytest.approx(theirs[token].logprob, abs=1e-4)

    @pytest.mark.parametrize("tokens", [[10**6], [-1], ["a"], "abc", [5] * 12, [5] * 999])
    def test_bad_resume_tokens_fail_that_request(self, e, tokens):
        bad, good = e.generate(prompts(5, 6), [greedy(extra_args={RESUME: tokens}), greedy()])
        assert bad.outputs[0].finish_reason == "error"
        assert_matches(tiny("llama"), [good])
