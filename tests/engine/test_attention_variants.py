"""Chunked attention, ALiBi, shared KV and heads of two sizes, against transformers."""

from functools import cache

import pytest

from runner_plugins.attention.gqa import GQALayer
from runner_strategies import Backend
from support.engines import engine, greedy, load_class_here, refused
from support.families import tiny_checkpoint
from support.marks import slow
from support.oracle import assert_matches, assert_rounds_like, prompts
from support.ranks import apart, spread
from support.rounded_cache import with_rounded_cache
from support.transfers import connector, decode_profile

LLAMA_4 = {"attention_chunk_size": 32, "floor_scale": 8, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
GEMMA_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 = {**GEMMA_LAYERS, "enable_moe_block": True, "num_experts": 8}
MODELS = {
    "llama4": ("llama4_text", LLAMA_4),
    "llama4_in_transformers": ("llama4_text", LLAMA_4),
    "gemma4": ("gemma4_text", {**GEMMA_4, "num_kv_shared_layers": 2}),
    "gemma4_unshared": ("gemma4_text", {**GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma3n": (
        "gemma3n_text",
        {**GEMMA_LAYERS, "num_kv_shared_layers": 2, "laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "bloom": ("bloom", {"n_head": 8}),
    "falcon": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
}
MAIN = ["llama4", "gemma4", "bloom"]
LENGTHS = 3, 29, 100  # the second reaches a new chunk while it decodes, and the third takes two steps
GRAPHS = {"graph": {"sizes": [4], "token_sizes": [64]}}
DRAFTS = {"strategies": {"proposer": "ngram"}, "graph": {"sizes": [4], "token_sizes": [64]}}


@cache
def checkpoint_of(name):
    family, changes = MODELS[name]
    return tiny_checkpoint(family, **changes)


def flags_for(name):
    if not name.endswith("_in_transformers"):
        return {}
    load_class_here("TransformersMoEForCausalLM")
    return {"model_impl": "transformers"}


def generate_twice(e):
    """The last request repeats a prompt, and takes most of it from the prefix cache."""
    outputs = e.generate(prompts(*LENGTHS), greedy(6)) + e.generate(prompts(*LENGTHS)[2:], greedy(6))
    assert outputs[-1].num_cached_tokens > 0
    return outputs


@pytest.mark.parametrize("name", [name if name in MAIN else slow(name) for name in MODELS])
@pytest.mark.parametrize("backend", ["cpu", slow("reference")])
def test_against_transformers(name, backend):
    with engine(checkpoint_of(name), {**GRAPHS, "backend": backend}, **flags_for(name)) as e:
        assert_matches(checkpoint_of(name), generate_twice(e))
        assert e.stats["graph_replays"] > 0
        portable = e.worker.selection.backend.portable_operations
    assert backend == "reference" or not portable & {Backend.paged_attention, Backend.route, Backend.custom_experts}


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("mode", ["full", "piecewise", "none"])
def test_with_drafts(name, mode):
    profile = {**DRAFTS, "graph": {**DRAFTS["graph"], "mode": mode}}
    inputs = [prompt * 3 for prompt in prompts(9, 20, vocab=8)]
    with engine(checkpoint_of(name), profile) as e:
        assert_matches(checkpoint_of(name), e.generate(inputs, greedy(40)))
        assert e.stats["drafted"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama4", "gemma4"])
def test_with_one_cache_group(name):
    with engine(checkpoint_of(name), GRAPHS, disable_hybrid_kv_cache_manager=True) as e:
        assert_matches(checkpoint_of(name), generate_twice(e))


@pytest.mark.slow
def test_shared_layers_take_no_cache():
    with engine(checkpoint_of("gemma4"), "eager") as e:
        groups = e.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    assert sum(len(group.layer_names) for group in groups) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("kind", ["fp8", "int8_per_token_head"])
def test_with_an_8_bit_cache(name, kind):
    checkpoint = checkpoint_of(name)
    with engine(checkpoint, GRAPHS, kv_cache_dtype=kind) as e:
        assert_rounds_like(with_rounded_cache(checkpoint, kind), checkpoint, generate_twice(e))


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_after_a_transfer(name, tmp_path):
    checkpoint, inputs = checkpoint_of(name), prompts(33, 49)
    with engine(checkpoint, GRAPHS, kv_transfer_config=connector(tmp_path, "kv_producer")) as e:
        for prompt in inputs:
            e.generate([prompt], greedy(1))
    profile = decode_profile({**GRAPHS, "strategies": {}})
    with engine(checkpoint, profile, kv_transfer_config=connector(tmp_path, "kv_consumer")) as e:
        assert_matches(checkpoint, outputs := e.generate(inputs))
    assert [output.num_cached_tokens for output in outputs] == [32, 48]


LAYOUTS = [
    *((name, sizes) for name in MAIN for sizes in ({"tp": 2}, {"pcp": 2, "dcp": 2})),
    *((name, {"pp": 2}) for name in ("llama4", "gemma4_unshared", "bloom", "llama4_in_transformers")),
    ("llama4", {"tp": 4, "dcp": 2, "ep": True}),
    ("llama4_in_transformers", {"tp": 2}),
    ("llama4_in_transformers", {"pcp": 2, "dcp": 2}),
    ("gemma4", {"dp": 2, "ep": True}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sizes"), LAYOUTS, ids=str)
@apart
def test_on_several_ranks(name, sizes):
    caching = not (name == "llama4" and "dcp" in sizes)
    with spread(checkpoint_of(name), GRAPHS, sizes, enable_prefix_caching=caching, **flags_for(name)) as e:
        assert_matches(checkpoint_of(name), e.generate(prompts(*LENGTHS), greedy(6)))


@pytest.mark.slow
@apart
def test_chunks_beside_a_sharded_cache_are_refused_with_prefix_caching():
    refusal = pytest.raises(RuntimeError, match="pass --no-enable-prefix-caching")
    with refusal, spread(checkpoint_of("llama4"), GRAPHS, {"pcp": 2, "dcp": 2}):
        pass


@pytest.mark.slow
@apart
def test_a_pipeline_cannot_part_layers_that_share_a_cache():
    refusal = pytest.raises(RuntimeError, match="share a KV cache across pipeline stages")
    with refusal, spread(checkpoint_of("gemma4"), GRAPHS, {"pp": 2}):
        pass


@pytest.mark.parametrize(
    ("name", "extension"), [slow("llama4", "chunk"), slow("gemma4", "shared_kv"), ("bloom", "alibi")]
)
def test_a_layer_that_does_not_know_an_extension_is_refused(name, extension, monkeypatch):
    monkeypatch.delattr(GQALayer, "honours")
    refused(f"uses {extension}, which GQA does not support", checkpoint_of(name), "eager")
