"""Each key of a config.json has the effect that transformers gives it, or is refused by name."""

from types import SimpleNamespace

import pytest
from transformers import DeepseekV4Config
from vllm.model_executor.models import ModelRegistry

from runner_core.bridge.model import classes as model_classes
from support import engines
from support.checkpoints import new_folder, tiny
from support.drafters import Pair, assert_drafts_match, mtp, record_drafts
from support.engines import engine, greedy, load_class_here, refused
from support.families import LONGROPE, ROPES, tiny_checkpoint
from support.oracle import assert_matches, logits_of, prompts

EAGER, ONE_GRAPH = {"graph": {"mode": "none"}}, {"graph": {"sizes": [2]}}
MIXED = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True}
DENSE_LLAMA_4 = {"interleave_moe_layer_step": 3, "no_rope_layers": [1, 0], "attention_chunk_size": 128}


def two_layers(family, **changes):
    return tiny_checkpoint(family, **{"num_hidden_layers": 2, **changes})


def rope(name):
    return {"rope_parameters": {"rope_theta": 100.0, **ROPES[name]}}


def assert_runs_rightly(checkpoint, profile=EAGER, **flags):
    """The prompts reach beyond every window, and the longer one spans two chunks. Returns the runner's stats."""
    with engine(checkpoint, profile, **{"max_model_len": 128, **flags}) as e:
        assert_matches(checkpoint, e.generate(prompts(19, 75), greedy(4)))
        return e.stats


@pytest.fixture
def any_architecture(monkeypatch):
    """Lets an engine start on a family that vLLM's registry lacks, or with --model-impl transformers."""
    load_class_here("TransformersForCausalLM", "TransformersMoEForCausalLM")
    monkeypatch.setattr(engines, "load_class_here", lambda *_: None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", MIXED),
        ("qwen2", {"attention_bias": True, "mlp_bias": True, "logit_scale": 0.5}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"tie_word_embeddings": True}),
        ("glm_moe_dsa", {}),
    ],
)
def test_vllms_class_is_corrected_and_keeps_its_graphs_free_of_callbacks(family, changes):
    stats = assert_runs_rightly(two_layers(family, **changes), ONE_GRAPH)
    assert stats["graph_replays"] > 0
    assert stats["graph_callbacks"] == 0


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("mistral", rope("partial")),
        ("qwen3", {"attention_bias": True}),
        ("ministral3", {"rope_parameters": {**ROPES["yarn"], "llama_4_scaling_beta": 0.5}}),
        ("llama4_text", {**DENSE_LLAMA_4, "interleave_moe_layer_step": 1, "moe_layers": []}),
        ("llama4_text", {**DENSE_LLAMA_4, "attention_chunk_size": 16, "layer_types": ["chunked_attention"] * 2}),
        ("phimoe", {}),  # its head has a bias, and its router is a function of its own
        ("gemma4_text", {}),  # vLLM sets --attention-backend for it
    ],
)
def test_a_key_that_vllms_class_ignores_is_honoured(family, changes):
    assert_runs_rightly(two_layers(family, **changes))


@pytest.mark.parametrize("family", ["qwen2_moe", "hunyuan_v1_moe"], ids=["vllm-routes", "transformers-routes"])
def test_experts_run_through_the_transformers_backend(family):
    assert assert_runs_rightly(two_layers(family), ONE_GRAPH)["graph_replays"] > 0


@pytest.mark.parametrize(
    ("family", "changes", "flags", "message"),
    [
        ("mixtral", {"hidden_act": "relu"}, {}, "cannot run the experts.*hidden_act=relu"),
        ("deepseek_v3", {"rope_interleave": False}, {}, "rope_interleave=False"),
        ("deepseek_v3", rope("llama3"), {}, "rope_type=llama3"),
        ("gpt2", {"scale_attn_weights": False}, {}, "scale_attn_weights=False"),
        ("qwen3", {"attention_bias": True}, {"model_impl": "vllm"}, "attention_bias=True; drop --model-impl"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("llama", rope("dynamic"), {"max_model_len": 513}, "rope_type=dynamic .* --max-model-len to 512"),
        ("llama", {"rope_parameters": LONGROPE}, {}, "rope_type=longrope .* --max-model-len to 128"),
        (
            "ernie4_5_moe",
            {"rope_parameters": LONGROPE},
            {"max_model_len": 128},
            "load Ernie4_5_MoeForCausalLM.*LongRoPE",
        ),
        ("gemma4_text", {}, {"attention_backend": "FLASHINFER"}, "--attention-backend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_honoured_is_named(family, changes, flags, message):
    refused(message, two_layers(family, **changes), **flags)


@pytest.mark.usefixtures("any_architecture")
@pytest.mark.parametrize(
    ("family", "message"),
    [("doge", "its own attention_mask"), ("jetmoe", "other KV heads")],
)
def test_what_the_transformers_backend_would_drop_is_named(family, message):
    refused(message, two_layers(family), EAGER)


def test_longrope_runs_beyond_the_trained_length_with_one_set_of_factors():
    settings = {**LONGROPE, "short_factor": LONGROPE["long_factor"], "original_max_position_embeddings": 32}
    assert_runs_rightly(two_layers("llama", rope_parameters=settings))


def test_the_classes_chosen_on_cuda_use_our_latent_attention(monkeypatch):
    monkeypatch.setattr(model_classes, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    pair = mtp("deepseek_v32")
    with engine(pair.target, pair.profile(**EAGER)) as e:
        assert_matches(pair.oracle, e.generate(prompts(30), greedy(4)))
    assert "runner_core.deepseek_mtp.DeepSeekMTP" in ModelRegistry.get_supported_archs()


def test_deepseek_v4_is_refused_by_name():
    DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"]).save_pretrained(folder := new_folder())
    refused("does not support DeepSeek V4", str(folder))


def test_a_draft_model_gets_its_class_in_the_same_way():
    small, target = two_layers("qwen3", **MIXED, hidden_act="gelu"), tiny("llama")
    pair = Pair(target, target, "draft_model", {"model": small}, lambda past, new: logits_of(small, past + new)[-1])
    with engine(target, pair.profile(**EAGER)) as e:
        made = record_drafts(e)
        e.generate(prompts(30), greedy(6))
        assert_drafts_match(pair, made)
