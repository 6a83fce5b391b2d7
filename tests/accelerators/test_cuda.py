"""The cuda backend without a GPU: its kernels in Triton's interpreter, and compiled for sm_90."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import EngineArgs
from vllm.model_executor.models import ModelRegistry

import runner_core
from runner_backends.cuda import CudaBackend, launches, vllm_adapter
from runner_backends.reference import ReferenceBackend
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.bridge.platforms.pending_attention import PendingAttentionBackend
from runner_core.conformance import operations
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule
from runner_graph.interception import NoHostReads
from runner_plugins.formats.fp8.vllm_adapter import FormatConfig
from runner_strategies import Activation, Backend, InputQuantization, Norm, Scoring, Weight
from support.checkpoints import tiny
from support.drafters import served
from support.engines import arguments_for, engine, greedy
from support.marks import slow
from support.operands import paged, randn
from support.oracle import assert_matches, prompts
from support.processes import run
from support.quantized import quantized
from support.ranks import apart

CUDA, REFERENCE = CudaBackend(None), ReferenceBackend(None)
H100_SHARED_MEMORY = 227 * 1024


def test_operations_at_real_sizes(monkeypatch):
    monkeypatch.setattr(CudaBackend, "dtypes", (torch.float16,))
    assert list(operations.wrong_operations(CUDA, REFERENCE)) == []


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, 19]), st.integers(0, 200)), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (6, 2), (20, 1)]),
    st.sampled_from([(8, 8), (20, 12), (72, 64)]),
    st.builds(Scoring, scale=st.just(0.3), window=st.sampled_from([0, 70]), causal=st.booleans()),
    st.sampled_from([32, 9999]),
)
def test_attention_at_awkward_sizes_with_and_without_splits(requests, heads, sizes, scoring, worth_a_split):
    cache, sequences = paged(REFERENCE, requests, heads[1], *sizes, padding=2, latent=heads[1] == 1 and sizes[0] > 8)
    query = randn(len(sequences.slots), heads[0], sizes[0])
    with mock.patch.multiple(launches, KEYS_WORTH_A_SPLIT=worth_a_split, MOST_SPLITS=2):
        ours, theirs = (backend.paged_attention(query, cache, sequences, scoring) for backend in (CUDA, REFERENCE))
    torch.testing.assert_close((ours.out, ours.lse), (theirs.out, theirs.lse), atol=1e-4, rtol=1e-4)


def test_slots_beyond_the_cache_stay_inside_it():
    memory = torch.zeros(4, 1, 16, 8)
    launches.write_cache(memory[:2], randn(2, 1, 8), torch.tensor([32, 63]))
    assert not memory[2:].any()


def test_the_kernels_compile_for_sm_90(tmp_path):
    result = run(sys.executable, Path(__file__).with_name("compile_for_sm90.py"), TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    assert {name for name, _ in compiled} == {"attend", "join_splits", "write_cache", "rotate", "rank_keys"}
    assert max(int(shared) for _, shared in compiled) <= H100_SHARED_MEMORY


@pytest.mark.slow
def test_the_conformance_kit():
    runner_core.check(backend="cuda")


@pytest.mark.parametrize("name", ["llama", slow("mtp-sfa")])
def test_through_vllm(name):
    pair, profile = served(name)
    with engine(pair.target, {**profile, "backend": "cuda", "graph": {"sizes": [2]}}) as e:
        assert_matches(pair.oracle, e.generate(prompts(1, 18), greedy(3)))
        assert e.stats["graph_replays"] > 0


@torch.inference_mode()
def test_a_steady_decode_step_reads_nothing_on_the_host():
    with engine(tiny("llama"), {"backend": "cuda", "graph": {"sizes": [2]}}) as e:
        sampling = SamplingOptions(temperature=0.8, top_p=0.9, presence_penalty=0.5, logprobs=2)
        e.runner.execute(Schedule(tokens={"a": 3}, added=[NewRequest("a", [5, 6, 7], 3, 0, [[1]], sampling)]))
        e.runner.sample()
        with NoHostReads():
            e.runner.execute(Schedule(tokens={"a": 1}, continuing=Progress(["a"], [3], [None])))
            result = e.runner.sample()
        assert (len(result.tokens()[0]), e.stats["graph_replays"]) == (1, 1)


def test_vllms_kernels_are_called_as_their_signatures_allow(monkeypatch):
    """They need a GPU, so each is a mock with the real one's signature."""
    x, backend, mocks = randn(4, 128, dtype=torch.float16), CudaBackend(None), []

    def replace(owner, name, result=None):
        mocks.append(mock.create_autospec(getattr(owner, name), return_value=result))
        monkeypatch.setattr(owner, name, mocks[-1])

    for name, result in {"rms_norm": None, "fused_add_rms_norm": None, "cutlass_scaled_mm": x}.items():
        replace(vllm_adapter.ops, name, result)
    for name in ("scaled_int8_quant", "scaled_fp8_quant"):
        replace(vllm_adapter.ops, name, (x, x))
    for name, result in {
        "per_token_group_quant_fp8": (x, x),
        "w8a8_triton_block_scaled_mm": x,
        "fused_experts": x,
    }.items():
        replace(vllm_adapter, name, result)
    vllm_adapter.register(backend=backend, config=None)

    norm, values, ids = Norm(torch.ones(128), 1e-6), torch.ones(1, 128, 128), torch.tensor([[0, -1]] * 4)
    backend.normalize(x, norm)
    backend.add_normalize(x, x, norm)
    for weight in (
        Weight(values.to(torch.int8), torch.ones(1, 128, 1), (1, 128)),
        Weight(values.to(torch.float8_e4m3fn), torch.ones(1, 128, 1), (1, 128)),
        Weight(values.to(torch.float8_e4m3fn), torch.ones(1, 1, 1), (128, 128)),
    ):
        backend.linear(x, weight)
        backend.experts(x, ids.float(), ids, weight, weight, None)
    assert all(kernel.called for kernel in mocks)
    call = vllm_adapter.fused_experts.call_args
    assert call.kwargs["expert_map"][call.args[4]].tolist() == ids.tolist()
    assert set(vllm_adapter.GATED) == set(Activation)
    assert backend.portable_operations == set()

    rounded = evolve(weight, input_quantization=InputQuantization(torch.int8))
    backend.linear(x, rounded)
    backend.normalize(x, evolve(norm, centred=True))
    assert backend.portable_operations == {Backend.linear, Backend.normalize}


@apart
def test_the_worker_adopts_a_configuration_made_for_vllms_own():
    arguments = arguments_for(quantized(tiny("deepseek_v32"), "block_fp8")[0])
    config = EngineArgs(**{**arguments, "worker_cls": "none", "compilation_config": {"mode": 3}}).create_engine_config()
    with mock.patch.object(cuda_platform.current_platform, "is_cuda", return_value=True):
        cuda_platform.adopt(config)
    assert config.kernel_config.moe_backend == "triton"
    assert config.compilation_config.mode == 0
    assert config.attention_config.backend.get_class() is PendingAttentionBackend
    assert isinstance(config.quant_config, FormatConfig)
    assert ModelRegistry.models["DeepseekV32MTPModel"].load_model_cls().__name__ == "DeepSeekMTP"
