"""The npu backend's own code on an emulated device. No result here comes from Ascend hardware."""

import functools
import os
from unittest import mock

import pytest
import torch
from vllm import EngineArgs

import ascend
import runner_core
from ascend.marks import emulated
from ascend.runtime import Device, Event, ExternalEvent, Hang, NPUGraph
from runner_backends.npu.backend import NpuBackend, NpuOptions
from runner_backends.npu.cache import NpuCache
from runner_backends.reference import ReferenceBackend
from runner_core import conformance
from runner_core.bridge.config import limits
from runner_core.bridge.platforms import activation
from runner_core.bridge.step import cache
from runner_core.conformance.operations import TOKENS, Bench
from runner_graph import Graph
from runner_strategies import Backend, ModelInputs, ModelOutput, PackedWeight, Refusal, Scoring
from support.checkpoints import tiny
from support.drafters import draft_model, mtp, served
from support.engines import engine, greedy, refused
from support.marks import few_schedules_then_all, slow
from support.oracle import assert_as_close_as_transformers, errors_against_float32, prompts
from support.quantized import quantized
from support.ranks import spread
from support.transfers import connector, decode_profile

FLAGS = {"dtype": "bfloat16", "block_size": 128, "max_model_len": 384, "max_num_batched_tokens": 192, "max_num_seqs": 4}
NPU = {"backend": "npu", "graph": {"sizes": [1, 4]}}
# The least that the fused operators take. Every expert is chosen, or rounding would flip near ties.
DEEPSEEK = {"hidden_size": 1024, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
SPARSE = {**DEEPSEEK, "index_head_dim": 128, "index_topk": 256}
INPUTS = prompts(1, 125, 200)


def calls(e):
    return e.on_ranks(lambda _: Device.current.calls)[0]


@few_schedules_then_all
@emulated
def test_the_conformance_kit():
    runner_core.check(backend="npu")


@pytest.mark.parametrize(
    ("family", "sizes", "operators"),
    [
        ("qwen3", {"head_dim": 128}, {"gqa, TND", "npu_mrope", "npu_swiglu", "npu_add_rms_norm"}),
        ("gemma3", {"head_dim": 64}, {"sparse_mode 4", "sparse_mode 3", "sparse_mode 0", "npu_geglu"}),
        ("gemma2", {}, {"npu_scatter_pa_kv_cache"}),
        ("deepseek_v3", DEEPSEEK, {"latent, TND_NTD", "npu_mla_prolog_v3", "npu_gather_pa_kv_cache"}),
        ("deepseek_v32", SPARSE, {"npu_lightning_indexer", "npu_sparse_flash_attention", "npu_moe_gating_top_k"}),
    ],
    ids=["gqa", "window", "composed", "mla", "sfa"],
)
@emulated
def test_through_vllm(family, sizes, operators):
    pair = mtp(family, **sizes) if "deepseek" in family else None
    target, oracle = (pair.target, pair.oracle) if pair else [tiny(family, **sizes)] * 2
    with engine(target, pair.profile(tokens=2, update="host_params", **NPU) if pair else NPU, **FLAGS) as e:
        outputs = e.generate(INPUTS[::-1], greedy(6))
        assert_as_close_as_transformers(oracle, outputs, torch.bfloat16)
        assert operators <= set(calls(e))
        assert e.stats["graph_replays"] > 0
        assert bool(e.stats["draft_graph_replays"]) == bool(e.stats["drafted"]) == bool(pair)
    assert len(Device.current.workspaces) == {"qwen3": 1, "gemma3": 1, "deepseek_v3": 2}.get(
        family, 0
    )  # one for each model


@pytest.mark.parametrize(
    ("family", "sizes", "layout"),
    [("deepseek_v3", DEEPSEEK, {"tp": 2, "dcp": 2, "ep": True}), slow("deepseek_v32", SPARSE, {"pcp": 2, "dcp": 2})],
    ids=["mla", "sfa"],
)
@emulated
def test_context_parallelism_over_gloo(family, sizes, layout):
    with spread(tiny(family, **sizes), NPU, layout, **FLAGS) as e:
        assert_as_close_as_transformers(tiny(family, **sizes), e.generate(INPUTS[:2], greedy(5)), torch.bfloat16)
        assert ("latent, TND, lse" in calls(e)) == (family == "deepseek_v3")
        assert "npu_attention_update" in calls(e)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("eagle", {}),
        ("eagle3", {"tp": 2}),
        ("draft_model", {}),
        ("mtp-mla", {"pp": 2}),
        ("mtp-mla", {"dp": 2, "ep": True}),
        ("mtp-sfa", {"tp": 2, "dcp": 2}),
        ("llama", {"pcp": 2}),
    ],
    ids=str,
)
@emulated
def test_proposers_and_layouts_keep_to_the_devices_rules(name, layout):
    """The emulation fails a step that uses the AI CPU. These models are too narrow for most fused operators."""
    pair, profile = served(name)
    profile = {**profile, **NPU, "strategies": {**profile.get("strategies", {}), "graph_update": "host_params"}}
    with spread(pair.target, profile, layout, async_scheduling="pp" not in layout, **FLAGS) as e:
        outputs = e.generate(prompts(3, 130), [greedy(6, prompt_logprobs=1), greedy(6, temperature=0.7, seed=0)])
        stats = e.on_ranks("runner_stats")
    assert_as_close_as_transformers(pair.oracle, outputs, torch.bfloat16)
    assert all(own["graph_replays"] for own in stats)
    assert any(own["drafted"] for own in stats) == bool(pair.proposer)
    assert any(own["draft_graph_replays"] for own in stats) == bool(pair.proposer)


@pytest.mark.slow
@emulated
def test_latents_beside_a_sliding_window_need_one_cache_group():
    pair = draft_model("deepseek_v3", "mistral", make=functools.partial(tiny, kv_lora_rank=32))
    profile = pair.profile(update="host_params", **NPU)
    refused("pass --disable-hybrid-kv-cache-manager", pair.target, profile, **FLAGS)
    with engine(pair.target, profile, disable_hybrid_kv_cache_manager=True, **FLAGS) as e:
        assert_as_close_as_transformers(pair.oracle, e.generate(prompts(3, 130), greedy(6)), torch.bfloat16)


@pytest.mark.parametrize(
    ("variable", "policy", "expected"),
    [
        (None, None, (True, False)),
        ("0", None, (False, False)),
        ("2", None, (True, True)),
        ("2", "never", (False, False)),
    ],
)
@emulated
def test_w8a8_and_which_weights_are_nz(variable, policy, expected):
    os.environ.update({"VLLM_ASCEND_ENABLE_NZ": variable} if variable else {})
    stored, restored = quantized(tiny("qwen3_moe", head_dim=128, num_experts_per_tok=6), "w8a8")
    with engine(stored, NPU | ({"weights": {"packing": policy}} if policy else {}), **FLAGS) as e:
        errors, _ = errors_against_float32(restored, e.generate(prompts(20), greedy(6)), torch.bfloat16)
        assert errors.abs().mean() < 0.1  # activations are quantised too
        assert {"npu_quant_matmul", "npu_dynamic_quant", "npu_grouped_matmul"} <= set(calls(e))
        model = e.worker.get_model()
        head, table = (layer.quant_method.linear.operand for layer in (model.lm_head, model.model.embed_tokens))
        weights = model.model.layers[0].mlp.experts.site.down, head, table
        assert tuple(weight.values.data_ptr() in Device.current.nz for weight in weights) == (*expected, False)


@pytest.mark.parametrize(
    ("family", "sizes", "format", "mode", "prolog"),
    [
        ("deepseek_v3", DEEPSEEK, "w8a8", "piecewise", "npu_mla_prolog_v3"),
        slow("deepseek_v3", DEEPSEEK, "w8a8", "full", "npu_mla_prolog_v3"),
        slow("deepseek_v32", SPARSE, "w8a8", "full_decode_only", "npu_mla_prolog_v3"),
        slow("deepseek_v3", {**DEEPSEEK, "q_lora_rank": None}, "w8a8", "full", "npu_kv_rmsnorm_rope_cache"),
    ],
)
@emulated
def test_deepseek_in_w8a8(family, sizes, format, mode, prolog):
    stored, restored = quantized(tiny(family, **sizes), format)
    profile = {**NPU, "graph": {"mode": mode, "sizes": [2], "token_sizes": [64]}, "weights": {"packing": "always"}}
    with engine(stored, profile, **FLAGS) as e:
        errors, _ = errors_against_float32(restored, e.generate(prompts(40, 3), greedy(6)), torch.bfloat16)
        assert errors.abs().mean() < 0.1  # activations are quantised too
        assert {prolog, "npu_grouped_matmul_swiglu_quant_v2"} <= set(calls(e))
        assert e.stats["graph_replays"] > 0


@pytest.mark.parametrize("policy", ["never", "always"])
@emulated
def test_the_prolog_is_always_nz_and_the_value_projection_and_float32_never(policy):
    with engine(tiny("deepseek_v3", **DEEPSEEK), {**NPU, "weights": {"packing": policy}}, **FLAGS) as e:
        weights, backend = e.runner.target.model.layers[0].weights, e.runner.selection.backend
        assert isinstance(weights.prolog.query_up, PackedWeight)
        assert not isinstance(weights.value_up, PackedWeight)
        exact = type(weights.value_up)(torch.ones(1, 16, 16))
        assert backend.pack(exact) is exact


@emulated
def test_a_decode_node_converts_what_it_receives_to_nz(tmp_path):
    model, flags = tiny("deepseek_v3", **DEEPSEEK), {**FLAGS, "enable_prefix_caching": False}
    with engine(model, NPU, kv_transfer_config=connector(tmp_path, "kv_producer"), **flags) as e:
        e.generate(prompts(140), greedy(1))
    profile = decode_profile({**NPU, "strategies": {}, "plugins": {"npu": {"kv_nz": True}}})
    with engine(model, profile, kv_transfer_config=connector(tmp_path, "kv_consumer"), **flags) as e:
        outputs = e.generate(prompts(140, 9), greedy(6))
        assert e.runner.target.model.layers[0]._cache.is_nz
        assert {pages.untyped_storage().data_ptr() % (2 << 20) for pages in e.worker._access.pages} == {0}
    assert outputs[0].num_cached_tokens == 139
    assert_as_close_as_transformers(model, outputs, torch.bfloat16)


@emulated
def test_a_subclass_of_its_cache_and_an_odd_head_size():
    class OwnFormat(NpuCache):
        pass

    npu, results = NpuBackend(NpuOptions()), []
    for backend in (npu, ReferenceBackend(None)):
        bench = Bench(backend, torch.float16, torch.float16)
        cache, (sequences, positions) = bench.cache(2, 128, 128, latent=False), bench.sequences()
        cache = OwnFormat(cache.keys, cache.values, stride=cache.stride) if backend is npu else cache
        keys, values, odd = (bench.noise(len(positions), 2, size) for size in (128, 128, 40))
        backend.write_kv(cache, keys, values, sequences.slots)
        backend.rotate(odd, positions, bench.rotary(32, interleaved=False))
        results.append((backend.paged_attention(keys[:TOKENS], cache, sequences, Scoring(scale=0.1)).out, odd))
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    assert npu.portable_operations == {Backend.write_kv, Backend.paged_attention}


@emulated
def test_what_it_cannot_do_is_refused():
    model = tiny("llama")
    refused("set --dtype bfloat16", model, NPU, **{**FLAGS, "dtype": "float32"})
    refused("needs --block-size 128", model, NPU, **{**FLAGS, "block_size": 16})
    refused("like host_params", model, {**NPU, "strategies": {"graph_update": "static_buffers"}}, **FLAGS)
    refused("kv_nz is for a decode node", model, {**NPU, "plugins": {"npu": {"kv_nz": True}}}, **FLAGS)
    refused("not FP8", quantized(model, "block_fp8")[0], NPU, **FLAGS)
    os.environ["TASK_QUEUE_ENABLE"] = "2"
    refused("TASK_QUEUE_ENABLE=2; set it to 1", model, NPU, **FLAGS)
    with engine(model, {"backend": "npu"}, enforce_eager=True, **FLAGS) as e:
        assert_as_close_as_transformers(model, e.generate(prompts(3), greedy(2)), torch.bfloat16)
    os.environ["VLLM_ASCEND_ENABLE_NZ"] = "yes"
    refused("must be 0, 1 or 2", model, NPU, **FLAGS)


def test_without_torch_npu_it_says_what_is_missing():
    refused("needs the npu extra and CANN", tiny("llama"), NPU, **FLAGS)


@emulated
def test_the_check_names_the_option_for_a_device_that_follows_the_documentation():
    real = ascend.attention.fused_infer_attention

    def documented(*operands, **settings):
        assert not ("query_rope" in settings and settings.get("softmax_lse_flag"))
        return real(*operands, **settings)

    ascend.attention.fused_infer_attention, conformance.SCHEDULES = documented, 0
    with pytest.raises(AssertionError, match="see the option latent_lse"):
        runner_core.check(backend="npu")
    runner_core.check(profile={"backend": "npu", "plugins": {"npu": {"latent_lse": False, "paged_attention": False}}})


@emulated
def test_the_stand_in_notices_a_missing_wait():
    ascend.runtime.Stream.wait_stream = lambda *_: None
    with engine(tiny("qwen3", head_dim=128), NPU, **FLAGS) as e, pytest.raises(Hang, match="without waiting"):
        e.generate(prompts(3))


@emulated
def test_the_stand_in_notices_a_measuring_cache_of_one_block():
    cache._fewest_blocks = lambda *_: 1
    with pytest.raises(AssertionError, match="too few blocks"), engine(tiny("qwen3", head_dim=128), NPU, **FLAGS):
        pass


@emulated
def test_a_tensor_first_made_in_a_capture_serves_only_that_graph():
    backend, gain = NpuBackend(NpuOptions()), torch.ones(8, dtype=torch.float16)
    lazily = functools.cache(gain.float)

    def forward(step):
        return ModelOutput(result := step.hidden * lazily(), result)

    Graph(forward, ModelInputs(torch.arange(4), torch.arange(4), torch.ones(4, 8), ()), backend.graph_pool())
    with pytest.raises(Refusal, match="first made inside a graph's capture"):
        torch.ones(8) * lazily()


@emulated
def test_making_the_backend_does_not_open_the_device():
    backend = NpuBackend(NpuOptions())
    assert not Device.current.is_initialized()
    backend.graph_pool()
    assert Device.current.is_initialized()


@emulated
def test_an_event_waits_only_for_what_was_queued_before_it():
    """vLLM reads a step's tokens on a thread of its own, at any moment of the next step."""
    earlier, later, graph = Event(), Event(), NPUGraph()
    graph.events.append(ExternalEvent())
    earlier.record()
    graph.replay()
    later.record()
    earlier.synchronize()
    with pytest.raises(Hang, match="nobody recorded"):
        later.synchronize()


@emulated
def test_our_platform_asks_for_blocks_of_128():
    from runner_core.bridge.platforms.devices import npu as platform

    config = EngineArgs(tiny("llama"), skip_tokenizer_init=True).create_engine_config()
    platform.apply_config_platform_defaults(config)
    platform.update_block_size_for_backend(config)
    assert config.cache_config.block_size == 128
    assert (platform.device_type, platform.dist_backend, platform.ray_device_key) == ("npu", "hccl", "NPU")
    assert platform.device_control_env_var == "ASCEND_RT_VISIBLE_DEVICES"
    assert platform.is_pin_memory_available()


def test_on_vllm_ascends_platform_start_up_says_how_to_choose(monkeypatch):
    monkeypatch.setattr(limits, "current_platform", mock.Mock(device_name="npu", is_cuda=lambda: False))
    monkeypatch.setattr(activation, "other_platforms", lambda: ["ascend"])
    refused("'ascend' is installed too. For runner-core, set VLLM_PLUGINS=", tiny("llama"))
