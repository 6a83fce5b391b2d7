"""The cuda backend without a GPU: its kernels in Triton's interpreter, and compiled for sm_90."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import EngineArgs
from vllm.model_executor.models import ModelRegistry

import runner_core
from runner_backends.cuda import CudaBackend, launches
from runner_backends.reference import ReferenceBackend
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.bridge.platforms.pending_attention import PendingAttentionBackend
from runner_core.conformance import operations
from runner_plugins.formats.fp8.vllm_adapter import FormatConfig
from runner_strategies import Scoring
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


def test_making_the_backend_does_not_open_the_device(monkeypatch):
    """A server's parent process makes one to check the configuration, and must be left without a context."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("_lazy_init", "is_available"):  # the second starts the driver, after which a fork cannot use it
        monkeypatch.setattr(torch.cuda, name, mock.Mock(side_effect=AssertionError(name)))
    assert CudaBackend(None).device == torch.device("cuda", 0)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert CudaBackend(None).device == torch.device("cuda", 1)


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
