"""The cpu backend's kernels for 8-bit KV caches, against the reference backend, for each instruction set."""

import pytest
import torch
from attrs import evolve

from runner_backends.cpu import library
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import CACHE_KINDS, FP8, cache_format
from runner_strategies import CacheEncoding, LatentProlog, Lengths, Norm, Rotary, Scoring, Weight
from support.operands import BLOCK, paged, randn

REFERENCE = ReferenceBackend(None)
REQUESTS = [(1, 130), (0, 5), (2, 15), (21, 60)]  # new and earlier tokens
# Heads, key size, value size, and whether it is latent. The last is an indexer's.
SHAPES = [(2, 64, 32, False), (3, 21, 10, False), (1, 96, 64, True), (1, 27, 21, True), (1, 32, 32, True)]
every_kind = pytest.mark.parametrize("kind", CACHE_KINDS)
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture(params=library.usable_instructions())
def cpu(request):
    backend = CpuBackend(CpuOptions(instructions=request.param, threads=1))
    yield backend
    assert not backend.portable_operations


def replayed(backend, run):
    with backend.graph_pool().record() as graph:
        result = run()
    assert graph.callbacks == 0
    graph.replay()
    return result


def empty_cache(format, blocks, backend=REFERENCE):
    """Its pages, in which each unwritten scale is NaN, and the cache in them."""
    size = format.key_bytes + format.value_bytes
    pages = torch.full((blocks, len(format.site.heads), BLOCK, size), 255, dtype=torch.uint8)
    return pages, backend.quantized_cache(pages, format)


def filled(format):
    """A cache that holds REQUESTS, and their sequences with one padding token."""
    site = format.site
    sizes = site.key_size + site.value_size * site.is_latent, site.value_size
    plain, sequences = paged(REFERENCE, REQUESTS, len(site.heads), *sizes, padding=1, latent=site.is_latent)
    keys, values = (part.transpose(1, 2).flatten(0, 1).to(site.dtype) for part in (plain.keys, plain.values))
    slots = torch.where(keys[:, 0, 0].isnan(), -1, torch.arange(len(keys)))
    _, cache = empty_cache(format, len(plain.keys))
    REFERENCE.write_kv(cache, keys, None if site.is_latent else values, slots)
    return cache, sequences


@every_kind
@every_shape
def test_stored_bytes_equal_the_portable_defaults(cpu, kind, shape):
    heads, key_size, value_size, latent = shape
    sizes, slots = torch.logspace(-4, 2, 40)[:, None, None], torch.arange(40).flip(0) - 3
    sizes[5] = 0
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        keys, values = ((randn(40, heads, size, seed=size) * sizes).to(dtype) for size in (key_size, value_size))
        operands = keys, None if latent else values, slots
        (ours, cache), (theirs, expected) = (empty_cache(cache_format(kind, dtype, *shape), 3) for _ in range(2))
        replayed(cpu, lambda cache=cache, operands=operands: cpu.write_kv(cache, *operands))
        REFERENCE.write_kv(expected, *operands)
        assert torch.equal(ours, theirs)
        blocks = torch.tensor([1, 0, 2], dtype=torch.int32)
        assert torch.equal(cpu.read_keys(cache, blocks, 3, 37), REFERENCE.read_keys(cache, blocks, 3, 37))
    with pytest.raises(IndexError, match="not within 3 blocks"):
        cpu.read_keys(cache, blocks, 3, 49)


@pytest.mark.parametrize("stored", [torch.int8, FP8])
def test_every_value_and_every_tie_is_rounded_as_torch_does(cpu, stored):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16).nan_to_num(0).view(BLOCK, 1, -1)
    format = cache_format("fp8_static", torch.bfloat16, 1, every.shape[2], every.shape[2], True)
    format = evolve(format, values=CacheEncoding(stored, torch.ones(1, 1).expand(every.shape[1:])))
    (ours, cache), (theirs, expected) = empty_cache(format, 1, cpu), empty_cache(format, 1)
    cpu.write_kv(cache, every, None, torch.arange(BLOCK))
    REFERENCE.write_kv(expected, every, None, torch.arange(BLOCK))
    assert torch.equal(ours, theirs)


def assert_attends_alike(cpu, query, cache, sequences, scoring, tolerance=1e-4, selected=None):
    ours = replayed(cpu, lambda: cpu.paged_attention(query, cache, sequences, scoring, selected=selected))
    theirs = REFERENCE.paged_attention(query, cache, sequences, scoring, selected=selected)
    torch.testing.assert_close((ours.out, ours.lse), (theirs.out, theirs.lse), atol=tolerance, rtol=tolerance)


@every_kind
@every_shape
def test_attention(cpu, kind, shape):
    cache, sequences = filled(cache_format(kind, torch.float32, *shape))
    for group, scoring in ((1, Scoring(scale=0.2)), (5, Scoring(scale=0.2, window=50, soft_cap=3.0))):
        query = randn(len(sequences.slots), shape[0] * group, shape[1])
        assert_attends_alike(cpu, query, cache, sequences, scoring)
    visible = Lengths(torch.tensor([77, 0, 9, *range(30, 51), 0]))
    assert_attends_alike(cpu, query, cache, evolve(sequences, visible=visible), Scoring(scale=0.2))


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_in_16_bits(cpu, kind, dtype):
    """The reference rounds keys and values to the model's type, and the kernels need not."""
    for shape in SHAPES[0], SHAPES[2]:
        cache, sequences = filled(cache_format(kind, dtype, *shape))
        query = randn(len(sequences.slots), shape[0] * 3, shape[1], dtype=dtype)
        assert_attends_alike(cpu, query, cache, sequences, Scoring(scale=0.1), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["fp8_by_token", "fp8_static"])
def test_fp8_is_read_rightly_when_subnormal_numbers_are_flushed(cpu, kind):
    """On AMD's processors that also switches to the way in which others read FP8."""
    if cpu.library.instructions == "portable":
        pytest.skip("this build converts FP8 and float16 through subnormal numbers")
    cache, sequences = filled(cache_format(kind, torch.float32, *SHAPES[0]))
    query, blocks = randn(len(sequences.slots), 6, 64), sequences.block_table[0]
    expected = REFERENCE.paged_attention(query, cache, sequences, Scoring(scale=0.2)).out
    torch.set_flush_denormal(True)
    try:
        out = cpu.paged_attention(query, cache, sequences, Scoring(scale=0.2)).out
        keys = cpu.read_keys(cache, blocks, 0, 131)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(keys, REFERENCE.read_keys(cache, blocks, 0, 131))


def test_fp8_with_zero_points_and_a_part_of_another_type(cpu):
    format = cache_format("int8_static", torch.float32, *SHAPES[0])
    for keys, values in (
        (evolve(format.keys, dtype=FP8), CacheEncoding(torch.float32)),
        (CacheEncoding(FP8), evolve(format.values, dtype=FP8)),
    ):
        cache, sequences = filled(evolve(format, keys=keys, values=values))
        assert_attends_alike(cpu, randn(len(sequences.slots), 4, 64), cache, sequences, Scoring(scale=0.2))


@every_kind
@pytest.mark.parametrize("shape", SHAPES[3:], ids=str)
def test_selection_and_attention_over_it(cpu, kind, shape):
    cpu.library.threads = 2
    cache, sequences = filled(cache_format(kind, torch.float32, *shape))
    query, gains = randn(len(sequences.slots), 9, shape[1]), randn(len(sequences.slots), 9)
    (ours, theirs), scores = torch.empty(2, len(query), 20, dtype=torch.int32), torch.empty(2, len(query), 20)
    replayed(cpu, lambda: cpu.select_tokens(query, gains, cache, sequences, ours, scores[0]))
    REFERENCE.select_tokens(query, gains, cache, sequences, theirs, scores[1])
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-4)
    assert_attends_alike(cpu, query, cache, sequences, Scoring(scale=0.2), selected=ours)


@every_kind
def test_latent_prolog(cpu, kind):
    def prolog_for(backend):
        return LatentProlog(
            down=backend.pack(Weight(randn(1, 27, 9) / 3)),
            query_norm=None,
            query_up=backend.pack(Weight(randn(1, 4 * (7 + 6), 9))),
            absorb=backend.pack(Weight(randn(4, 21, 7))),
            latent_norm=Norm(randn(21), 1e-6, randn(21, seed=1)),
            rotary=Rotary(randn(30, 6), interleaved=True),
            heads=4,
        )

    format, prolog = cache_format(kind, torch.float32, *SHAPES[3]), prolog_for(cpu)
    (_, cache), (_, expected) = empty_cache(format, 2), empty_cache(format, 2)
    operands, slots = (randn(4, 9), torch.tensor([20, 21, 0, 3])), torch.tensor([17, 18, -1, 16])
    ours = replayed(cpu, lambda: cpu.latent_prolog(*operands, prolog, cache, slots))
    theirs = REFERENCE.latent_prolog(*operands, prolog_for(REFERENCE), expected, slots)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(REFERENCE.read_keys(c, torch.tensor([1]), 0, 3) for c in (cache, expected)))
