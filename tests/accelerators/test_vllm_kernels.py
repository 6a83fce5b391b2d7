"""The hardware check's operations and models, on vLLM's kernels. Those are emulated, so no result is a GPU's."""

from contextlib import suppress
from pathlib import Path

import pytest
import torch
from attrs import evolve

from runner_backends.reference import ReferenceBackend
from runner_core.bridge.commands import tiny_models
from runner_core.conformance.bench import Bench
from runner_core.conformance.faults import Fault, Skipped
from runner_core.conformance.hardware.device import KernelLog
from runner_core.conformance.hardware.formats import FORMATS
from runner_core.conformance.hardware.operations import SERVED
from runner_core.conformance.operations import CHECKS, difference
from runner_core.profile.reading import load_profile
from runner_strategies import LatentProlog
from support.engines import engine, greedy
from support.marks import slow
from support.ranks import apart
from vllm_kernels import emulated_gpu, layers, with_vllm

EXPERTS = "fused_experts"
HOPPER = {"fwd", "dense_decode_fwd", "sparse_prefill_fwd", "marlin_gemm", "grouped_topk", EXPERTS}
MODELS = [
    ("Qwen3 with drafts", {"fwd", "rotary_embedding", "reshape_and_cache_flash"}),
    slow("DeepSeek V3", {"fwd", "dense_decode_fwd", EXPERTS}),
    ("DeepSeek V3 in FP8", {"fwd", "dense_decode_fwd", "fp8_gemm_nt", "invoke_fused_moe_triton_kernel"}),
]


@pytest.mark.parametrize(
    ("gpu", "kernels"),
    [
        ({"capability": 90}, HOPPER),
        slow({"capability": 80}, {"varlen_fwd", "marlin_gemm", EXPERTS}),
        slow({"capability": 89}, {"varlen_fwd", "marlin_gemm", EXPERTS}),
        slow({"capability": 100}, {"varlen_fwd", "sparse_prefill_fwd", "marlin_gemm", EXPERTS}),
    ],
    ids=["sm_90", "sm_80", "sm_89", "sm_100"],
)
def test_the_checks_pass_and_reach_every_kernel_of_the_adapter(gpu, kernels):
    with emulated_gpu(**gpu) as calls:
        backend, reference, wrong = with_vllm(), ReferenceBackend(None), {}
        log = KernelLog(backend)
        for name, check in (CHECKS | SERVED | FORMATS).items():
            with suppress(Skipped):
                wrong[name] = difference(name, check, backend, reference, torch.bfloat16)
    assert {name: failure for name, failure in wrong.items() if failure} == {}
    assert kernels <= set(calls)
    unreached = log.offered - log.ran
    assert {name for name in unreached if not name.startswith(("Cuda", "Accelerator", "register_"))} == set()


def test_the_fused_prolog_and_the_norms_add_their_biases():
    def results(backend, dtype):
        bench = Bench(backend, dtype, torch.bfloat16)
        query_norm, latent_norm = (evolve(bench.norm(size), bias=bench.scores(size)) for size in (48, 32))
        prolog = LatentProlog(
            down=bench.weight(48 + 32 + 16, 64),
            down_bias=bench.scores(48 + 32 + 16),
            query_norm=query_norm,
            query_up=bench.weight(2 * (24 + 16), 48),
            query_up_bias=bench.scores(2 * (24 + 16)),
            absorb=bench.weight(32, 24, 2),
            latent_norm=latent_norm,
            rotary=bench.rotary(16, interleaved=True),
            heads=2,
        )
        cache, slots = bench.cache(1, 48, 32, latent=True), torch.arange(64, 69)
        projected = backend.latent_prolog(bench.noise(5, 64), slots, prolog, cache, slots)
        summed = backend.add_normalize(bench.noise(5, 48), bench.noise(5, 48), evolve(query_norm, in_place=True))
        return [result.float() for result in (*projected, cache.keys[1], *summed)]

    with emulated_gpu() as calls:
        ours = results(backend := with_vllm(), torch.bfloat16)
    torch.testing.assert_close(ours, results(ReferenceBackend(None), torch.float32), atol=0.06, rtol=0.03)
    assert calls["concat_and_cache_mla_rope_fused"] == calls["fused_add_rms_norm"] == 1
    assert not backend.portable_operations


@pytest.mark.parametrize(
    ("name", "activations", "kernels"),
    [
        ("deepseek_fak", "checkpoint", {"cutlass_scaled_mm", EXPERTS}),
        slow("deepseek", "checkpoint", {"cutlass_scaled_mm_azp", "moe_wna16_marlin_gemm"}),
        slow("qwen3_flatquant", "none", {"marlin_gemm"}),
        slow("qwen3_mixed", "checkpoint", {"marlin_gemm"}),
        slow("qwen3_moe_grouped", "checkpoint", {"moe_wna16_marlin_gemm"}),
        slow("qwen3_smooth", "none", {"marlin_gemm"}),
    ],
)
@apart
def test_modelslims_checkpoints_match_the_reference_backend(name, activations, kernels):
    model = str(Path(__file__).parents[1] / "fixtures" / "checkpoints" / f"modelslim_{name}")

    def logprobs(backend, prompt):
        profile = {"backend": backend, "weights": {"activations": activations}, "graph": {"sizes": [1]}}
        with engine(model, profile, dtype="bfloat16", poison=False) as e:
            [output] = e.generate([prompt], greedy(2, prompt_logprobs=0))
            ours = [
                float(step[token].logprob) for step, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
            ]
            return torch.tensor(ours), e.stats

    with emulated_gpu() as calls:
        ours, stats = logprobs("cuda", list(range(3, 40)))
    theirs, _ = logprobs("reference", list(range(3, 40)))
    assert (ours - theirs).abs().mean() < 0.1 * theirs.std()
    assert kernels <= set(calls)
    assert stats["graph_replays"] > 0
    assert not {"linear", "experts", "normalize"} & set(stats["portable_operations"])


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
