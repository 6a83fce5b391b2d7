"""The cuda backend without a GPU: its kernels in Triton's interpreter, and compiled for sm_90."""

import json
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
from runner_backends.cuda import CudaBackend, launches, tilings
from runner_backends.reference import ReferenceBackend
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.bridge.platforms.pending_attention import PendingAttentionBackend
from runner_core.conformance import operations
from runner_graph.pages import map_pages
from runner_plugins.formats.fp8.vllm_adapter import FormatConfig
from runner_strategies import KVCache, Lengths, Rotary, Scoring, Sequences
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
LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere
MOST_SPILLED = 256  # bytes; the widest attention was faster with that than with smaller tiles


def test_operations_at_real_sizes(monkeypatch):
    monkeypatch.setattr(type(CUDA), "dtypes", (torch.float16,))
    assert list(operations.wrong_operations(CUDA, REFERENCE)) == []


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, 19, 45]), st.integers(0, 200)), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (6, 2), (20, 1)]),
    st.sampled_from([(8, 8), (20, 12), (72, 64)]),
    st.builds(Scoring, scale=st.just(0.3), window=st.sampled_from([0, 70]), causal=st.booleans()),
    st.sampled_from([32, 9999]),
    st.builds(tilings.Tiling, st.just(64), st.sampled_from([32, 64]), st.just(4), st.just(2), clear=st.booleans()),
)
def test_attention_at_awkward_sizes_with_and_without_splits(requests, heads, sizes, scoring, worth_a_split, tiling):
    cache, sequences = paged(REFERENCE, requests, heads[1], *sizes, padding=2, latent=heads[1] == 1 and sizes[0] > 8)
    query = randn(len(sequences.slots), heads[0], sizes[0])
    splits = {"KEYS_WORTH_A_SPLIT": worth_a_split, "MOST_SPLITS": 4, "SPLITS_JOINED_AT_ONCE": 2}
    with mock.patch.multiple(launches, tilings_for=lambda *_: (tiling, tiling), **splits):
        ours, theirs = (backend.paged_attention(query, cache, sequences, scoring) for backend in (CUDA, REFERENCE))
    torch.testing.assert_close((ours.out, ours.lse), (theirs.out, theirs.lse), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [0, 75])
@pytest.mark.parametrize("step", [16, 32], ids=["steps of a block", "steps of two blocks"])
def test_steps_without_a_mask_lie_between_those_with_one(window, step):
    cache, sequences = paged(REFERENCE, [(9, 140)], 1, 16, 16)
    if window:  # the blocks before a window are freed, and may then hold anything
        cache.keys[sequences.block_table[0, :4]] = cache.values[sequences.block_table[0, :4]] = torch.nan
    operands = randn(9, 2, 16), cache, sequences, Scoring(scale=0.3, window=window)
    with mock.patch.object(launches, "tilings_for", return_value=[tilings.Tiling(16, step, 4, 2, clear=True)] * 2):
        ours = CUDA.paged_attention(*operands)
    cache.keys.nan_to_num_(), cache.values.nan_to_num_()
    theirs = REFERENCE.paged_attention(*operands)
    torch.testing.assert_close((ours.out, ours.lse), (theirs.out, theirs.lse), atol=1e-4, rtol=1e-4)


def test_slots_beyond_the_cache_stay_inside_it():
    memory = torch.zeros(4, 1, 16, 8)
    CUDA.write_kv(CUDA.kv_cache(memory[:2], 4, 4), randn(2, 1, 4), randn(2, 1, 4), torch.tensor([32, 63]))
    assert not memory[2:].any()


def far_apart(x, dimension):
    """A copy whose stride in this dimension fits int32, though twice that does not. Its gaps take no memory."""
    x, stride = x.movedim(dimension, 0).contiguous(), 2**30 + 2**20
    memory = torch.frombuffer(map_pages(len(x) * stride * x.itemsize, sparse=True), dtype=x.dtype)
    return memory.as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x).movedim(0, dimension)


@pytest.mark.parametrize("dimension", [0, 1, 2], ids=["blocks", "heads", "tokens"])
@apart  # an overflow would end the process
def test_offsets_beyond_int32(dimension):
    def results(backend, place):
        keys, values, query = (place(randn(3, 3, 16, seed=n, dtype=torch.float16), dimension % 2) for n in range(3))
        cache = backend.kv_cache(place(torch.zeros(3, 3, 3, 32, dtype=torch.float16), dimension), 16, 16)
        table, slots = torch.tensor([[2]], dtype=torch.int32), torch.arange(6, 9)
        sequences = Sequences(Lengths(torch.tensor([0, 3])), Lengths(torch.tensor([3])), table, slots)
        backend.rotate(query, slots, Rotary(randn(9, 16, dtype=torch.float16), interleaved=dimension == 1))
        backend.write_kv(cache, keys, values, slots)
        selected, index = torch.empty(3, 2, dtype=torch.int32), KVCache(cache.keys[:, :1], cache.keys[:, :1])
        backend.select_tokens(query, torch.ones(3, 3), index, sequences, selected)
        return [
            backend.attention(query, keys, values, Scoring(scale=0.3)).out,
            backend.paged_attention(query, cache, sequences, Scoring(scale=0.3), out=keys).out,
            selected.sort().values,
        ]

    torch.testing.assert_close(results(CUDA, far_apart), results(REFERENCE, lambda x, _: x), atol=1e-2, rtol=1e-2)


def compiled_layers(layers, folder, capability=90):
    script = Path(__file__).with_name("compile_for_sm90.py")
    variables = {"TRITON_CACHE_DIR": str(folder), "TRITON_INTERPRET": "0", "CAPABILITY": str(capability)}
    result = run(sys.executable, script, *layers, **variables)
    assert result.returncode == 0, result.stderr[-3000:]
    return zip(layers, map(json.loads, result.stdout.splitlines()), strict=True)


@pytest.mark.slow
def test_other_gpus_get_tilings_that_fit_their_shared_memory(tmp_path):
    layers = "gqa", "mla", "sparse", "expanded", "heads_of_256", "products"
    for layer, compiled in compiled_layers(layers, tmp_path, capability=89):
        assert max(kernel["shared"] for kernel in compiled["first"]) <= LEAST_SHARED_MEMORY, layer


@pytest.mark.parametrize(
    "layers",
    [
        ("gqa", "mla", "sparse", "expanded", "sampler"),
        slow(("mla_shard", "heads_of_64", "heads_of_96", "heads_of_256", "products", "products_awq")),
        slow(
            ("gqa_fp8_by_token", "gqa_int8_by_token", "gqa_fp8_static", "gqa_int8_static", "heads_of_256_int8_by_token")
        ),
        slow(("mla_int8_latent", "mla_fp8_by_token", "mla_fp8_static", "mla_int8_static", "sparse_fp8_by_token")),
    ],
    ids=["common", "others", "8-bit caches", "8-bit latent caches"],
)
def test_the_code_for_sm_90_is_efficient_and_all_compiled_in_a_layers_first_step(layers, tmp_path):
    """Loading a kernel fails if it needs more shared memory than an H100 has."""
    for layer, compiled in compiled_layers(layers, tmp_path):
        assert compiled["later"] == [], layer
        names = [kernel["name"] for kernel in compiled["first"]]
        if layer.startswith("products"):  # two tilings for each weight
            assert names.count("multiply") == (4 if layer == "products" else 6), layer
        else:
            assert 1 <= names.count("truncate" if layer == "sampler" else "attend") <= 2, layer
        may_spill = layer.startswith(("sparse", "heads_of_256")) or "8" in layer
        for kernel in compiled["first"]:
            assert kernel["spilled"] <= (MOST_SPILLED * (may_spill and kernel["name"] == "attend")), (layer, kernel)
            is_narrow = (
                layer.startswith(("mla_", "sparse_")) and "8" in layer
            )  # a rope key has fewer bytes than threads
            if kernel["name"] == "attend" or (kernel["name"] == "write_kv" and not is_narrow):
                assert not any("U16" in load for load in kernel["loads"]), (layer, kernel)
            if kernel["name"] == "attend":  # keys and values go to shared memory asynchronously, 16 bytes at a time
                copies = {"LDGSTS.E.BYPASS.128", *["LDGSTS.E.64"] * is_narrow}
                assert copies & set(kernel["loads"]), (layer, kernel)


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
