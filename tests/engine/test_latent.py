"""The mla and sfa plugins."""

import pytest
import torch

from runner_core.bridge.model.operands import VllmLoader
from runner_plugins.attention.mla import WORKSPACE_VARIABLE
from runner_plugins.attention.mla import vllm_adapter as mla_adapter
from support.checkpoints import TOP_K, tiny
from support.engines import engine, greedy, refused
from support.oracle import assert_matches, errors_against_float32, prompts


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize(
    ("backend", "update", "fused"),
    [("cpu", "static_buffers", True), ("cpu", "host_params", False), ("reference", "host_params", True)],
)
def test_chunking_prefix_caching_and_preemption(family, backend, update, fused):
    options = {"mla": {"fused_prolog": fused, "workspace_tokens": 1}, "sfa": {"fused_prolog": fused}}
    profile = {"backend": backend, "strategies": {"graph_update": update}, "plugins": options}
    with engine(tiny(family), profile, num_gpu_blocks_override=20, max_num_seqs=4) as e:
        # Below, at and just past top-k; the first also crosses it while it decodes.
        assert_matches(tiny(family), e.generate(prompts(10, TOP_K, TOP_K + 1), greedy(30)))
        common, tail = prompts(200, 9, seed=1)
        assert_matches(tiny(family), e.generate([common]))
        outputs = e.generate([common + tail])
        assert outputs[0].num_cached_tokens == 192
        assert_matches(tiny(family), outputs + e.generate(prompts(*[50] * 4, seed=2), greedy(50)))
        assert e.stats["preemptions"] > 0
        assert set(e.stats["eager_steps"]) == {"prefill"}
        assert e.stats["plugins"][1] == ("sfa" if family == "deepseek_v32" else "mla")


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_real_attention_sizes(family):
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512, "q_lora_rank": 1536}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"index_n_heads": 64, "index_head_dim": 128} if family == "deepseek_v32" else {}
    checkpoint = tiny(family, num_hidden_layers=1, hidden_size=256, **sizes)
    with engine(checkpoint) as e:
        assert_matches(checkpoint, e.generate(prompts(5, 100), greedy(6)))
        assert max(pages.shape[1:] for pages in e.worker._access.pages) == (1, 16, 512 + 64)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits(dtype):
    """Rounding can change a token's experts, so the median error is what compares."""
    with engine(tiny("deepseek_v3"), dtype=dtype) as e:
        outputs = e.generate(prompts(*range(3, 100, 12)), greedy(24, logprobs=20))
    ours, theirs = errors_against_float32(tiny("deepseek_v3"), outputs, getattr(torch, dtype))
    assert 0 < ours.abs().median() <= theirs.abs().median()


@pytest.mark.parametrize(
    ("option", "variable", "expected"), [(1, "9999", 128), (None, "4097", 4112), (0, "-1", 4400), (None, "130", 144)]
)
def test_prefill_expands_no_more_than_the_workspace(option, variable, expected, monkeypatch):
    monkeypatch.setenv(WORKSPACE_VARIABLE, variable)
    checkpoint = tiny("deepseek_v3", max_position_embeddings=8192)
    profile = {"plugins": {"mla": {} if option is None else {"workspace_tokens": option}}}
    with engine(checkpoint, profile, max_model_len=4400) as e:
        backend, spans = e.runner.selection.backend, []
        read_keys = backend.read_keys
        monkeypatch.setattr(backend, "read_keys", lambda *a: spans.append(a[3] - a[2]) or read_keys(*a))
        assert_matches(checkpoint, e.generate(prompts(4330 if expected > 4000 else 400), greedy(3)))
        assert e.stats["plugin_stats"]["mla"]["workspace_tokens"] == expected
        assert max(spans) == min(expected, 4288)
        assert e.stats["memory"]["plugin_scratch"] > expected * 4 * (12 + 8 + 10) * 4
        assert e.llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens == 64


def test_a_short_tail_after_a_cached_prefix_does_not_expand_it(monkeypatch):
    with engine(tiny("deepseek_v3")) as e:
        common, tail = prompts(128, 3)
        e.generate([common])
        monkeypatch.setattr(e.runner.selection.backend, "read_keys", None)
        assert_matches(tiny("deepseek_v3"), e.generate([common + tail]))


@pytest.mark.parametrize("value", [-1, 1.5, "many"])
def test_a_bad_workspace_is_refused(value, monkeypatch):
    refused("workspace_tokens", tiny("deepseek_v3"), {"plugins": {"mla": {"workspace_tokens": value}}})
    monkeypatch.setenv(WORKSPACE_VARIABLE, str(value))
    refused(f"{WORKSPACE_VARIABLE} must be a whole number", tiny("deepseek_v3"))


def test_a_context_longer_than_the_rope_table_is_refused():
    refused("rope table has 512 positions", tiny("deepseek_v2_lite", max_position_embeddings=8192), max_model_len=513)


def test_an_attention_plugin_that_does_not_fit_the_model_is_refused():
    refused(r"\['mla', 'gqa'\] serves DeepseekV32", tiny("deepseek_v32"), {"strategies": {"attention": ["mla", "gqa"]}})


def test_preparing_weights_twice_is_harmless_and_both_paths_share_them():
    with engine(tiny("deepseek_v3")) as e:
        selection = e.runner.selection
        loader = VllmLoader(selection)
        layers = mla_adapter.attach(selection.plugins["mla"], e.worker.get_model(), loader, e.worker.vllm_config)
        assert layers == e.runner.target.model.layers
        assert all(layer.weights.expansion.query_up is layer.weights.prolog.query_up for layer in layers)
        assert_matches(tiny("deepseek_v3"), e.generate(prompts(70)))


def test_sfa_keeps_no_prefill_weights_and_shared_layers_no_index_cache():
    with engine(tiny("glm_dsa")) as e:
        layers = [module.layers[0] for module in mla_adapter.latent_modules(e.worker.get_model())]
        assert [layer.weights.expansion for layer in layers] == [None] * 4
        assert [layer.indexer is not None for layer in layers] == [True, False, True, False]
        assert len(e.worker._access.pages) == 4 + 2
