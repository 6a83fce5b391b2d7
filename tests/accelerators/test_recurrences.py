"""The accelerators' recurrent operations against the reference backend. No result here comes from a device."""

import pytest
import torch
from attrs import evolve
from hypothesis import given, settings

from ascend.marks import emulated
from ascend.runtime import Device
from ascend.torch_operators import DeviceRules
from runner_backends.cuda import CudaBackend
from runner_backends.npu.backend import NpuBackend, NpuOptions
from runner_backends.reference import ReferenceBackend
from runner_strategies import Backend
from support.engines import engine, greedy, refused
from support.hybrid_drafters import HYBRID_PAIRS
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import assert_as_close_as_transformers, assert_matches, prompts
from support.ranks import apart
from support.recurrences import KINDS, Case, assert_same, cases
from vllm_kernels import emulated_gpu, with_vllm

REFERENCE = ReferenceBackend(None)
MIXED = Case("delta", (1, 3), (70, 2), key_heads=1, value_size=16, dtype=torch.float16, padding=2)
FORMS = {
    "mixed": MIXED,
    "decode": evolve(MIXED, decodes=(1, 1), prefills=(), form="decode graph", seed=1),
    "any length": evolve(MIXED, prefills=(9, 2, 3), form="graph", snapshots=1, state_dtype=torch.float16),
}


@pytest.mark.parametrize("kind", KINDS)
def test_with_static_shapes(kind):
    """Without vLLM, the cuda backend has the portable defaults and its own convolution."""

    @settings(max_examples=15)
    @given(cases(kind, longest=150, sizes=(1, 5, 16), dtype=torch.float32))
    def run(case):
        assert_same(case, case.run(CudaBackend(None)), case.run(REFERENCE), tolerance=2e-4)

    run()


@pytest.mark.parametrize("kind", ["delta", "kimi", "mamba"])
@pytest.mark.parametrize("form", FORMS)
def test_vllms_kernels_in_tritons_interpreter(kind, form):
    case = evolve(FORMS[form], kind=kind, group=1 if kind == "kimi" else 2)
    with emulated_gpu() as calls:
        backend = with_vllm(torch.float16)
        calls.clear()
        assert_same(case, case.run(backend), case.run(REFERENCE), tolerance=1e-2)
    assert bool(calls) == bool(backend.portable_operations) == (form == "mixed")  # the default only divides the batch


@pytest.mark.parametrize("form", ["mixed", "decode"])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32], ids=str)
@emulated
def test_ascends_operators_take_only_states_in_bfloat16(form, state_dtype):
    case = evolve(FORMS[form], key_size=128, value_size=128, dtype=torch.bfloat16, state_dtype=state_dtype)
    backend = NpuBackend(NpuOptions())
    arguments, pages = case.arguments()
    with DeviceRules():
        result = backend.delta_rule(*arguments)
    assert_same(case, (result, pages), case.run(REFERENCE), tolerance=2e-2)
    wanted = {"npu_recurrent_gated_delta_rule", *["npu_chunk_gated_delta_rule"] * (form == "mixed")}
    assert set(Device.current.calls) == (wanted if state_dtype == torch.bfloat16 else set())


@emulated
def test_an_option_turns_ascends_chunked_operator_off():
    case = Case("delta", (), (20,), key_size=128, value_size=128, dtype=torch.bfloat16, state_dtype=torch.bfloat16)
    backend = NpuBackend(NpuOptions(chunked_delta_rule=False))
    assert_same(case, case.run(backend), case.run(REFERENCE), tolerance=2e-2)
    assert backend.portable_operations == {Backend.delta_rule}


@pytest.mark.parametrize("family", ["qwen3_5", slow("nemotron_h"), slow("kimi_linear")])
@emulated
def test_a_hybrid_on_the_emulated_npu(family):
    sizes = {
        "qwen3_5": {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "nemotron_h": {"head_dim": 128, "num_experts_per_tok": 6},  # rounding would flip near ties between experts
        "kimi_linear": {"num_experts_per_tok": 6, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    }
    checkpoint = tiny_hybrid(family, **sizes[family])
    flags = {"dtype": "bfloat16", "block_size": 128, "max_model_len": 384, "max_num_batched_tokens": 192}
    flags |= {"mamba_ssm_cache_dtype": "bfloat16", "enable_prefix_caching": False}
    with engine(checkpoint, {"backend": "npu", "graph": {"sizes": [4]}}, **flags) as e:
        assert_as_close_as_transformers(checkpoint, e.generate(prompts(1, 125, 200), greedy(6)), torch.bfloat16)
        assert e.stats["graph_replays"] > 0
    wanted = {"npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule", "gqa, TND"}
    assert family != "qwen3_5" or wanted <= set(Device.current.calls)
    if family == "kimi_linear":
        flags["kv_cache_dtype"] = "int8_per_token_head"
        refused("8-bit latent cache beside recurrent layers", checkpoint, {"backend": "npu"}, **flags)


@pytest.mark.parametrize("name", ["mtp-qwen3_5", "mtp-nemotron_h"])
@pytest.mark.parametrize("mode", ["full_and_piecewise", "full"])
@pytest.mark.slow
@apart
def test_drafts_on_the_interpreted_cuda_backend(name, mode):
    pair, graph = HYBRID_PAIRS[name](), {"mode": mode, "sizes": [2], "token_sizes": [32]}
    with engine(pair.target, pair.profile(backend="cuda", graph=graph)) as e:
        assert_matches(pair.oracle, e.generate(prompts(1, 70), greedy(8, temperature=2.0, seed=11)), greedy=False)
        assert e.stats["drafted"] > e.stats["accepted"]
