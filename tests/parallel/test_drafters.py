"""Drafts that are accepted, where ranks differ in what they run or hold."""

import pytest
from attrs import evolve
from vllm.model_executor.layers.attention import Attention

from support.checkpoints import tiny
from support.drafters import HOT, PAIRS, assert_drafts_match, draft_model, record_drafts, recorded_drafts
from support.engines import greedy
from support.marks import slow
from support.oracle import assert_matches, logits_of, prompts
from support.ranks import apart, spread

REPLICAS = {"dp": 2, "ep": True}


@pytest.mark.parametrize(
    "name", ["mtp-3-layers", "dspark-for-mla", slow("mtp-mla"), slow("mtp-shared-index"), slow("eagle-for-mla")]
)
@apart
def test_replicas_accept_drafts_of_their_own(name):
    """One is idle at first. Later their requests end at different times, and one is still in a prompt."""
    pair, inputs = PAIRS[name](), prompts(9, 130, 4, 21)
    params = [greedy(count, **HOT) for count in (30, 6, 12, 20)]
    with spread(pair.target, pair.profile(), REPLICAS) as e:
        record_drafts(e)
        alone = e.generate(inputs[:1], params[0], replicas=[1])
        together = e.generate(inputs, params)
        assert_drafts_match(pair, recorded_drafts(e), **HOT, every=2)
        assert all(own["drafted"] > own["accepted"] > 0 for own in e.on_ranks("runner_stats"))
    with spread(pair.target) as plain:
        expected = plain.tokens(inputs, params)
    assert [list(output.outputs[0].token_ids) for output in alone + together] == expected[:1] + expected


def _repeat_the_first_pass(worker):
    """As a third party's proposer might, on one replica only."""
    first = worker.selection.proposer.drafter
    if worker.selection.ranks.data.rank == 0:
        first.run = lambda batch, run=first.run: run(batch) and run(batch)


@apart
def test_replicas_that_want_different_passes_take_turns():
    pair = PAIRS["mtp-shared-index"]()  # its passes use the experts of both
    with spread(pair.target, pair.profile(), REPLICAS) as e:
        record_drafts(e)
        e.on_ranks(_repeat_the_first_pass)
        e.generate(prompts(9, 20), greedy(12, **HOT))
        assert_drafts_match(pair, recorded_drafts(e), **HOT)


def _draft_heads(worker):
    model = worker.get_draft_model()  # only the last pipeline stage has one
    return model and {layer.num_heads for layer in model.modules() if isinstance(layer, Attention)}


def three_heads():
    small = tiny("llama", seed=4, hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
    return evolve(draft_model(), options={"model": small}, next_logits=lambda a, b: logits_of(small, a + b)[-1])


@pytest.mark.parametrize(
    ("make", "heads", "sizes"),
    [
        (PAIRS["eagle"], 4, {"tp": 2}),
        (three_heads, 3, {"tp": 2}),
        slow(PAIRS["eagle3"], 4, {"tp": 2, "pp": 2}),
        slow(PAIRS["dspark-for-mla"], 4, {"tp": 2, "dcp": 2}),
        slow(PAIRS["eagle-for-mla"], 4, {"tp": 2, "dcp": 2}),
    ],
    ids=["eagle", "indivisible", "eagle3-pp", "dspark-dcp", "eagle-dcp"],
)
@apart
def test_a_drafter_that_is_whole_on_each_tensor_rank(make, heads, sizes):
    pair = make()
    with spread(pair.target, pair.profile(), sizes, speculative_config={"draft_tensor_parallel_size": 1}) as e:
        record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(5, 70), greedy(4)))
        assert_drafts_match(pair, recorded_drafts(e))
        record_drafts(e)
        e.generate(prompts(3, 20), greedy(12, **HOT))
        assert_drafts_match(pair, recorded_drafts(e), **HOT)
        assert e.on_ranks(_draft_heads)[-2:] == [{heads}] * 2
        assert e.on_ranks("runner_stats")[-1]["accepted"] > 0


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"pp": 2}), slow({"pcp": 2})], ids=str)
@apart
def test_salts_reach_workers_in_other_processes(sizes):
    profile, [prompt] = {"strategies": {"proposer": "suffix"}, "plugins": {"suffix": {"adaptive": False}}}, prompts(30)
    with spread(tiny("llama"), profile, sizes) as e:
        accepted = []
        for salt in "aba":
            e.generate([{"prompt_token_ids": prompt, "cache_salt": salt}], greedy(40, temperature=2.0, seed=1))
            accepted.append(e.on_ranks("runner_stats")[-1]["accepted"])
    assert accepted[1] < 5
    assert accepted[2] > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
@apart
def test_each_rank_quantises_its_share_of_the_drafters_output_layer(kind):
    pair = PAIRS["mtp-mla"]()
    with spread(pair.target, pair.profile(), {"tp": 2}, speculative_config={"draft_lm_head_quantization": kind}) as e:
        record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(5, 20), greedy(8)))
        assert_drafts_match(pair, recorded_drafts(e), tolerance={"fp8": 0.3, "nvfp4": 1.0}[kind])


@pytest.mark.parametrize("sizes", [REPLICAS, slow({"pcp": 2, "dcp": 2}), slow({"tp": 2})], ids=str)
@apart
def test_a_head_that_idles_under_load_drafts_rightly_afterwards(sizes):
    """One replica is loaded, and the other drafts all along."""
    pair, inputs = PAIRS["eagle-for-mla"](), prompts(20, *[3] * 23, 9)
    profile, limits = pair.profile(adaptive=True, graph={"sizes": [2, 25]}), {"max_num_seqs": 25}
    where = {"replicas": [0] * 24 + [1]} if "dp" in sizes else {}
    with spread(pair.target, profile, sizes, max_num_batched_tokens=164, **limits) as e:
        record_drafts(e)
        e.generate(inputs, [greedy(count, **HOT) for count in (70, *[20] * 23, 60)], **where)
        made = [(history, drafts) for history, drafts in recorded_drafts(e) if history[:20] == inputs[0]]
    assert not any(30 < len(history) < 36 for history, _ in made)
    assert_drafts_match(pair, made, **HOT)
