"""Ranks divide quantised weights and 8-bit caches, and the results stay the same."""

import pytest

from support.checkpoints import tiny
from support.compressed import compressed
from support.drafters import served
from support.marks import slow
from support.oracle import assert_matches, assert_rounds_like, prompts
from support.quantized import WHOLE_GROUPS, gpt_oss_mxfp4, quantized
from support.ranks import apart, spread
from support.rounded_cache import with_rounded_cache
from support.written import NAMES, fixture, reference

TP, EP = {"tp": 2}, {"tp": 2, "ep": True}
FEW_GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
# In the first three, a rank's share of a layer ends within a block or a group.
MADE = {
    "block_fp8": lambda: quantized(tiny("deepseek_v3", moe_intermediate_size=48), "block_fp8"),
    "w4a16": lambda: compressed(tiny("deepseek_v32", **WHOLE_GROUPS), "w4a16", plain=("embed_tokens",)),
    "mxfp4": lambda: compressed(tiny("qwen3_moe"), "mxfp4"),
    "nvfp4": lambda: compressed(tiny("qwen3_moe"), "nvfp4"),
    "w8a8": lambda: quantized(tiny("deepseek_v3"), "w8a8"),
    "gpt_oss": gpt_oss_mxfp4,
}
READABLE = [name for name in NAMES if name != "gptq_llama_act_order"]
USUAL = [("block_fp8", TP), ("w4a16", TP), ("modelslim_deepseek", EP), ("modelslim_qwen3_flatquant", TP)]
ALL = [
    (name, sizes) for name in (*MADE, *READABLE) for sizes in (TP, EP) if sizes == TP or name in MADE or "moe" in name
]
# With four ranks, gpt-oss's experts have no group left for the last two.
ALL += [("modelslim_deepseek", {"pp": 2}), ("gpt_oss", {"tp": 2, "pcp": 2}), ("gpt_oss", {"pcp": 2, "dcp": 2})]


@pytest.mark.parametrize(("name", "sizes"), [*USUAL, *(slow(*case) for case in ALL if case not in USUAL)], ids=str)
@apart
def test_a_quantised_checkpoint(name, sizes):
    stored, oracle = MADE[name]() if name in MADE else (fixture(name), reference(name))
    with spread(stored, FEW_GRAPHS, sizes) as e:
        outputs = e.generate(prompts(3, 80))
    if name.endswith(("_fak", "_smooth", "_cache")):
        assert_rounds_like(oracle, reference(name, rounds_cache=False), outputs)
    else:
        assert_matches(oracle, outputs)


@apart
def test_quantising_while_loading_gives_every_layout_the_same_weights():
    results = []
    for sizes in ({}, TP):
        with spread(tiny("deepseek_v3"), {**FEW_GRAPHS, "weights": {"quantize": "int4"}}, sizes) as e:
            results.append([output.outputs[0].cumulative_logprob for output in e.generate(prompts(3, 80))])
    assert results[1] == pytest.approx(results[0], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [
        ("mtp-sfa", "int8_per_token_head", {"tp": 2, "dcp": 2}),
        slow("llama_mqa", "fp8", {"tp": 2, "dcp": 2}),
        slow("mtp-mla", "fp8", {"tp": 2, "dcp": 2}),
        slow("mtp-mla", "int8_per_token_head", {"pcp": 2, "dcp": 2}),
        slow("gemma2", "int8_per_token_head", {"pcp": 2}),
        slow("eagle", "fp8", {"pp": 2}),
    ],
    ids=str,
)
@apart
def test_an_8_bit_cache(name, kind, sizes):
    pair, profile = served(name)
    with spread(pair.target, profile, sizes, kv_cache_dtype=kind) as e:
        outputs = e.generate(prompts(1, 17, 100)) + e.generate(prompts(1, 17, 100)[2:])
    assert outputs[-1].num_cached_tokens > 0
    assert_rounds_like(with_rounded_cache(pair.oracle, kind), pair.oracle, outputs)


@apart
def test_each_rank_takes_its_own_rows_of_a_mapped_table():
    model = tiny("llama", vocab_size=256)  # it needs no padding
    with spread(model, FEW_GRAPHS, TP) as e:
        assert_matches(model, e.generate(prompts(3, 80)))
