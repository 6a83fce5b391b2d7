"""With VLLM_BATCH_INVARIANT=1, a request gets the same bits however it is served."""

import pytest

from support.adapters import LORA, adapter
from support.checkpoints import tiny
from support.drafters import PAIRS
from support.engines import engine, greedy, refused
from support.hybrid_drafters import HYBRID_PAIRS
from support.hybrids import HYBRIDS, tiny_hybrid
from support.invariance import Trial
from support.marks import slow
from support.oracle import assert_matches, prompts

FLAGS = {"dtype": "bfloat16", "enable_prefix_caching": True}
# Prompts are whole and eager in the first. In the second they are cut at odd places, and replay from graphs.
PLAIN = {"graph": {"mode": "full_decode_only", "sizes": [1]}}, {"max_num_batched_tokens": 256}
CROWDED = {"graph": {"mode": "full", "sizes": [3, 8], "token_sizes": [37]}}, {"max_num_batched_tokens": 37}


@pytest.fixture(autouse=True)
def _invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")


def checkpoint_of(family):
    return tiny_hybrid(family) if family in HYBRIDS else tiny(family)


def started(model, way, profile=None, **flags):
    return engine(model, {**way[0], **(profile or {})}, **{**FLAGS, **way[1], **flags})


def faults(model, profile=None, *, crowded_profile=None, adapters=(None,), blocks=24, **flags):
    """The requests that differ in each way of serving them, and the statistics of the crowded engine."""
    with started(model, PLAIN, profile, **flags) as e:
        trial = Trial(e, adapters=adapters)
        found = {"batched": trial.differing(e), "scored": trial.scored_differently(e)}
    with started(model, CROWDED, crowded_profile or profile, num_gpu_blocks_override=blocks, **flags) as e:
        found |= {"crowded": trial.differing(e), "again": trial.differing(e)}
        assert trial.cached_tokens > 0
        assert e.stats["graph_replays"] > 0
        return {way: requests for way, requests in found.items() if requests}, e.stats


@pytest.mark.parametrize(
    ("family", "profile", "flags"),
    [
        ("deepseek_v3", {}, {}),
        ("deepseek_v32", {"weights": {"quantize": "int8"}}, {}),
        ("qwen3_moe", {"weights": {"quantize": "int4"}}, {"kv_cache_dtype": "fp8"}),
        ("qwen3_next", {}, {}),
        slow("llama", {"weights": {"quantize": "int8"}, "plugins": {"int8": {"group_size": 16}}}, {}),
        slow("qwen3_moe", {"weights": {"quantize": "int4"}, "plugins": {"int4": {"even_steps": False}}}, {}),
        slow("llama", {}, {"dtype": "float32"}),
        slow("gemma2", {"weights": {"quantize": "fp8"}}, {"blocks": 30}),
        slow("gpt_oss", {}, {"dtype": "float16", "blocks": 30}),
        slow("deepseek_v2_lite", {}, {"kv_cache_dtype": "int8_per_token_head", "dtype": "float32"}),
        slow("glm_dsa", {}, {"dtype": "float32"}),
        slow("kimi_linear", {}, {"blocks": 19}),
        slow("nemotron_h", {}, {"dtype": "float32"}),
        slow("granite4", {}, {}),
        slow("lfm2", {}, {}),
    ],
)
def test_batches_chunks_hits_preemption_graphs_and_scoring(family, profile, flags):
    found, stats = faults(checkpoint_of(family), profile, **flags)
    assert not found
    assert stats["preemptions"] > 0
    assert stats["steady_steps"] > 0 or family in HYBRIDS or family == "gpt_oss"


def test_latents_that_are_expanded_before_they_are_cached(monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    found, stats = faults(tiny("deepseek_v3"))
    assert not found
    assert "mla" not in stats["plugins"]


@pytest.mark.parametrize("name", ["mtp-qwen3_5", slow("mtp-mla"), slow("mtp-sfa"), slow("eagle"), slow("dflash")])
def test_a_proposer_changes_no_bit(name):
    pair = {**PAIRS, **HYBRID_PAIRS}[name]()
    found, stats = faults(pair.target, crowded_profile=pair.profile(), blocks=None)
    assert not found
    assert 0 < stats["accepted"] < stats["drafted"]


@pytest.mark.parametrize("family", [slow("llama"), slow("deepseek_v3")])
def test_adapters(family):
    adapters = None, *(adapter(tiny(family), seed).request() for seed in (1, 2))
    assert not faults(tiny(family), adapters=adapters, **LORA)[0]


@pytest.mark.parametrize("family", ["deepseek_v3", slow("qwen3_next")])
def test_without_the_variable_the_bits_differ(family, monkeypatch):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT")
    with started(checkpoint_of(family), PLAIN) as e:
        assert Trial(e).scored_differently(e)


@pytest.mark.parametrize("family", ["kimi_linear"])  # it has latent attention, recurrent layers and experts
def test_the_results_are_also_right(family):
    model = tiny_hybrid(family)
    with started(model, PLAIN, dtype="float32") as e:
        assert_matches(model, e.generate(prompts(3, 150), greedy(6)))


@pytest.mark.parametrize(
    ("message", "profile", "flags"),
    [
        ("does not support VLLM_BATCH_INVARIANT on this backend", {"backend": "reference"}, {}),
        ('cannot be promised with packing = "never"', {"weights": {"packing": "never"}}, {}),
        ("cannot be promised with --mamba-cache-dtype float16", {}, {"mamba_cache_dtype": "float16"}),
        ("cannot be promised with a pooling model", {}, {"runner": "pooling"}),
    ],
)
def test_what_cannot_be_promised_is_refused(message, profile, flags):
    refused(message, tiny("llama"), profile, **flags)
