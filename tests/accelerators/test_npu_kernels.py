"""The npu backend's kernels, one at a time, against the reference. The device is emulated."""

from contextlib import nullcontext

import pytest
import torch
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from ascend.marks import emulated
from ascend.runtime import Device
from ascend.torch_operators import DeviceRules
from runner_backends.npu import NpuBackend, weights
from runner_backends.npu.backend import NpuOptions
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.requests import Requests
from runner_backends.npu.schemes import BY_TOKEN
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.operations import PADDING, TOKENS, Bench
from runner_core.packing import Packer
from runner_strategies import LatentProlog, Lengths, Norm, Routing, Scoring, Sequences, Weight


@torch.inference_mode()
def operators_of(case, *arguments, dtype=torch.bfloat16, tolerance=0.04, packing="always", **options):
    """Runs a case on both backends and compares the results. Returns the emulated operators that it called."""
    npu = NpuBackend(NpuOptions(**options))
    bench = Bench(npu, dtype, dtype)
    bench.prepare = Packer(npu, packing).prepare
    Device.current.calls.clear()
    results = case(bench, *arguments), case(Bench(ReferenceBackend(None), torch.float32, dtype), *arguments)
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max(), arguments
    assert not npu.portable_operations
    return set(Device.current.calls)


def paged(bench, heads, sizes, scoring, starts=(0, 1, 1, 4, 9), padding=PADDING):
    cache, sequences = bench.filled(*sizes, latent=sizes[1] > sizes[2])
    sequences = evolve(sequences, query_starts=Lengths(torch.tensor(starts)))
    query = bench.noise(starts[-1] + padding, heads, sizes[1])
    return [bench.backend.paged_attention(query, cache, sequences, scoring).out[: starts[-1]]]


def unpaged(bench, size, scoring):
    result = bench.backend.attention(*(bench.noise(tokens, 2, size) for tokens in (20, 50, 50)), scoring)
    return [result.out, result.lse]


@emulated
def test_attention_by_head_size_window_and_query_length():
    plain, window, latent = Scoring(scale=0.2), Scoring(scale=0.2, window=3), (1, 576, 512)
    for size in (64, 96, 256):
        assert "sparse_mode 3" in operators_of(paged, 4, (2, size, size), plain)
        assert "sparse_mode 4" in operators_of(paged, 4, (2, size, size), window)
        operators_of(unpaged, size, window)
    one_each = 0, 1, 1, 2, 3
    assert "sparse_mode 0" in operators_of(paged, 4, (2, 64, 64), plain, one_each, 1)
    assert "sparse_mode 4" in operators_of(paged, 4, (2, 64, 64), window, one_each, 1)
    for causal in (True, False):  # queries and padding of more than 16 tokens, and heads that are no power of two
        operators_of(paged, 5, latent, Scoring(scale=0.1, causal=causal), (0, 40, 40, 57, 62), 70)


@settings(deadline=None)
@given(
    requests=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), min_size=1, max_size=6),
    padding=st.integers(0, 300),
    most=st.sampled_from([16, 1000]),
)
def test_each_token_keeps_its_blocks_and_keys_when_requests_are_cut(requests, padding, most):
    new, cached = torch.tensor(requests).T
    tokens = max(int(new.sum()) + padding, 1)
    table = torch.arange(1, len(new) + 1, dtype=torch.int32)[:, None]
    sequences = Sequences(Lengths(torch.nn.functional.pad(new.cumsum(0), (1, 0))), Lengths(new + cached), table, table)
    cut = Requests(sequences, tokens, most, causal=True)
    given = cut.complete({"block_table": cut.block_table(NpuCache(table, table))})
    found, before = [], 0
    for (block,), end, length in zip(
        given["block_table"].tolist(), given["actual_seq_lengths"], given["actual_seq_lengths_kv"], strict=True
    ):
        assert 0 < end - before <= min(most, length)
        found += [(block, position) for position in range(length - (end - before), length)]
        before = end
    real = [(row + 1, start + index) for row, (count, start) in enumerate(requests) for index in range(count)]
    assert found[: len(real)] == real
    assert [block for block, _ in found[len(real) :]] == [0] * (tokens - len(real))


def maybe_w8a8(bench, outputs, inputs, in_int8):
    weight = bench.weight(outputs, inputs, eight_bit=in_int8)
    return evolve(weight, input_quantization=BY_TOKEN) if in_int8 else weight


def prolog(bench, down_in_int8, up_in_int8, query_rank=1536, nope=128):
    """A backend may reorder the rope lanes, so this compares attention over what the prolog wrote."""
    backend, cache, (sequences, positions) = bench.backend, bench.cache(1, 576, 512, True), bench.sequences()
    unpacked = LatentProlog(
        down=maybe_w8a8(bench, query_rank + 576, 1024, down_in_int8),
        query_norm=bench.norm(query_rank) if query_rank else None,
        query_up=maybe_w8a8(bench, 2 * (nope + 64), query_rank or 1024, up_in_int8),
        absorb=evolve(bench.weight(512, nope, 2), use="per_head"),
        latent_norm=bench.norm(512),
        rotary=bench.rotary(64, True),
        heads=2,
    )
    prepared, hidden = backend.prepare_prolog(unpacked, bench.prepare), bench.noise(len(positions), 1024)
    query, source = backend.latent_prolog(hidden, positions, prepared, cache, sequences.slots)
    return [source, backend.paged_attention(query[-TOKENS:], cache, sequences, Scoring(scale=0.05)).out]


@emulated
def test_the_prolog_in_int8_and_for_sizes_that_its_operator_declines():
    for arguments in ((True, True), (False, True, 2048, 192)):
        assert "npu_mla_prolog_v3" in operators_of(prolog, *arguments, tolerance=0.06)
    in_steps = {"npu_kv_rmsnorm_rope_cache", "npu_interleave_rope", "npu_transpose_batchmatmul"}
    assert in_steps <= operators_of(prolog, False, False, 0, kv_nz=True)
    assert in_steps <= operators_of(prolog, True, True, 64, dtype=torch.float16, tolerance=0.06)


def in_int8(bench, outputs, inputs, matrices, block):
    if block is None:
        return bench.weight(outputs, inputs, matrices)
    rows, span = block[0], block[1] or inputs
    scales = bench.noise(matrices, -(-outputs // rows), -(-inputs // span)).float().abs() / 40 / inputs**0.5
    values = bench.weight(outputs, inputs, matrices, eight_bit=True).values
    return Weight(values, scales, (rows, span), input_quantization=None if block[1] else BY_TOKEN)


def linear(bench, outputs, inputs, block):
    weight = bench.prepare(in_int8(bench, outputs, inputs, 1, block))
    return [bench.backend.linear(bench.noise(3, inputs), weight, bench.noise(outputs).float())]


def experts(bench, held, block, routing=Routing(top_k=3, renormalize=True)):  # noqa: B008
    backend, local_ids = bench.backend, torch.tensor([*range(held), *[-1] * (8 - held)], dtype=torch.int32)
    routed = backend.route(bench.noise(9, 8).float(), evolve(routing, local_ids=local_ids))
    gate_up, down = (bench.prepare(in_int8(bench, *sizes, held, block)) for sizes in ((128, 96), (96, 64)))
    return [backend.experts(bench.noise(9, 96), *routed, gate_up, down, None)]


@emulated
def test_products_by_format_and_packing():
    by_channel = 1, None
    for packing, dtype in (("always", torch.bfloat16), ("always", torch.float16), ("never", torch.bfloat16)):
        how = {"packing": packing, "dtype": dtype}
        for block in ((32, 32), (1, 64)):
            assert operators_of(linear, 80, 160, block, **how) >= {"npu_weight_quant_batchmatmul"}
        for outputs, block in ((80, (32, None)), (70000, by_channel), (1, by_channel)):
            assert operators_of(linear, outputs, 32, block, **how) >= {"npu_quant_matmul"}
        operators_of(linear, 1, 32, None, **how)
        assert "npu_grouped_matmul" in operators_of(experts, 4, (32, 32), **how)
        assert "npu_grouped_matmul" not in operators_of(experts, 1, by_channel, **how)
        used = operators_of(experts, 4, by_channel, **how)
        assert ("npu_grouped_matmul_swiglu_quant_v2" in used) == (packing == "always")
        assert ("npu_dynamic_quant" in used) == (packing == "never")
    operators_of(experts, 8, None, Routing(top_k=2, groups=2, top_groups=1, scale=16.0))
    operators_of(experts, 8, None, Routing(top_k=2, renormalize=True, scale=2.5))


@emulated
def test_a_layer_norm_with_a_bias():
    def case(bench):
        norm = Norm(bench.noise(128).float(), 1e-6, bench.noise(128).float(), centred=True)
        return [bench.backend.normalize(bench.noise(5, 128) + 3, norm)]

    operators_of(case)


@emulated
def test_the_portable_defaults_read_a_cache_in_nz_without_the_ai_cpu():
    results = []
    for backend in (NpuBackend(NpuOptions(kv_nz=True, paged_attention=False)), ReferenceBackend(None)):
        bench = Bench(backend, torch.bfloat16, torch.bfloat16)
        (cache, sequences), query = bench.filled(1, 576, 512, True), bench.noise(TOKENS, 2, 576)
        selected = torch.empty(TOKENS, 4, dtype=torch.int32)
        with DeviceRules() if not results else nullcontext():
            out = backend.paged_attention(query, cache, sequences, Scoring(scale=0.1)).out
            backend.select_tokens(query, bench.noise(TOKENS, 2).abs(), cache, sequences, selected)
            results.append(
                (out, backend.read_keys(cache, sequences.block_table[0], 100, 301), selected.float().sort().values)
            )
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@emulated
def test_the_emulation_catches_a_view_that_is_cast_to_nz():
    def pack_a_view(weight, dtype):
        if weight.use != "product":
            return weight
        matrix = weight.values.mT.contiguous()[0]
        return evolve(weights.operand(weight, dtype), values=torch.ops.npu.npu_format_cast(matrix, weights.NZ))

    weights.pack = pack_a_view
    for case, *arguments in ((linear, 32, 32, None), (linear, 32, 32, (1, None)), (prolog, False, False)):
        with pytest.raises(AssertionError, match="a weight of 2 dimensions has NZ storage of 5"):
            operators_of(case, *arguments)


class Launches(TorchDispatchMode):
    """The names of the operators that compute something."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@emulated
def test_only_the_first_layer_of_a_pass_derives_slots_and_tables():
    bench = Bench(backend := NpuBackend(NpuOptions()), torch.bfloat16, torch.bfloat16)
    caches, (sequences, _) = [bench.cache(2, 128, 128, False) for _ in range(2)], bench.sequences()
    keys, query = bench.noise(len(sequences.slots), 2, 128), bench.noise(TOKENS, 4, 128)
    for lengths in (sequences.query_starts, sequences.kv_lens):
        lengths.on_host()
    for _ in range(2):
        for cache in caches:
            out = torch.empty_like(query)
            with DeviceRules(), Launches() as launches:
                backend.write_kv(cache, keys, keys, sequences.slots)
                backend.paged_attention(query, cache, sequences, Scoring(scale=1.0), out=out)
            assert torch.equal(backend.read_keys(cache, sequences.block_table[0], 0, 301), keys[:301])
        assert launches.names == ["npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score"]
        # A caller may refill its tensors between passes. Here the first request moves to the empty one's blocks.
        sequences.block_table[0] = sequences.block_table[1]
        sequences.slots[:301] -= 3 * 128
