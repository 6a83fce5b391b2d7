"""The drafts themselves, at every position. Verification would hide a broken drafter."""

from itertools import cycle

import pytest
import torch

from released.install import released_example
from support.checkpoints import tiny
from support.drafters import (
    HOT,
    PAIRS,
    Pair,
    assert_drafts_match,
    draft_model,
    eagle,
    eagle3,
    mtp,
    record_drafts,
    with_head,
)
from support.engines import engine, greedy, refused
from support.hybrid_drafters import qwen_mtp
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.quantized import UNKNOWN_FORMAT, quantized, without_keys

# A graph mode, an update strategy, and whether scheduling is asynchronous.
USUAL = "full", "static_buffers", True
OTHERS = [
    ("none", "static_buffers", False),
    ("full_decode_only", "host_params", True),
    ("piecewise", "static_buffers", True),
    ("full", "host_params", False),
]


def drafters_in_each_setting():
    """The fast run gives each drafter the usual setting, and one of the others in turn."""
    for name, other in zip(PAIRS, cycle(OTHERS)):
        for setting in [USUAL, *OTHERS]:
            yield (name, *setting) if setting in (USUAL, other) else slow(name, *setting)


@pytest.mark.parametrize(("name", "mode", "update", "overlapped"), list(drafters_in_each_setting()))
def test_drafts_equal_a_plain_recomputation(name, mode, update, overlapped):
    pair = PAIRS[name]()
    profile = pair.profile(update=update, graph={"mode": mode, "sizes": [2, 8], "token_sizes": [24, 64]})
    with engine(pair.target, profile, async_scheduling=overlapped) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(1, 66), greedy(4)))  # the second ends in a short chunk
        assert_drafts_match(pair, made)
        # Five requests in the graph for eight, which leave one by one.
        e.generate(prompts(3, 20, 33, 18, 70, seed=1), [greedy(4 + 3 * index, **HOT) for index in range(5)])
        assert_drafts_match(pair, made, **HOT, every=2)
        stats = e.stats
    assert stats["accepted"] > 0
    assert stats["drafted_by_position"][2] > 0
    reasons = {"none": {"graphs_off"}, "full_decode_only": {"prefill"}}.get(mode, set())
    if name == "mtp-3-layers":  # a full chunk starts two positions early, and so outgrows the largest graph
        stats["draft_eager_steps"].pop("too_large", None)
    assert set(stats["eager_steps"]) == set(stats["draft_eager_steps"]) == reasons
    passes = 2 if pair.proposer in ("dflash", "dspark") else 3  # in a step that drafts
    assert mode == "none" or stats["draft_graph_replays"] > (passes - 1) * stats["graph_replays"] > 0


@pytest.mark.parametrize(
    ("name", "overlapped"),
    [
        ("mtp-sfa", True),
        ("eagle", False),
        ("draft_model", True),
        ("dflash", True),
        ("mtp-3-layers", True),
        slow("dspark-for-mla", False),
        slow("mtp-3-layers", False),
        slow("mtp-shared-index", True),
        slow("mtp-sfa", False),
        slow("eagle", True),
        slow("draft_model", False),
    ],
)
def test_drafts_after_prefix_hits_and_preemption(name, overlapped):
    pair = PAIRS[name]()
    common, *tails = prompts(48, 1, 5, 16, 20)
    shared, long = [common + tail for tail in tails], prompts(*[20] * 6, seed=3)
    blocks = 44 if name == "draft_model" else 24  # its sliding window makes a second cache group
    with engine(pair.target) as plain:
        expected = plain.tokens(long, greedy(70, **HOT))
    with engine(pair.target, pair.profile(), async_scheduling=overlapped, num_gpu_blocks_override=blocks) as e:
        made = record_drafts(e)
        outputs = e.generate(shared, greedy(3)) + e.generate(shared, greedy(3))
        assert_matches(pair.oracle, outputs)
        assert_drafts_match(pair, made)
        assert sum(output.num_cached_tokens for output in outputs) > 0
        assert e.tokens(long, greedy(70, **HOT)) == expected
        assert_drafts_match(pair, made, **HOT, every=9)
        assert e.stats["preemptions"] > 0


@pytest.mark.parametrize(
    ("make", "tokens"),
    [
        (lambda: mtp("deepseek_v32", layers=2), 4),
        (lambda: mtp("glm4_moe", layers=3), 2),
        (lambda: qwen_mtp("qwen3_5", layers=2), 2),
    ],
    ids=["more-drafts-than-layers", "fewer", "qwen3_5"],
)
def test_several_prediction_layers(make, tokens):
    pair = make()
    with engine(pair.target, pair.profile(tokens)) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(1, 66), greedy(4)))
        assert_drafts_match(pair, made)
        e.generate(prompts(2, 30, 63), greedy(14, **HOT))
        assert_drafts_match(pair, made, **HOT)
        assert e.stats["accepted_by_position"][1] > 0


def test_deeper_prediction_layers_stay_right_through_steps_with_few_drafts():
    pair, ranges = mtp("deepseek_v3", layers=3), [(1, 1, 3), (2, 2, 1), (3, 8, 0)]
    with engine(pair.target, pair.profile(), speculative_config={"num_speculative_tokens_per_batch_size": ranges}) as e:
        made = record_drafts(e)
        e.generate(prompts(9, 20, 12), [greedy(count, **HOT) for count in (30, 14, 6)])
        assert {len(drafts) for _, drafts in made} == {1, 3}
        assert_drafts_match(pair, made, **HOT)


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_the_flag_for_a_shared_index_overrides_the_checkpoint(in_checkpoint):
    stored, asked = (mtp("deepseek_v32", share_index=each) for each in (in_checkpoint, not in_checkpoint))
    flag = {"index_share_for_mtp_iteration": not in_checkpoint}
    with engine(stored.target, stored.profile(), speculative_config=flag) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 40), greedy(8))
    with pytest.raises(AssertionError, match=r"draft [12] after"):
        assert_drafts_match(stored, made)
    assert_drafts_match(asked, made)


def test_a_drafter_with_experts_on_a_dense_target():
    pair = draft_model("llama", "qwen3_moe")
    with engine(pair.target, pair.profile()) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(5, 20), greedy(6)))
        assert_drafts_match(pair, made)


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_draft_model_rests_under_load_and_catches_up(overlapped):
    pair, inputs = draft_model("llama", "llama"), prompts(70, *[3] * 23)
    limits = {"max_num_seqs": 24, "max_num_batched_tokens": 164, "async_scheduling": overlapped}
    with engine(pair.target, pair.profile(adaptive=True, graph={"sizes": [2, 24]}), **limits) as e:
        made = record_drafts(e)
        e.generate(inputs, greedy(10))
        assert (made, e.stats["draft_graph_replays"], e.stats["draft_eager_steps"]) == ([], 0, {})
        # The first outlives the rest by far, and starts from a prefix that the drafter never computed.
        outputs = e.generate(inputs, [greedy(170, **HOT), *[greedy(100)] * 23])
        assert outputs[0].num_cached_tokens == 64
        assert e.stats["accepted"] > 0
        assert_drafts_match(pair, [(history, drafts) for history, drafts in made if len(history) > 160], **HOT)


def _count_attention(worker):
    backend, calls = worker.selection.backend, []
    attend = backend.paged_attention
    backend.paged_attention = lambda *arguments, **named: calls.append(1) or attend(*arguments, **named)
    return calls


@pytest.mark.parametrize(("name", "mode"), [("eagle", "none"), ("eagle3", "full"), ("eagle", "piecewise")])
def test_an_idle_head_only_fills_its_cache_and_later_drafts_from_it(name, mode):
    pair, setting = PAIRS[name](), {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 0)]}
    with engine(
        pair.target, pair.profile(graph={"mode": mode}), speculative_config=setting, async_scheduling=False
    ) as e:
        made = record_drafts(e)
        e.add("long", prompts(5)[0], greedy(30, **HOT))
        e.add("short", prompts(9, seed=1)[0], greedy(20))
        e.step()
        [calls] = e.on_ranks(_count_attention)
        e.step(5)
        assert len(calls) == (0 if mode == "full" else 5 * 2)  # the target's two layers, unless a graph holds them
        e.drain()
    assert min(len(history) for history, _ in made) > 20
    assert_drafts_match(pair, made, **HOT)


@pytest.mark.parametrize("name", ["eagle", "dflash"])
def test_the_host_knows_the_positions_again_once_drafting_stops(name):
    pair, setting = PAIRS[name](), {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 0)]}
    [first, second], params = prompts(5, 9), greedy(60, **HOT, logprobs=None)
    with engine(pair.target, pair.profile(), speculative_config=setting, async_scheduling=True) as e:
        batches, classify = [], e.runner._classify
        e.runner._classify = lambda batch: batches.append(batch) or classify(batch)
        e.add("first", first, params)
        e.step(12)
        assert (e.stats["accepted"] > 0, batches[-1].exact) == (True, False)
        e.add("second", second, greedy(10, logprobs=None))
        e.step(5)
        assert batches[-1].exact
        answer = list(e.drain()[-1].outputs[0].token_ids)
    assert all(each.positions_bound.tolist() == each.anchors[each.rows].tolist() for each in batches[14:] if each.exact)
    with engine(pair.target) as plain:
        assert [answer] == plain.tokens([first], params)


def test_a_head_idles_on_an_attention_plugin_that_cannot_only_store():
    pair, setting = eagle(), {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 0)]}
    profile = pair.profile()
    profile["strategies"]["attention"] = ["metered_gqa"]
    with released_example(), engine(pair.target, profile, speculative_config=setting) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 9), [greedy(20), greedy(10)])
    assert_drafts_match(pair, made)


def test_a_draft_model_that_stops_drafting_skips_the_prompts_that_have_arrived():
    pair, setting = draft_model("llama", "llama"), {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 0)]}
    with engine(pair.target, pair.profile(adaptive=True), speculative_config=setting, async_scheduling=False) as e:
        made = record_drafts(e)
        e.add("first", prompts(5)[0], greedy(40, **HOT))
        e.step()
        before = e.stats["draft_pass_tokens"]
        e.add("second", prompts(50, seed=1)[0], greedy(6))
        e.step(3)
        assert 0 < e.stats["draft_pass_tokens"] - before <= 4
        e.drain()
    assert max(len(history) for history, _ in made) > 15
    assert_drafts_match(pair, made, **HOT)


@pytest.mark.parametrize(("tokens", "backend"), [(1, "cpu"), (8, "cpu"), (2, "reference")])
def test_draft_counts_and_the_end_of_the_context(tokens, backend):
    pair = mtp("deepseek_v3")
    with engine(pair.target, pair.profile(tokens, backend=backend), max_model_len=64) as e:
        made = record_drafts(e)
        outputs = e.generate(prompts(50, 62, 63), greedy(30))
        assert [len(output.outputs[0].token_ids) for output in outputs] == [14, 2, 1]
        assert_matches(pair.oracle, outputs)
        assert max(len(drafts) for _, drafts in made) == tokens
        assert_drafts_match(pair, [(history, drafts) for history, drafts in made if len(history) <= 64], every=3)


@pytest.mark.parametrize("make", [eagle, draft_model])
def test_a_drafter_with_a_shorter_context_stops_drafting(make):
    pair = make()
    with engine(pair.target, pair.profile(), max_model_len=128, speculative_config={"max_model_len": 32}) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(20, 30, 60), greedy(20)))
        assert 20 < max(len(history) for history, drafts in made if drafts) <= 32
        assert_drafts_match(pair, made)


def test_a_head_trained_on_short_texts_drafts_as_far_as_its_target_goes():
    pair = with_head(eagle(), max_position_embeddings=32)
    with engine(pair.target, pair.profile()) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(60), greedy(4)))
        assert {len(drafts) for _, drafts in made} == {3}
        assert_drafts_match(eagle(), made)


@pytest.mark.parametrize("make", [eagle, eagle3, lambda: mtp("deepseek_v32")], ids=["eagle", "eagle3", "mtp"])
def test_a_quantised_target(make):
    pair = make()
    stored, restored = quantized(pair.target, "block_fp8")
    with engine(restored, pair.profile(), dtype="bfloat16") as e:
        expected = e.stats["memory"]["weights"]
    with engine(stored, pair.profile(), dtype="bfloat16") as e:
        e.generate(prompts(10, 30), greedy(40, **HOT))
        assert e.stats["accepted"] > 10
        assert e.stats["memory"]["weights"] < expected


def test_an_eagle_heads_bias_is_used():
    pair = eagle(bias=True)
    with engine(pair.target, pair.profile()) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 20), greedy(12))
        assert_drafts_match(pair, made)


def test_an_mtp_head_gets_the_keys_that_transformers_does_not_write():
    pair = mtp("deepseek_v3")
    target = without_keys(pair.target, "topk_method", "scoring_func")
    with engine(target, pair.profile()) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(20), greedy(8)))
        assert_drafts_match(pair, made)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_head(eagle(), vocab_size=300), "vocabulary size is 300, and the target's is 211"),
        (lambda: with_head(draft_model(), vocab_size=300), "(?i)vocab.*300"),
        (lambda: with_head(eagle(), hidden_size=32), "hidden size is 32, and the target's is 64"),
        (lambda: with_head(eagle3(), target_hidden_size=96), "hidden size is 96"),
        (lambda: with_head(eagle(), lambda tensors: tensors.pop("fc.weight")), "lacks tensors for model.fc.weight"),
        (lambda: with_head(eagle3(), lambda tensors: tensors.pop("d2t")), "lacks .*d2t"),
        (lambda: with_head(eagle(), lambda tensors: tensors.update({"fc.weight": torch.ones(3, 3)})), "do not fit"),
        (lambda: Pair(tiny("deepseek_v3"), "", "mtp", {}, None), "(?i)MTP|num_nextn_predict_layers"),
        (lambda: draft_model("llama", "deepseek_v3"), "loads only the prediction layer"),
        (lambda: with_head(eagle(), quantization_config=UNKNOWN_FORMAT), "quark quantisation for the drafter"),
        (lambda: with_head(draft_model(), quantization_config=UNKNOWN_FORMAT), "quark quantisation for the drafter"),
    ],
    ids=[
        *("vocabulary", "draft-vocabulary", "width", "eagle3-width", "missing", "no-map", "shape", "no-mtp", "latent"),
        *("format-of-head", "format-of-model"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(make, message):
    pair = make()
    refused(message, pair.target, pair.profile())
