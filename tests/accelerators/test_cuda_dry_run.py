"""Our worker on vLLM's real CUDA platform, at the widths of real models. No result here comes from a GPU."""

import json
import sys
from pathlib import Path

import pytest

from support.families import OWN_CLASSES
from support.marks import slow
from support.processes import run

pytestmark = pytest.mark.xdist_group("cuda_dry_run")
IN_MAKE_TEST = "qwen3", "deepseek_v3", "planted", "cached_gain"
DEPLOYMENTS = ["qwen3", "deepseek_v3", slow("deepseek_v32"), slow("qwen3_eager"), slow("deepseek_v3_eager")]
DEPLOYMENTS += map(slow, ["qwen3_dflash", "deepseek_v3_two_layers", "deepseek_v32_shared_index"])
MARLIN, MARLIN_EXPERTS = "_C.marlin_gemm", "_moe_C.moe_wna16_marlin_gemm"
# Each quantised deployment, with kernels that its decode steps must launch.
QUANTIZED = {
    "qwen3_awq_fp8_cache": {MARLIN, "_vllm_fa3_C.fwd", "triton.write_kv"},
    "qwen3_int4_int8_cache": {MARLIN, "triton.attend", "triton.write_kv"},
    "deepseek_modelslim": {
        "_C.cutlass_scaled_mm_azp",
        "_C.cutlass_scaled_mm",
        MARLIN_EXPERTS,
        "triton.fused_moe_kernel",
    },
    "deepseek_v3_fp8_cache": {"_flashmla_extension_C.fwd_kvcache_mla_fp8", "triton.attend", "triton.write_kv"},
    "deepseek_v32_fp8_cache": {"triton.attend", "triton.rank_keys", "triton.write_kv"},
    "gpt_oss": {MARLIN_EXPERTS, "_C.silu_and_mul_with_clamp"},
    "gpt_oss_16_bit": {"triton.fused_moe_kernel", "_C.silu_and_mul_with_clamp"},
}
SLOW_IF_PORTABLE = {"linear", "experts", "custom_experts", "normalize", "write_kv", "paged_attention", "select_tokens"}
FLASH_ATTENTION = "_vllm_fa3_C.fwd"
FP8_EXPERTS = "deep_gemm.fp8_fp4_gemm_nt", "_moe_C.grouped_topk", "triton.fused_moe_kernel"
PLANTED = {
    "host read": ["item", "int", "if", "tolist", "cpu", "nonzero", "mask", "bincount", "synchronize"],
    "blocking copy": ["scalar", "list", "pageable", "constant"],
    "late compile": ["compile"],
    "error": ["schema", "host operand"],
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Reports are made together where they can be, because importing vLLM takes as long as making one."""
    made, file = {}, tmp_path_factory.mktemp("dry_run") / "reports.json"

    def report(name):
        if name not in made:
            names = IN_MAKE_TEST if name in IN_MAKE_TEST else [name]
            result = run(sys.executable, "-m", "cuda_dry_run", file, *names, PYTHONPATH=str(Path(__file__).parents[1]))
            assert result.returncode == 0, result.stderr[-6000:]
            made.update(json.loads(file.read_text()))
        return made[name]

    return report


def kernels(step):
    return set(step["launches"]) | set(step["replayed"])


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_no_step_waits_for_the_device_or_compiles(name, report):
    assert report(name)["faults"] == []
    assert report(name)["stats"]["steps"] > 50


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_drafters_run(name, report):
    assert (report(name)["stats"]["drafted"] > 0) == (name.startswith("deepseek") or "dflash" in name)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_samplers_launches_do_not_grow_with_the_batch(name, report):
    steps = report(name)["steps"]
    for sampling, most in {"greedy": 15, "sampled": 15, "truncated": 15, "penalties and logprobs": 40}.items():
        one, many = (steps[f"{requests} {sampling}"]["sampler"] for requests in (1, 64))
        assert 0 < sum(one.values()) <= most, one
        assert 0 < sum(many.values()) <= most, many
        # A graph computes at most 256 rows of logits. For 64 of DFlash's blocks, the sampler launches that product.
        product = 1 if name == "qwen3_dflash" else 0
        assert sum(many.values()) == sum(one.values()) + product, (one, many)
        assert not any("sort" in kernel for kernel in many)


@pytest.mark.parametrize(
    ("name", "step", "expected"),
    [
        ("qwen3", "64 sampled", {FLASH_ATTENTION, "_C.fused_add_rms_norm", "_C.rotary_embedding"}),
        ("qwen3", "long prefill", {FLASH_ATTENTION}),
        ("deepseek_v3", "64 sampled", {FLASH_ATTENTION, "_C_custom_ar.all_reduce", *FP8_EXPERTS}),
        ("deepseek_v3", "long prefill", {FLASH_ATTENTION, "nccl.all_reduce", *FP8_EXPERTS}),
        slow("deepseek_v32", "64 sampled", {"_flashmla_C.sparse_prefill_fwd", *FP8_EXPERTS}),
        slow("deepseek_v3_eager", "64 sampled", {FLASH_ATTENTION, "_flashmla_C.dense_decode_fwd"}),
    ],
)
def test_vllms_kernels_do_the_work(name, step, expected, report):
    ran = kernels(report(name)["steps"][step])
    assert expected <= ran
    assert "triton.attend" not in ran


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantised_models_run_on_kernels_and_neither_wait_nor_compile(name, report):
    assert report(name)["faults"] == []
    assert QUANTIZED[name] <= kernels(report(name)["steps"]["64 sampled"])
    assert not SLOW_IF_PORTABLE & set(report(name)["stats"]["portable_operations"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stepwise", "chunked"),
    [
        ("qwen3_5", "fused_sigmoid_gating_delta_rule_update_kernel", "chunk_fwd_kernel_o"),
        ("nemotron_h", "_selective_scan_update_kernel", "_chunk_scan_fwd_kernel"),
    ],
)
def test_recurrent_layers_run_on_vllms_kernels_and_never_wait(name, stepwise, chunked, report):
    """vLLM's chunked kernels specialise on a batch's sizes, so they may compile while serving."""
    steps = report(name)["steps"]
    assert [fault for fault in report(name)["faults"] if not fault.startswith("late compile")] == []
    assert {f"triton.{stepwise}", "triton.convolve"} <= set(steps["64 sampled"]["replayed"])
    assert f"triton.{chunked}" in steps["long prefill"]["launches"]


@pytest.mark.slow
def test_each_of_vllms_classes_runs_without_waiting(tmp_path):
    # Gemma 3n launches Triton from inside an operator of torch's, where the dry run cannot stand in for the GPU.
    names = [f"family:{name}" for name in OWN_CLASSES if name != "gemma3n_text"]
    command = sys.executable, "-m", "cuda_dry_run", tmp_path / "reports.json", *names
    result = run(*command, PYTHONPATH=str(Path(__file__).parents[1]))
    assert result.returncode == 0, result.stderr[-6000:]
    assert {name: found for name, found in json.loads(command[3].read_text()).items() if found} == {}


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_decode_replays_whole_graphs_and_prefill_replays_pieces(name, report):
    decode, prefill = (report(name)["steps"][step] for step in ("64 sampled", "prefill"))
    assert FLASH_ATTENTION in decode["replayed"]
    assert FLASH_ATTENTION not in decode["launches"]
    assert FLASH_ATTENTION in prefill["launches"]
    assert "_C.silu_and_mul" in prefill["replayed"]
    assert "_C.silu_and_mul" not in prefill["launches"]


def test_each_planted_fault_is_caught(report):
    found = dict(report("planted"))
    assert found.pop("nothing") == []
    kinds = {name: {fault.partition(":")[0] for fault in faults} for name, faults in found.items()}
    assert kinds == {name: {kind} for kind, names in PLANTED.items() for name in names}


def test_a_gain_that_is_first_converted_inside_a_capture_is_caught(report):
    assert "first made inside a graph's capture" in report("cached_gain")


@pytest.mark.slow
def test_deepep_and_load_balancing_neither_wait_nor_compile_and_shared_experts_fork(report):
    found = report("deepseek_v3_deepep")
    assert (found["faults"], found["dispatches"]) == ([], ["low latency"])
    assert {"fork", "triton.fused_moe_kernel"} <= set(found["steps"]["64 sampled"]["replayed"])


@pytest.mark.slow
def test_vllms_own_connector_offloads(report):
    found = report("offload")
    assert (found["cached"], found["faults"]) == (96, [])
    assert found["copier"].startswith("vllm.")
