"""An 8-bit KV cache gives the results of transformers with a cache that rounds."""

import pytest
import torch

from support.checkpoints import tiny
from support.drafters import served
from support.engines import SAMPLER_STEPS, engine, greedy, refused
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import assert_matches, assert_rounds_like, prompts
from support.quantized import quantized, rewritten, without_keys
from support.rounded_cache import ROUNDINGS, with_rounded_cache
from support.transfers import connector, decode_profile

USUAL = [("llama", "fp8"), ("gemma2", "int8_per_token_head"), ("mtp-mla", "fp8"), ("mtp-sfa", "int8_per_token_head")]
OTHERS = [(name, kind) for name in ("llama", "gemma2", "eagle", "mtp-mla", "mtp-sfa") for kind in ROUNDINGS]
INT8 = {"kv_cache_dtype": "int8_per_token_head"}


@pytest.mark.parametrize(("name", "kind"), [*USUAL, *(slow(*case) for case in OTHERS if case not in USUAL)])
def test_with_chunks_prefix_hits_and_drafts(name, kind):
    pair, profile = served(name)
    with engine(pair.target, profile, kv_cache_dtype=kind) as e:
        first, again = e.generate(prompts(3, 20, 90)), e.generate(prompts(3, 20, 90)[2:])
        stats = e.stats
    for outputs in (first, again):
        assert_rounds_like(with_rounded_cache(pair.oracle, kind), pair.oracle, outputs)
    assert again[0].num_cached_tokens > 0
    assert stats["graph_replays"] > 0
    assert set(stats["portable_operations"]) <= SAMPLER_STEPS
    assert bool(stats["drafted"]) == bool(pair.proposer)


@pytest.mark.parametrize(("name", "kind"), [("mtp-mla", "fp8"), slow("mtp-sfa", "int8_per_token_head")])
def test_with_accepted_drafts(name, kind):
    """The shared noise makes a random drafter agree with its target."""
    pair, profile = served(name)
    with engine(pair.target, profile, kv_cache_dtype=kind) as e:
        outputs = e.generate(prompts(3, 20), greedy(30, temperature=2.0, seed=11))
        assert e.stats["drafted"] > e.stats["accepted"] > 0
    assert_rounds_like(with_rounded_cache(pair.oracle, kind), pair.oracle, outputs)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_prompt_in_one_chunk_attends_to_rounded_keys_too(family):
    """The first token reads nothing from an earlier step. For mla, a prompt this long is expanded."""
    with engine(tiny(family), {"graph": {"mode": "none"}}, max_num_batched_tokens=256, **INT8) as e:
        outputs = [e.generate([prompt], greedy(1, logprobs=20))[0] for prompt in prompts(9, 60, 200)]
    assert_rounds_like(with_rounded_cache(tiny(family), INT8["kv_cache_dtype"]), tiny(family), outputs)


def test_skipped_layers_keep_the_models_type():
    with engine(tiny("deepseek_v3"), kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=["0"]) as e:
        outputs = e.generate(prompts(3, 70))
    oracles = (with_rounded_cache(tiny("deepseek_v3"), "fp8", skipped) for skipped in ((0,), ()))
    assert_rounds_like(*oracles, outputs)


@pytest.mark.parametrize("name", ["llama", "mtp-sfa"])
def test_a_transfer_carries_the_scales(name, tmp_path):
    (pair, profile), inputs = served(name), prompts(33, 49)
    with engine(pair.target, profile, kv_transfer_config=connector(tmp_path, "kv_producer"), **INT8) as e:
        for prompt in inputs:
            e.generate([prompt], greedy(1))
    receiver = connector(tmp_path, "kv_consumer")
    with engine(pair.target, decode_profile(profile), kv_transfer_config=receiver, **INT8) as e:
        outputs = e.generate(inputs)
    assert [output.num_cached_tokens for output in outputs] == [32, 48]
    assert_rounds_like(with_rounded_cache(pair.oracle, INT8["kv_cache_dtype"]), pair.oracle, outputs)


REAL_SIZES = {
    "llama": {"head_dim": 64},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "deepseek_v32": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
}


@pytest.mark.parametrize("family", REAL_SIZES)
def test_the_same_memory_holds_nearly_twice_the_tokens(family):
    def blocks(kind):
        flags = {"dtype": "bfloat16", "kv_cache_memory_bytes": 8 << 20, "kv_cache_dtype": kind}
        with engine(tiny(family, **REAL_SIZES[family]), {"graph": {"mode": "none"}}, **flags) as e:
            return e.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks

    assert min(blocks("int8_per_token_head"), blocks("fp8")) >= 1.8 * blocks("auto")


def _with_scales(**scales):
    named = {f"model.layers.{layer}.self_attn.{name}": scale for layer in (0, 1) for name, scale in scales.items()}
    stored = quantized(tiny("llama"), "fp8_by_tensor")[0]
    return rewritten(stored, lambda tensors: tensors.update({key: torch.tensor(value) for key, value in named.items()}))


def test_an_fp8_checkpoints_scales_are_used_on_request(monkeypatch):
    monkeypatch.setitem(ROUNDINGS, "scaled", lambda x: ROUNDINGS["fp8"](x / 0.03) * 0.03)
    restored = quantized(tiny("llama"), "fp8_by_tensor")[1]
    with engine(_with_scales(k_scale=0.03, v_scale=0.03), kv_cache_dtype="fp8") as e:
        outputs = e.generate(prompts(3, 70))
    assert_rounds_like(with_rounded_cache(restored, "scaled"), with_rounded_cache(restored, "fp8"), outputs)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 0.03}, r"lacks v_scale for model.layers.0"),
        ({"k_scale": 0.0, "v_scale": 1.0}, "the k_scale of .* must be positive"),
        ({"k_scale": [1.0] * 3, "v_scale": 1.0}, r"the k_scale of .* has the shape \[3\]"),
    ],
)
def test_bad_scales_are_named(scales, message):
    refused(message, _with_scales(**scales), kv_cache_dtype="fp8")


def test_a_drafter_has_its_scales_beside_a_target_without_kv_heads():
    target = without_keys(tiny_hybrid("mamba2"), "num_attention_heads", "num_key_value_heads")  # as Mamba2 is published
    draft = _with_scales(k_scale=0.03, v_scale=0.03)
    profile = {"strategies": {"proposer": "draft_model"}, "plugins": {"draft_model": {"model": draft}}}
    with engine(target, profile, kv_cache_dtype="fp8") as e:
        assert_matches(target, e.generate(prompts(3, 20)))
        assert e.stats["drafted"] > 0


def test_another_type_is_refused_by_name():
    refused("a KV cache in fp8_e5m2", tiny("llama"), kv_cache_dtype="fp8_e5m2")
