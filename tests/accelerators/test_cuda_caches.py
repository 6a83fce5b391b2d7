"""8-bit caches on our Triton kernels, in the interpreter, and on vLLM's, which are emulated."""

import inspect
import re

import pytest
import torch
from attrs import evolve

from runner_backends.cuda import CudaBackend, caches, kernels, launches
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.bench import PADDING, Bench
from runner_core.conformance.formats import CACHE_KINDS, FP8, cache_format
from runner_strategies import CacheEncoding, Lengths, Scoring
from support.marks import slow
from support.operands import randn
from vllm_kernels import emulated_gpu, with_vllm

REFERENCE, HALF = ReferenceBackend(None), torch.float16
REQUESTS = (1, 70), (3, 20), (0, 0)
# KV heads, key size, value size, and whether it is latent.
GQA, LATENT, INDEXER = (2, 24, 40, False), (1, 56, 48, True), (1, 24, 24, True)


def filled(backend, format, requests=REQUESTS, size=1.0):
    """A cache with tokens of many sizes, some beyond a fixed scale's range. The backend writes the last few."""
    site, bench = format.site, Bench(backend, format.site.dtype, format.site.dtype)
    cache, (sequences, _) = bench.quantized_cache(format, requests), bench.sequences(requests)
    tokens = len(sequences.slots)
    sizes = size * 2.0 ** (torch.arange(tokens) % 5 - 3)[:, None, None].to(site.dtype)
    keys, values = (bench.noise(tokens, cache.heads, lanes) * sizes for lanes in (cache.key_size, cache.value_size))
    for writer, part in ((REFERENCE, slice(-7)), (backend, slice(-7, None))):  # the interpreter is slow
        writer.write_kv(cache, keys[part], None if site.is_latent else values[part], sequences.slots[part])
    return cache, sequences


def assert_near(ours, theirs, tolerance):
    assert (ours.float() - theirs.float()).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("splits", [1, slow(2)])
@pytest.mark.parametrize("sizes", [GQA, LATENT], ids=["gqa", "latent"])
@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_writes_and_attention(kind, sizes, splits, monkeypatch):
    monkeypatch.setattr(launches, "KEYS_WORTH_A_SPLIT", 384 // splits)
    backend, format = CudaBackend(None), cache_format(kind, HALF, *sizes)
    (cache, sequences), (expected, _) = filled(backend, format), filled(REFERENCE, format)
    slots = sequences.slots[:-PADDING]
    torch.testing.assert_close(*(each.gather(slots // 64, slots % 64) for each in (cache, expected)), atol=0, rtol=0)

    query, scoring = randn(4 + PADDING, 6, sizes[1], dtype=HALF), Scoring(scale=0.3, soft_cap=20.0)
    sequences = evolve(sequences, visible=Lengths(torch.tensor([71, 0, 22, 23, 0, 0])))
    selected = torch.tensor([[19, -1, 3, 7]], dtype=torch.int32).repeat(len(query), 1)
    for options in [{}, {"selected": selected}][:splits]:
        ours = backend.paged_attention(query, cache, sequences, scoring, **options)
        theirs = REFERENCE.paged_attention(query, expected, sequences, scoring, **options)
        assert_near(ours.out[:4], theirs.out[:4], 3e-3)
        assert_near(ours.lse[:4].clamp(min=-9), theirs.lse[:4].clamp(min=-9), 1e-3)
    assert not backend.portable_operations


@pytest.mark.parametrize("kind", ["fp8_by_token", "int8_static", *map(slow, ["int8_by_token", "fp8_static"])])
def test_the_indexer(kind):
    backend, format, results = CudaBackend(None), cache_format(kind, HALF, *INDEXER), []
    for each in (backend, REFERENCE):
        selected, scores = torch.empty(4, 8, dtype=torch.int32), torch.empty(4, 8)
        each.select_tokens(randn(4, 5, 24, dtype=HALF), randn(4, 5), *filled(each, format), selected, scores)
        results.append((selected.sort().values, scores.sort().values))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.01)
    assert not backend.portable_operations


def test_codings_avoid_what_triton_3_6_cannot_compile():
    """That is a tuple within a tuple, and comparing a tuple that holds None. It comes with torch 2.11."""
    for kind in CACHE_KINDS:
        cache = Bench(CudaBackend(None), HALF, HALF).quantized_cache(cache_format(kind, HALF, *GQA))
        assert not any(isinstance(field, tuple) for _, coding in caches.stored_parts(cache) for field in coding)
    for module in (kernels.attention, kernels.rows, kernels.writes):
        assert not re.findall(r"coding is (?:not )?None", inspect.getsource(module)), module


def test_small_values_do_not_underflow_float16():
    backend = CudaBackend(None)
    cache, sequences = filled(backend, cache_format("fp8_by_token", HALF, 1, 16, 16, False), size=1e-3)
    operands = randn(4, 1, 16, dtype=HALF), cache, sequences, Scoring(scale=1.0)
    assert_near(backend.paged_attention(*operands).out, REFERENCE.paged_attention(*operands).out, 5e-3)


def test_fp8_is_rounded_as_torch_does():
    """Every FP8 number, every tie between two, and the neighbours of each tie."""
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    keys = torch.cat([numbers, ties, ties * 0.999, ties * 1.001, torch.tensor([449, 1e9, torch.inf])])
    keys, backend = torch.cat([keys, -keys])[None, None], CudaBackend(None)
    format = cache_format("fp8_static", torch.float32, 1, keys.shape[2], keys.shape[2], True)
    format = evolve(format, values=CacheEncoding(FP8, torch.ones(1, keys.shape[2])))
    cache = backend.quantized_cache(torch.zeros(1, 1, 1, format.value_bytes, dtype=torch.uint8), format)
    backend.write_kv(cache, keys, None, torch.tensor([0]))
    assert torch.equal(cache.values.float().flatten(), keys.clamp(-448, 448).to(FP8).float().flatten())


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_a_head_of_a_block_stays_in_its_own_bytes(kind):
    backend, format = CudaBackend(None), cache_format(kind, HALF, 2, 32, 32, False)
    memory = torch.zeros(3, 2, 2, 4, format.key_bytes + format.value_bytes, dtype=torch.uint8)  # it has two layers
    cache, keys = backend.quantized_cache(memory[:, 1], format), randn(4, 2, 32, dtype=HALF)
    backend.write_kv(cache, keys, keys, torch.arange(4, 8))
    assert memory.count_nonzero() == memory[1, 1].count_nonzero()
    memory[2, 1, 0] = memory[1, 1, 0]
    written, copied = (cache.gather(torch.full((4,), block), torch.arange(4)) for block in (1, 2))
    torch.testing.assert_close([part[:, 0] for part in copied], [part[:, 0] for part in written])


def test_flash_attention_takes_fp8_with_a_scale_for_each_head():
    by_head = cache_format("fp8_static", torch.bfloat16, 2, 64, 64, False)
    by_head = evolve(by_head, keys=CacheEncoding(FP8, by_head.keys.scale * torch.tensor([[1], [3]])))
    by_channel = evolve(by_head, values=CacheEncoding(FP8, by_head.values.scale * torch.linspace(1, 2, 64)))
    for capability, format, count in [(90, by_head, 1), (90, by_channel, 0), (89, by_head, 0)]:
        with emulated_gpu(capability) as calls:
            backend, query = with_vllm(), randn(4 + PADDING, 4, 64).to(FP8).bfloat16()
            operands = query, *filled(backend, format), Scoring(scale=0.2)
            ours, theirs = (each.paged_attention(*operands).out[:4] for each in (backend, REFERENCE))
        assert calls["fwd"] == count
        assert_near(ours, theirs, 0.01)


def test_flashmla_decodes_from_fp8_with_one_scale():
    two_scales = cache_format("fp8_static", torch.bfloat16, 1, 576, 512, True)
    one_scale, decode = (
        evolve(two_scales, keys=CacheEncoding(FP8, torch.full((1, 64), 0.01))),
        [(1, 70), (1, 3), (0, 0)],
    )
    with emulated_gpu() as calls:
        for format, requests, count in [(one_scale, decode, 1), (two_scales, decode, 0), (one_scale, REQUESTS, 0)]:
            backend, query = with_vllm(), randn(4 + PADDING, 16, 576).to(FP8).bfloat16()
            operands = query, *filled(backend, format, requests), Scoring(scale=0.1)
            calls.clear()
            ours, theirs = (each.paged_attention(*operands).out for each in (backend, REFERENCE))
            assert (calls["fwd_kvcache_mla_fp8"], ours.shape) == (count, theirs.shape)
            assert_near(ours[:2], theirs[:2], 0.01)
