"""Experts that are not plain SwiGLU behind a top-k router, against transformers."""

import inspect
from functools import cache

import pytest
from vllm.model_executor.layers.fused_moe import config as moe_settings
from vllm.platforms import current_platform

from support.engines import engine, greedy, load_class_here
from support.families import tiny_checkpoint
from support.marks import slow
from support.online import rounded_beforehand
from support.oracle import assert_matches, prompts
from support.ranks import apart, spread

NEMOTRON_H = {
    "layers_block_type": ["attention", "moe", "mlp", "moe"],
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "sliding_window": None,
}
MODELS = {
    "ungated": ("nemotron_h", NEMOTRON_H),
    "latent": ("nemotron_h", {**NEMOTRON_H, "moe_latent_size": 32}),
    "weighted_input": ("llama4_text", {"attention_chunk_size": 256, "num_experts_per_tok": 1}),
    "weighted_inputs": ("llama4_text", {"attention_chunk_size": 256}),
}
ONE_GRAPH = {"graph": {"sizes": [2], "token_sizes": [64]}}


@cache
def checkpoint_of(name):
    family, changes = MODELS[name]
    return tiny_checkpoint(family, **changes)


@pytest.mark.parametrize("name", [slow("ungated"), "latent", slow("weighted_input"), slow("weighted_inputs")])
@pytest.mark.parametrize("backend", ["cpu", slow("reference")])
def test_a_kind_of_expert(name, backend):
    with engine(checkpoint_of(name), {**ONE_GRAPH, "backend": backend}) as e:
        assert_matches(checkpoint_of(name), e.generate(prompts(5, 75), greedy(4)))
        if backend == "cpu" and MODELS[name][0] == "nemotron_h":
            assert e.stats["graph_replays"] > 0 == e.stats["graph_callbacks"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ungated", "latent"])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantised_experts(name, format, monkeypatch):
    monkeypatch.setattr("support.online.KEPT", ("mixer.gate.", "router"))
    monkeypatch.setattr("support.online.TABLES", ("embeddings", "lm_head"))
    checkpoint = tiny_checkpoint(MODELS[name][0], **MODELS[name][1], intermediate_size=96)
    with engine(checkpoint, {**ONE_GRAPH, "weights": {"quantize": format}}) as e:
        assert_matches(rounded_beforehand(checkpoint, format), e.generate(prompts(5, 75), greedy(4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latent", "weighted_inputs"])
@pytest.mark.parametrize(
    "sizes",
    [{"tp": 2}, {"tp": 2, "ep": True}, {"dp": 2, "ep": True}, {"tp": 2, "dp": 2, "ep": True}],
    ids=["tp", "tp-ep", "dp-ep", "tp-dp-ep"],
)
@apart
def test_on_several_ranks(name, sizes):
    with spread(checkpoint_of(name), ONE_GRAPH, sizes) as e:
        assert_matches(checkpoint_of(name), e.generate(prompts(5, 75), greedy(4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"hidden_act": "gelu"}),
        ("qwen2_moe", {"hidden_act": "gelu_pytorch_tanh"}),
        ("minimax_m3_vl_text", {"swiglu_limit": 0.5}),
    ],
)
def test_an_activation_in_transformers_code(family, changes):
    load_class_here("TransformersMoEForCausalLM")
    checkpoint = tiny_checkpoint(family, num_hidden_layers=2, **changes)
    with engine(checkpoint, ONE_GRAPH, model_impl="transformers") as e:
        assert_matches(checkpoint, e.generate(prompts(5, 75), greedy(4)))


def test_vllm_allows_ungated_experts_by_platform():
    assert "current_platform.is_xpu()" in inspect.getsource(moe_settings.FusedMoEConfig.__post_init__)
    assert inspect.getsource(moe_settings).count("is_xpu()") == 1
    assert moe_settings.current_platform is current_platform  # also after the engines above
