"""Errors name their plugin, stale graphs their input, and a plan needs no weights."""

import shutil

import pytest

from fixture_plugins import ReadsOnHost
from runner_core import versions
from runner_core.bridge.commands.planning import plan
from support.checkpoints import new_folder, tiny
from support.drafters import served
from support.engines import DECODE_ONLY, arguments_for, engine, refused
from support.oracle import assert_matches, prompts
from support.quantized import quantized


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("raises", "plugin 'raises' failed in classify: KeyError: 'lost'"),
        ("too_few_phases", r"plugin 'too_few_phases' failed in classify: it gave \(1,\) phases for 2 requests"),
        ("raises_at_once", "plugin 'raises_at_once' failed in its constructor: ZeroDivisionError"),
        ("lost_adapter", "plugin 'lost_adapter' failed in its vllm_adapter: ModuleNotFoundError"),
        ("from_the_future", "written for version 2 of the plugin contract, and this runner-core has version 1"),
    ],
)
def test_an_error_names_the_plugin_and_the_hook(plugin, message):
    with pytest.raises(ValueError, match=message), engine(tiny("llama"), {"strategies": {"classify": plugin}}) as e:
        e.generate(prompts(3, 4))


def test_an_untested_vllm_gets_a_plain_message(monkeypatch):
    assert versions.untested_vllm() is None
    monkeypatch.setattr(versions, "version", lambda _: "0.350.1")
    with pytest.warns(
        UserWarning, match="vLLM 0.350.1 is installed. runner-core is tested with vLLM 0.35 and 0.36 only"
    ):
        versions.import_bridge.__wrapped__("worker")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.350\.1 is installed.*No module named"):
        versions.import_bridge("one_that_this_vllm_breaks")


@pytest.mark.parametrize("mode", ["full_decode_only", "piecewise", "full"])
def test_verifying_sound_graphs_changes_nothing(mode):
    pair, profile = served("mtp-sfa")
    with engine(pair.target, {**profile, "graph": {"mode": mode, "token_sizes": [64], "verify": 3}}) as e:
        assert_matches(pair.oracle, e.generate(prompts(3, 20, 70)))
        assert e.stats["verified_steps"] == e.stats["graph_replays"] // 3 > 0
        assert e.stats["draft_verified_steps"] > 0


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        ("no_update", "its first stale input is token_ids"),
        ("keeps_lengths", r"its first stale input is metadata\[0\].kv_lens"),
        ("no_tasks", r"its update tasks did not run, .* metadata\[0\].kv_lens"),
    ],
)
def test_verifying_names_the_graph_and_the_stale_input(update, cause):
    message = f"the target's graph for 4 tokens of 4 requests differs from an eager pass: {cause}"
    profile = {"strategies": {"graph_update": update}, "graph": {**DECODE_ONLY, "verify": 1}}
    with engine(tiny("llama"), profile) as e, pytest.raises(ValueError, match=message):
        e.generate(prompts(3, 4, 5))


@pytest.mark.parametrize("mode", ["none", "full"])
def test_verifying_reports_a_length_out_of_range_before_a_kernel_trusts_it(mode):
    profile = {"strategies": {"attention": "length_beyond"}, "graph": {"mode": mode, "verify": 1}}
    with engine(tiny("llama"), profile) as e, pytest.raises(ValueError, match=r"'length_beyond' .* length \d+ is out"):
        e.generate(prompts(3, 4, 5))


def test_verifying_reports_a_slot_that_would_be_clamped():
    profile = {"strategies": {"attention": "slot_beyond"}, "graph": {"verify": 2}}
    with engine(tiny("llama"), profile) as e, pytest.raises(ValueError, match=r"'slot_beyond' .* slot 1048576 is out"):
        e.generate(prompts(3, 4, 5))


def test_a_pass_that_cannot_be_recorded_is_measured_by_running_it(caplog):
    profile = {"strategies": {"attention": "reads_on_host"}, "graph": {"mode": "none"}}
    with engine(tiny("llama"), profile) as e:
        assert ReadsOnHost.SCRATCH < e.stats["memory"]["activations"] < 1.1 * ReadsOnHost.SCRATCH
        assert_matches(tiny("llama"), e.generate(prompts(3, 20)))
    assert plan(arguments_for(config_alone(tiny("llama")), profile)).refusals == []
    assert "counted only in part" in caplog.text


def config_alone(model):
    shutil.copy(f"{model}/config.json", folder := new_folder())
    return str(folder)


@pytest.mark.parametrize("name", ["llama_mqa", "mtp-sfa", "eagle3", "block_fp8", "w8a8_static"])
def test_the_plan_is_what_start_up_does(name):
    if "8" in name:
        model, profile = quantized(tiny("deepseek_v3"), name)[0], {"weights": {"packing": "never"}}
    else:
        model, profile = served(name)[0].target, served(name)[1]
    planned = plan(arguments_for(config_alone(model), profile))
    with engine(model, profile) as e:
        memory, tokens = e.stats["memory"], e.llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    assert planned.refusals == []
    for part in ("weights", "weight_copies", "graphs", "activations", "plugin_scratch"):
        assert getattr(planned.needs, part) == memory[part], part
    assert (planned.kv_bytes, planned.kv_tokens) == pytest.approx((memory["kv_cache"], tokens), rel=0.02)


def test_the_plan_covers_a_weight_that_is_held_twice_while_it_is_packed():
    model, embedding_bytes = tiny("llama_mqa", vocab_size=20_480), 20_480 * 64 * 4
    flags = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 16}
    with engine(model, **flags) as e:
        memory = e.stats["memory"]
    assert memory["loading"] > 0
    assert sum(memory.values()) - memory["weight_copies"] == memory["weights"] + embedding_bytes
    assert plan(arguments_for(model, **flags)).loading_excess == pytest.approx(memory["loading"], rel=0.02)


def test_the_plan_divides_by_the_layout():
    sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    one, two = (plan(arguments_for(tiny("deepseek_v3"), kv_cache_memory_bytes=1 << 20, **s)) for s in ({}, sizes))
    assert two.kv_tokens == 2 * one.kv_tokens
    assert 0.5 < two.needs.weights / one.needs.weights < 0.6


def test_the_plan_lists_each_refusal():
    profile, flags = (
        {"graph": {"mode": "full"}},
        {"cpu_offload_gb": 1, "pipeline_parallel_size": 3, "enforce_eager": True},
    )
    refusals = plan(arguments_for(config_alone(tiny("llama")), profile, **flags)).refusals
    assert [any(word in text for text in refusals) for word in ("offloading", "2 layers", "--enforce-eager")] == [
        True
    ] * 3
    for message, flags in [("rope table", {"max_model_len": 600}), ("asks for", {"kv_cache_memory_bytes": 1 << 50})]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
            assert message in plan(arguments_for(config_alone(tiny("deepseek_v3")), **flags)).refusals[0]
            refused(message, tiny("deepseek_v3"), **flags)
