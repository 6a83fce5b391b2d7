"""8-bit KV caches on the npu backend, against the reference. The device is emulated."""

import weakref
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from attrs import evolve

from ascend.marks import emulated
from ascend.runtime import Device
from ascend.torch_operators import DeviceRules
from runner_backends.npu import NpuBackend, widening
from runner_backends.npu.backend import NpuOptions
from runner_backends.npu.encoded import EncodedCache
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import CACHE_KINDS, cache_format, quantized_weight
from runner_core.conformance.operations import Bench
from runner_graph import Graph
from runner_strategies import Backend, LatentProlog, Lengths, ModelInputs, ModelOutput, Refusal, Scoring

BF16 = torch.bfloat16
GQA, LATENT, INDEX = (2, 64, 64, False), (1, 576, 512, True), (1, 128, 128, True)
DECODE, PREFILL = ((1, 140), (0, 0), (3, 127), (2, 0)), ((1, 140), (0, 0), (40, 100), (20, 0))
PLAIN = Scoring(scale=0.1)
INT8_KINDS = [kind for kind in CACHE_KINDS if kind.startswith("int8")]


@torch.inference_mode()
def operators_of(case, kind, sizes, requests, *arguments, dtype=BF16, portable=(), tolerance=0.02, **options):
    """Runs a case on both backends and compares the results. Returns the emulated operators that it called."""
    npu, results = NpuBackend(NpuOptions(**options)), []
    Device.current.calls.clear()
    for backend, own_type in ((ReferenceBackend(None), torch.float32), (npu, dtype)):
        bench = Bench(backend, own_type, dtype)
        cache = bench.quantized_cache(cache_format(kind, own_type, *sizes), requests)
        step = case(bench, cache, *bench.sequences(requests), *arguments)
        with DeviceRules() if backend is npu else nullcontext():
            results.append(step())
    for theirs, ours in zip(*results, strict=True):
        assert torch.equal(ours.isfinite(), finite := theirs.isfinite())
        assert (ours - theirs)[finite].norm() <= tolerance * theirs[finite].norm(), (kind, sizes, arguments)
    assert npu.portable_operations == set(portable)
    return set(Device.current.calls)


def fill(bench, cache, sequences):
    keys, values = (bench.noise(len(sequences.slots), cache.heads, size) for size in (cache.key_size, cache.value_size))
    with DeviceRules() if isinstance(bench.backend, NpuBackend) else nullcontext():
        bench.backend.write_kv(cache, keys, None if cache.format.site.is_latent else values, sequences.slots)
    return sequences.query_starts.on_host()[-1]


def attend(bench, cache, sequences, _, scoring=PLAIN, share=False, selects=0):
    tokens = fill(bench, cache, sequences)
    query = bench.noise(tokens + 2, 4, cache.key_size)  # with padding
    starts = sequences.query_starts.device
    later = starts[1:].repeat_interleave(starts.diff()) - 1 - torch.arange(tokens)
    seen = torch.cat([sequences.kv_lens.device.repeat_interleave(starts.diff()) - later, torch.zeros(2).long()])
    selected = (seen[:, None] - 1 - 2 * torch.arange(selects)).clamp(min=-1).int() if selects else None
    sequences = evolve(sequences, visible=Lengths(seen // 2)) if share else sequences

    def step():
        result = bench.backend.paged_attention(query, cache, sequences, scoring, selected=selected)
        return [result.out[:tokens], *([result.lse[:tokens]] if share else [])]

    return step


def index(bench, cache, sequences, _):
    tokens = fill(bench, cache, sequences)
    query, weights, out = bench.noise(tokens, 4, 128), bench.noise(tokens, 4).abs(), torch.empty(tokens, 1).int()

    def step():
        bench.backend.select_tokens(query, weights, cache, sequences, out)
        return [out.float()]

    return step


@emulated
def test_scales_by_channel_go_to_the_decode_kernel():
    for dtype in (BF16, torch.float16):
        assert "int8, BNSD" in operators_of(attend, "int8_static", GQA, DECODE, dtype=dtype)
    operators_of(attend, "int8_static", GQA, DECODE, Scoring(scale=0.1, causal=False))
    assert "int8, BNSD, lse" in operators_of(attend, "int8_static", GQA, PREFILL, PLAIN, True)
    assert "gqa, TND" in operators_of(attend, "int8_static", GQA, PREFILL)
    assert "sparse_mode 4" in operators_of(attend, "int8_static", GQA, DECODE, Scoring(scale=0.1, window=9))


@emulated
def test_other_caches_are_widened_for_the_16_bit_operators():
    for most in (widening.MOST_BYTES, 1):  # in one piece, and request by request
        widening.MOST_BYTES = most
        for share in (False, True):
            lse = ", lse" * share
            assert f"gqa, TND{lse}" in operators_of(attend, "int8_by_token", GQA, PREFILL, PLAIN, share)
            for kind in INT8_KINDS:
                route = "latent, TND, lse" if share else "latent, TND_NTD"
                assert route in operators_of(attend, kind, LATENT, DECODE, PLAIN, share)
        assert "npu_sparse_flash_attention" in operators_of(attend, "int8_latent", LATENT, PREFILL, PLAIN, False, 32)
        for kind in INT8_KINDS:
            assert "npu_lightning_indexer" in operators_of(index, kind, INDEX, DECODE)


@emulated
def test_only_one_widened_copy_is_alive_at_a_time():
    widen, copies = EncodedCache.widened, []

    def widened(cache, blocks):
        assert all(earlier() is None for earlier in copies)
        copies.append(weakref.ref(copy := widen(cache, blocks)))
        return copy

    EncodedCache.widened, widening.MOST_BYTES = widened, 1
    for case, sizes in ((attend, GQA), (index, INDEX)):
        copies.clear()
        operators_of(case, "int8_by_token", sizes, DECODE)
        assert len(copies) > 1


@emulated
def test_the_portable_defaults_read_it_without_the_ai_cpu():
    def read(bench, cache, sequences, _):
        fill(bench, cache, sequences)
        return lambda: [bench.backend.read_keys(cache, sequences.block_table[0], 100, 141)]

    for kind, sizes in product(INT8_KINDS, (GQA, LATENT, INDEX)):
        if (kind, sizes) != ("int8_latent", GQA):
            operators_of(read, kind, sizes, DECODE, portable=[Backend.read_keys], tolerance=0.004)
    operators_of(attend, "int8_latent", LATENT, DECODE, PLAIN, False, 4, portable=[Backend.paged_attention])


@emulated
@torch.inference_mode()
def test_a_graph_writes_and_reads_it_with_each_steps_lengths():
    steps = ((1, 0), (0, 0), (0, 0)), ((1, 140), (2, 127), (1, 3)), ((1, 200), (1, 1), (0, 0))
    for kind, sizes, most, route in (
        ("int8_static", GQA, 1 << 28, "int8, BNSD"),
        ("int8_by_token", GQA, 1 << 28, "gqa, TND"),
        ("int8_latent", LATENT, 1 << 28, "latent, TND_NTD"),
        ("int8_by_token", GQA, 1, None),  # the copy would be too large
    ):
        widening.MOST_BYTES, backend = most, NpuBackend(NpuOptions())
        bench = Bench(backend, BF16, BF16)
        cache = bench.quantized_cache(cache_format(kind, BF16, *sizes), steps[1])
        inputs = [graph_inputs(bench, cache, requests) for requests in steps]
        forward = partial(write_and_attend, backend, cache)
        graph = Graph(forward, inputs[0], backend.graph_pool(), host_params=True)
        assert backend.portable_operations == (set() if route else {Backend.paged_attention})
        for step in inputs[1:]:
            Device.current.calls.clear()
            graph.copy_inputs(step)
            graph.run_tasks()
            tokens = step.metadata[0].query_starts.on_host()[-1]
            replayed = graph.replay().hidden[:tokens].clone()
            assert route is None or route in Device.current.calls
            torch.testing.assert_close(replayed, forward(step).hidden[:tokens], atol=0.02, rtol=0.02)


def graph_inputs(bench, cache, requests):
    """Four tokens with their padding. The requests' earlier tokens are in the cache."""
    sequences, _ = bench.sequences(requests)
    fill(bench, cache, sequences)
    ends = sequences.kv_lens.device.cumsum(0)
    slots = torch.cat([sequences.slots[end - new : end] for end, (new, _) in zip(ends, requests, strict=True)])
    sequences = evolve(sequences, slots=torch.cat([slots, torch.full((4 - len(slots),), -1)]))
    sequences.query_starts.longest_run = None
    return ModelInputs(torch.arange(4), torch.arange(4), bench.noise(4, 2, cache.key_size), (sequences,))


def write_and_attend(backend, cache, step):
    (sequences,), keys = step.metadata, step.hidden[:, : cache.heads]
    backend.write_kv(cache, keys, None if cache.format.site.is_latent else keys, sequences.slots)
    return ModelOutput(out := backend.paged_attention(step.hidden, cache, sequences, PLAIN).out, out)


@emulated
def test_a_block_stays_in_its_page():
    backend = NpuBackend(NpuOptions())
    for kind, sizes in (("int8_static", GQA), ("int8_by_token", GQA), ("int8_by_token", LATENT)):
        format, (heads, key_size, value_size, latent) = cache_format(kind, BF16, *sizes), sizes
        widths = (format.value_bytes, format.key_bytes) if latent else (format.value_bytes + format.key_bytes,)
        pages = [torch.zeros(4, heads, 128, width, dtype=torch.uint8) for width in widths]
        cache = backend.quantized_cache(pages[0], format, *pages[1:])
        keys, values = (torch.randn(128, heads, size).to(BF16) for size in (key_size, value_size))
        backend.write_kv(cache, keys, None if latent else values, 128 + torch.arange(128))
        for tensor in pages:
            assert tensor.flatten(1).any(1).tolist() == [False, True, False, False]
            tensor[3] = tensor[1]
        for copied, original in zip(*(cache.gather(torch.tensor([b]), torch.arange(128)) for b in (3, 1)), strict=True):
            assert torch.equal(copied, original)


def prolog(bench, cache, sequences, positions):
    backend, hidden = bench.backend, bench.noise(len(positions), 1024)
    unpacked = LatentProlog(
        down=quantized_weight("w8a8", (1, 1536 + 576, 1024)),
        query_norm=bench.norm(1536),
        query_up=quantized_weight("w8a8", (1, 192, 1536)),
        absorb=evolve(bench.weight(512, 128), use="per_head"),
        latent_norm=bench.norm(512),
        rotary=bench.rotary(64, True),
        heads=1,
    )
    prepared = backend.prepare_prolog(unpacked, bench.prepare)

    def step():
        query, _ = backend.latent_prolog(hidden, positions, prepared, cache, sequences.slots)
        return [backend.paged_attention(query[:9], cache, sequences, Scoring(scale=0.05)).out]

    return step


@emulated
def test_the_fused_prolog_fills_an_int8_cache():
    for kind in ("int8_latent", "int8_by_token"):
        assert "npu_mla_prolog_v3" in operators_of(prolog, kind, LATENT, ((4, 0), (5, 0)), tolerance=0.04)
    operators_of(prolog, "int8_static", LATENT, ((4, 0), (5, 0)), tolerance=0.04, portable=[Backend.latent_prolog])


@emulated
def test_rope_keeps_the_order_of_lanes_that_have_scales_of_their_own():
    def rotate(bench, cache, sequences, positions):
        x, rotary = bench.noise(len(positions), 2, 64), bench.rotary(32, interleaved=True)
        return lambda: [bench.backend.rotate(x, positions, rotary) or x]

    assert operators_of(rotate, "int8_static", GQA, DECODE) == {"npu_mrope"}


@emulated
def test_what_it_cannot_hold_is_refused():
    for kind, sizes, options, message in (
        *((kind, GQA, {}, "KV cache only as int8, not FP8") for kind in CACHE_KINDS if kind not in INT8_KINDS),
        ("int8_latent", LATENT, {"kv_nz": True}, "turn kv_nz off"),
        ("int8_latent", GQA, {}, "keys and values of one size"),
    ):
        with pytest.raises(Refusal, match=f"the npu backend .*{message}"):
            NpuBackend(NpuOptions(**options)).check_cache_format(cache_format(kind, BF16, *sizes))
