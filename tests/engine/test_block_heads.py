"""DFlash and DSpark heads. test_drafts.py has them in each graph mode too."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from released.install import released_example
from support.block_heads import MASK_TOKEN
from support.checkpoints import tiny
from support.drafters import HOT, Pair, assert_drafts_match, dflash, dspark, record_drafts, with_head
from support.engines import engine, greedy, load_class_here, refused
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.quantized import rewritten

FIXTURES = Path(__file__).parents[1] / "fixtures" / "heads"


def assert_drafts_right(pair, tokens=3, **flags):
    with engine(pair.target, pair.profile(tokens), **flags) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(1, 70), greedy(4)))
        assert_drafts_match(pair, made)
        e.generate(prompts(3, 33), greedy(16, **HOT))
        assert {len(drafts) for _, drafts in made} == {tokens}
        assert_drafts_match(pair, made, **HOT)
        stats = e.stats
    assert stats["drafted"] > stats["accepted"] > 0
    assert stats["draft_graph_replays"] > 0
    return stats


@pytest.mark.parametrize(
    "settings",
    [{"from_anchor": True, "reduced": True}, {"causal": True}, {"window": 20}, {"window": 20, "causal": False}],
    ids=str,
)
def test_layouts_and_masks_of_a_block(settings):
    assert_drafts_right(dflash(**settings))


def test_dspark_with_the_whole_vocabulary_and_an_anchor_that_predicts_nothing():
    assert_drafts_right(dspark(from_anchor=False, reduced=False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: tiny_hybrid("qwen3_5"),
        lambda: tiny("gpt_oss", num_hidden_layers=4),
        slow(lambda: tiny("deepseek_v32", num_hidden_layers=3)),
        slow(lambda: tiny("qwen3_moe", num_hidden_layers=3)),
    ],
    ids=["gqa", "recurrent", "sinks", "sfa", "experts"],
)
def test_sixteen_drafts_take_one_pass_beside_that_for_the_context(make):
    stats = assert_drafts_right(dflash(make(), tokens=16), 16)
    assert stats["drafted_by_position"][15] > 0
    assert stats["draft_graph_replays"] + sum(stats["draft_eager_steps"].values()) <= 2 * stats["steps"]


@pytest.mark.parametrize("name", ["dflash", "dspark", "eagle3"])
def test_a_head_that_speculators_wrote_drafts_what_its_own_model_does(name):
    expected = json.loads((FIXTURES / "drafts.json").read_text())[name]
    pair = Pair(str(FIXTURES / "target"), None, name, {"model": str(FIXTURES / name)}, None)
    with engine(pair.target, pair.profile(len(expected[0]["drafts"]))) as e:
        made = record_drafts(e)
        e.generate([each["history"][:-1] for each in expected], greedy(1))
    assert sorted(made) == sorted((each["history"], each["drafts"]) for each in expected)


def test_a_block_that_would_pass_the_end_of_the_context_gives_no_drafts():
    pair = dflash()
    with engine(pair.target, pair.profile(), max_model_len=64, async_scheduling=False) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(50, 62, 63), greedy(30)))
        assert 58 <= max(len(history) for history, drafts in made if drafts) <= 61
        assert_drafts_match(pair, made)


def test_under_load_a_head_only_keeps_its_context_and_later_drafts_from_it():
    pair, inputs = dflash(), prompts(20, *[3] * 23)
    limits = {"max_num_seqs": 24, "max_num_batched_tokens": 164}
    with engine(pair.target, pair.profile(adaptive=True, graph={"sizes": [2, 24]}), **limits) as e:
        made = record_drafts(e)
        e.generate(inputs, greedy(10))
        assert (made, e.stats["draft_graph_replays"]) == ([], e.stats["steps"])
        e.generate(inputs, [greedy(60, **HOT), *[greedy(20)] * 23])
        assert_drafts_match(pair, [(history, drafts) for history, drafts in made if len(history) > 50], **HOT)


def test_a_head_keeps_no_second_copy_of_its_weights():
    with engine(dflash().target, dflash().profile()) as e:
        decoder = e.worker.get_draft_model().model
    copies = [
        name for name, value in vars(decoder).items() if isinstance(value, torch.Tensor) and 64 in value.shape[1:]
    ]
    assert copies == []


def test_a_separate_mask_embedding_is_used():
    pair = dflash()
    keys = json.loads(Path(pair.options["model"], "config.json").read_text())["dflash_config"]
    folder = rewritten(pair.options["model"], dflash_config=keys | {"mask_token_id": 0})  # no prompt has that token
    table = load_file(f"{pair.target}/model.safetensors")["model.embed_tokens.weight"]
    torch.save({"mask_token_id": 0, "embedding": table[MASK_TOKEN]}, f"{folder}/mask_embedding.pt")
    assert_drafts_right(Pair(pair.target, pair.oracle, "dflash", {"model": folder}, pair.next_logits))


def test_dspark_with_one_candidate_ignores_its_bias():
    pair = dspark()
    with engine(
        pair.target, pair.profile(), speculative_config={"dspark_draft_topk": 1, "parallel_drafting": True}
    ) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 20), greedy(6))
    assert_drafts_match(dflash(from_anchor=True, reduced=True, markov_rank=8, biased=False), list(made))
    with pytest.raises(AssertionError, match=r"draft . after"):
        assert_drafts_match(pair, made)


def with_settings(pair, **changes):
    saved = json.loads(Path(pair.options["model"], "config.json").read_text())
    return with_head(pair, dflash_config=saved["dflash_config"] | changes)


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: dflash(tiny("gpt2")), {}, "GPT2LMHeadModel"),
        (lambda: with_settings(dflash(), mask_token_id=None), {}, "needs a mask_token_id below 211"),
        (lambda: with_settings(dflash(), target_layer_ids=[0, 9]), {}, r"after \[1, 10\] layers, but the target has 3"),
        (lambda: with_settings(dflash(), attention_sink_bias=True), {}, "sink"),
        (lambda: with_head(dflash(), target_hidden_size=96), {}, "hidden size is 96"),
        (lambda: with_head(dflash(), lambda tensors: tensors.pop("fc.weight")), {}, "lacks tensors for model.fc"),
        (lambda: with_head(dflash(), dtype="bfloat16"), {"dtype": "float16"}, "pass --dtype bfloat16"),
        (lambda: with_head(dflash(), architectures=["DFlash2DraftModel"]), {}, "does not support DFlash2DraftModel"),
        (lambda: with_head(dspark(), markov_head_type="rnn"), {}, "markov_head_type = 'rnn'"),
    ],
    ids=["target", "mask", "layers", "sinks", "width", "missing", "float16", "dflash2", "markov"],
)
def test_a_head_that_does_not_fit_is_refused(make, flags, message):
    pair = make()
    load_class_here("DFlash2DraftModel")
    refused(message, pair.target, pair.profile(), **flags)


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_bfloat16_head_that_speculators_wrote_is_refused_in_float16(name):
    pair = Pair(str(FIXTURES / "target"), None, name, {"model": str(FIXTURES / name)}, None)
    refused("pass --dtype bfloat16", pair.target, pair.profile(), dtype="float16")


def test_more_than_sixteen_drafts_are_refused():
    refused("must be <= 16: 17", dflash().target, dflash().profile(17))


def test_an_attention_plugin_that_knows_no_block_heads_is_refused():
    profile = dflash().profile()
    profile["strategies"]["attention"] = ["metered_gqa"]
    with released_example():
        refused("given_context, non_causal, which MeteredGQA does not support", dflash().target, profile)
