"""The hardware check's operations and models, on vLLM's kernels. Those are emulated, so no result is a GPU's."""

from contextlib import suppress

import pytest
import torch

from runner_backends.reference import ReferenceBackend
from runner_core.bridge.commands import tiny_models
from runner_core.conformance.faults import Fault, Skipped
from runner_core.conformance.hardware.device import KernelLog
from runner_core.conformance.hardware.operations import SERVED
from runner_core.conformance.operations import CHECKS, difference
from runner_core.profile.reading import load_profile
from support.marks import slow
from support.ranks import apart
from vllm_kernels import emulated_gpu, layers, with_vllm

EXPERTS = "fused_experts"
HOPPER = {"fwd", "dense_decode_fwd", "sparse_prefill_fwd", "fp8_gemm_nt", "cutlass_scaled_mm", "grouped_topk", EXPERTS}
MODELS = [
    ("Qwen3 with drafts", {"fwd", "rotary_embedding", "reshape_and_cache_flash"}),
    slow("DeepSeek V3", {"fwd", "dense_decode_fwd", EXPERTS}),
    ("DeepSeek V3 in FP8", {"fwd", "dense_decode_fwd", "fp8_gemm_nt", EXPERTS}),
]


@pytest.mark.parametrize(
    ("gpu", "kernels"),
    [
        ({"capability": 90}, HOPPER),
        slow({"capability": 90, "has_nvcc": False}, HOPPER - {"fp8_gemm_nt"}),
        slow({"capability": 80}, {"varlen_fwd", "cutlass_scaled_mm", EXPERTS}),
        slow({"capability": 89}, {"varlen_fwd", "w8a8_triton_block_scaled_mm", EXPERTS}),
        slow({"capability": 100}, {"varlen_fwd", "sparse_prefill_fwd", "cutlass_scaled_mm", EXPERTS}),
    ],
    ids=["sm_90", "sm_90 without nvcc", "sm_80", "sm_89", "sm_100"],
)
def test_the_checks_pass_and_reach_every_kernel_of_the_adapter(gpu, kernels):
    with emulated_gpu(**gpu) as calls:
        backend, reference, wrong = with_vllm(), ReferenceBackend(None), {}
        log = KernelLog(backend)
        for name, check in (CHECKS | SERVED).items():
            with suppress(Skipped):
                wrong[name] = difference(name, check, backend, reference, torch.bfloat16)
    assert {name: failure for name, failure in wrong.items() if failure} == {}
    assert kernels <= set(calls)
    assert ("fp8_gemm_nt" in calls) == ("fp8_gemm_nt" in kernels)
    assert {
        name for name in log.offered - log.ran if not name.startswith(("Cuda", "Accelerator", "register_"))
    } == set()


def run(name):
    return tiny_models.run(name, load_profile({"backend": "cuda"}), torch.bfloat16, 1)


@pytest.mark.parametrize(("name", "kernels"), MODELS)
@apart
def test_the_tiny_models_match_transformers(name, kernels):
    """The longest prompt expands its latents, which first happens in the capture that measures memory."""
    with emulated_gpu() as calls:
        run(name)  # it raises if they differ
    assert kernels <= set(calls)


@apart
def test_a_tiny_model_shows_a_wrong_kernel():
    layers._rope = lambda *_: None
    with emulated_gpu(), pytest.raises(Fault, match="from transformers'"):
        run("Qwen3 with drafts")
