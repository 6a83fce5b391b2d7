"""Dispatch, the portable defaults in both forms, and what a third party can build on them."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from attrs import evolve, frozen
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

import runner_core
from runner_backends import AcceleratorBackend, HostBackend
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.npu import prolog as npu_prolog
from runner_backends.reference import ReferenceBackend
from runner_core import conformance
from runner_core.conformance.operations import wrong_operations
from runner_graph import HostGraphPool
from runner_plugins.attention.mla.weights import prepare_weights
from runner_strategies import (
    Activation,
    Backend,
    Choice,
    DeviceMemory,
    DevicePlatform,
    InputQuantization,
    KVCache,
    LatentSite,
    LatentSizes,
    Lengths,
    Norm,
    Origin,
    Refusal,
    Rotary,
    Routing,
    Scoring,
    Weight,
    kernel,
    operation,
)
from runner_strategies.portable import cache as portable_cache
from support.operands import BLOCK, paged, randn

OPERATIONS = [name for name in dir(Backend) if getattr(getattr(Backend, name), "is_operation", False)]


class RuntimeOnly(Backend):
    """The least that a backend can be. It runs the static forms, and its graphs refuse any read on the host."""

    device = torch.device("cpu")

    def memory(self):
        return DeviceMemory(psutil.virtual_memory().total, psutil.virtual_memory().available)

    def graph_pool(self):
        return HostGraphPool()

    def allocate(self, size):
        return torch.zeros(size, dtype=torch.int8)

    def upload(self, array):
        return torch.from_numpy(array)

    def download(self, tensor):
        return lambda: tensor


HOST, STATIC = ReferenceBackend(None), RuntimeOnly(None)
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def as_in_the_worker():
    with torch.inference_mode():
        yield


def new_cpu():
    return CpuBackend(CpuOptions(threads=1))


def replayed(backend, function):
    with backend.graph_pool().record() as graph:
        result = function()
    graph.replay()
    return result


@operation
def describe(backend, number, unit="m"):
    return "portable"


class Base(HostBackend):
    @kernel(describe, when=lambda number: number < 10)
    def small(self, number, unit="m"):
        return "small"


class Derived(Base):
    @kernel(describe, when=lambda backend, number, unit: backend.options and number < 5 and unit == "m")
    def tiny(self, number, unit="m"):
        return "tiny"


def test_the_first_kernel_that_accepts_runs_and_otherwise_the_default_is_noted():
    backend = Derived(True)
    assert [describe(backend, 1), describe(backend, 1, unit="s"), describe(backend, number=7)] == [
        "tiny",
        "small",
        "small",
    ]
    assert describe(Derived(False), 1) == "small"
    assert backend.portable_operations == set()
    assert describe(backend, 10) == "portable"
    assert backend.portable_operations == {describe}


def test_an_added_kernel_goes_first_on_that_backend_alone():
    backend = Derived(True)
    backend.add_kernel(describe, lambda backend, number: "added", when=lambda number: number == 1)
    assert [describe(backend, 1), describe(backend, 2), describe(Derived(True), 1)] == ["added", "tiny", "tiny"]


def test_a_subclass_may_override_a_kernel_and_keep_its_condition():
    class Overriding(Base):
        def small(self, number, unit="m"):
            return super().small(number) + "er"

    assert [describe(Overriding(None), number) for number in (1, 10)] == ["smaller", "portable"]


def test_mistakes_in_declaring_a_kernel_are_named():
    with pytest.raises(TypeError, match="is not an operation"):
        kernel(Backend.pack)
    with pytest.raises(TypeError, match="asks for 'weights', but linear has only backend, x, weight"):
        kernel(Backend.linear, when=lambda weights: True)
    with pytest.raises(TypeError, match="would hide the operation"):
        type("Hiding", (HostBackend,), {"pick": kernel(Backend.pick)(lambda self, logits: None)})


def test_the_reference_has_no_kernel_and_the_cpu_one_for_all_but_the_samplers_steps():
    cpu = new_cpu()
    assert not any(HOST.has_kernel(getattr(Backend, name)) for name in OPERATIONS)
    portable = {name for name in OPERATIONS if not cpu.has_kernel(getattr(Backend, name))}
    assert portable == {"mask_logits", "penalize_logits", "sample_logits", "verify_drafts"}


def test_a_backend_with_only_a_runtime_passes_the_kit(monkeypatch):
    monkeypatch.setattr(conformance, "SCHEDULES", 3)  # one for each family of attention
    runner_core.check(RuntimeOnly)


def test_a_backend_that_overrides_operations_as_in_release_0_1_still_works():
    methods = {name: staticmethod(getattr(HOST, name)) for name in OPERATIONS if name not in ("gated_linear", "peaks")}
    methods |= {"__init__": lambda self: None, "launch": None, "empty": None}  # it may use these names otherwise
    methods["gated_linear"] = lambda self, *operands: super(type(self), self).gated_linear(*operands)
    backend = type("Old", (RuntimeOnly,), methods)()
    assert list(wrong_operations(backend, HOST)) == []
    assert backend.portable_operations == {Backend.gated_linear, Backend.peaks}
    assert backend.has_kernel(Backend.linear)


def test_the_bases_import_no_device_library():
    script = "import sys, runner_backends; assert not {'triton', 'torch_npu', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


REQUESTS = st.lists(st.tuples(st.sampled_from([0, 1, 2, 19]), st.integers(0, 60)), min_size=1, max_size=3)
SCORINGS = st.builds(
    Scoring,
    scale=st.just(0.3),
    window=st.sampled_from([0, 9]),
    soft_cap=st.sampled_from([0, 2.0]),
    causal=st.booleans(),
)


@settings(max_examples=30)
@given(REQUESTS, SCORINGS, st.booleans(), st.sampled_from([3000, 1 << 26]))
def test_static_paged_attention_equals_the_host_form(requests, scoring, is_a_share, at_once):
    results = []
    for backend in (STATIC, HOST):
        cache, sequences = paged(backend, requests, 2, 8, 6, padding=2)
        if is_a_share:
            halves = [(earlier + index) // 2 for new, earlier in requests for index in range(new)]
            sequences = evolve(sequences, visible=Lengths(torch.tensor([*halves, 0, 0])))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(portable_cache, "GATHERED_AT_ONCE", at_once)
            result = backend.paged_attention(randn(len(sequences.slots), 4, 8), cache, sequences, scoring)
        results.append((result.out, result.lse))
    close(*results)


@given(SCORINGS, st.integers(1, 12))
def test_static_unpaged_attention_equals_the_host_form(scoring, queries):
    static, host = (
        b.attention(randn(queries, 4, 8), randn(12, 2, 8), randn(12, 2, 6), scoring) for b in (STATIC, HOST)
    )
    close((static.out, static.lse), (host.out, host.lse))


@settings(max_examples=20)
@given(REQUESTS, st.sampled_from([1, 16, 99]), st.sampled_from([0, 2]))
def test_the_static_indexer_and_attention_over_its_selection_equal_the_host_forms(requests, count, window):
    results = []
    for backend in (STATIC, HOST):
        cache, sequences = paged(backend, requests, 1, 8, 6, padding=1, latent=True)
        query, gains = randn(len(sequences.slots), 3, 8), randn(len(sequences.slots), 3)
        selected, scores = torch.empty(len(query), count, dtype=torch.int32), torch.empty(len(query), count)
        backend.select_tokens(query, gains, cache, sequences, selected, scores)
        out = backend.paged_attention(query, cache, sequences, Scoring(scale=0.3, window=window), selected=selected).out
        results.append((selected.sort().values, scores.sort().values, out))
    close(*results)


def test_a_static_write_sends_padding_to_block_0_only():
    static, host = torch.zeros(2, 3, 1, BLOCK, 8)
    for backend, pages in ((STATIC, static), (HOST, host)):
        backend.write_kv(backend.kv_cache(pages, 5, 3), randn(3, 1, 5), randn(3, 1, 3), torch.tensor([20, -1, 47]))
    assert torch.equal(static[1:], host[1:])
    assert (host.count_nonzero(), host[0].count_nonzero()) == (2 * 8, 0)


@given(st.sampled_from([1, 7, 1 << 30]), st.sampled_from([1e-9, 0.55, 1.0]), st.sampled_from([0.0, 0.1]))
def test_static_sampling_equals_the_host_form(top_k, top_p, min_p):
    rows, results = torch.arange(12), []
    choice = Choice(rows % 3 / 2, *(torch.full((12,), each) for each in (top_k, top_p, min_p)), rows * -(7**20), rows)
    for backend in (STATIC, HOST):
        logits = randn(12, 200) * 2
        backend.truncate(logits, choice)
        results.append((logits, backend.pick(logits, choice)))
    close(*results)


def four_bit(matrices, outputs, inputs, rounding=None):
    """A weight with groups of 8 inputs and blocks of 2 outputs, and the matrices that it stands for."""
    codes = (randn(matrices, outputs, inputs) * 4 + 8).clamp(0, 15).to(torch.uint8)
    scales = randn(matrices, outputs // 2, inputs // 8) / 9
    zero_points = (randn(*scales.shape, seed=1) + 8).round()
    each_scale, each_zero = (t.repeat_interleave(2, 1).repeat_interleave(8, 2) for t in (scales, zero_points))
    values = codes[..., 0::2] | codes[..., 1::2] << 4
    weight = Weight(values, scales, (2, 8), bits=4, zero_points=zero_points, input_quantization=rounding)
    return weight, (codes - each_zero) * each_scale


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"levels": None}, "the encoding 'levels' needs levels"),
        ({"encoding": "offset"}, "has levels, so its encoding must be 'levels', not 'offset'"),
        ({"levels": (-1, 0, 1)}, "bits=2 needs 4 levels, one for each code, but has 3"),
        ({"bits": 1}, "bits=1 needs 2 levels, one for each code, but has 4"),
        ({"bits": None}, "the encoding 'levels' needs bits"),
    ],
)
def test_a_weights_levels_must_agree_with_its_encoding_and_its_bits(change, message):
    codes = torch.tensor([[[0b11_10_01_00]]], dtype=torch.uint8)
    weight = Weight(codes, bits=2, encoding="levels", levels=(-9, 0, 1, 7))
    assert weight.dequantized().tolist() == [[-9, 0, 1, 7]]
    with pytest.raises(ValueError, match=message):
        evolve(weight, **change)


@pytest.mark.parametrize("make", [new_cpu, partial(RuntimeOnly, None)], ids=["cpu", "static"])
def test_unpacked_weights_that_are_not_simple_run_on_the_portable_defaults(make):
    backend, x, halves = make(), randn(5, 16), InputQuantization(torch.int8, torch.tensor(0.5))
    (gate_up, exact_gate_up), (down, exact_down) = four_bit(3, 16, 16, halves), four_bit(3, 16, 8, halves)

    def product(x, matrices):
        return (x * 2).round() / 2 @ matrices.mT

    one, exact = four_bit(1, 6, 16, halves)
    close(replayed(backend, lambda: backend.linear(x, one)), product(x, exact[0]))
    ids = torch.tensor([[5, 0], [2, 2]])
    close(replayed(backend, lambda: backend.embed(ids, one)), exact[0][ids])

    weights, ids = HOST.route(randn(5, 4), Routing(top_k=2, local_ids=torch.tensor([2, -1, 0, 1])))
    gate, up = product(x, exact_gate_up).chunk(2, dim=2)
    chosen = product(torch.nn.functional.silu(gate) * up, exact_down)[ids, torch.arange(5)[:, None]]
    expected = (chosen * (weights * (ids >= 0))[..., None]).sum(1) + x
    close(replayed(backend, lambda: backend.experts(x, weights, ids, gate_up, down, x)), expected)
    assert backend.portable_operations == {Backend.linear, Backend.embed, Backend.experts}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_cpu_leaves_an_8_bit_embedding_unpacked(dtype):
    cpu, ids = new_cpu(), torch.tensor([4, 0])
    table = Weight((randn(1, 5, 8) * 9).to(dtype), randn(1, 5, 1), (1, 8), use="lookup")
    close(cpu.embed(ids, cpu.pack(table)), table.dequantized()[ids])


def test_a_packed_weight_that_no_kernel_accepts_is_refused():
    with pytest.raises(Refusal, match="none of its kernels for linear accepts"):
        HOST.gated_linear(randn(2, 8), new_cpu().pack(Weight(randn(1, 4, 8))), None, Activation.SILU)


def test_the_kit_names_a_kernel_that_ignores_a_weights_format():
    class Careless(HostBackend):
        @kernel(Backend.linear)
        def unrounded(self, x, weight, *rest):
            return HOST.linear(x, evolve(weight, input_quantization=None), *rest)

    wrong = {line.split(",")[0] for line in wrong_operations(Careless(None), HOST)}
    assert wrong == {"4-bit weights and rounded inputs"}


@frozen(eq=False)
class Int8Cache(KVCache):
    scales: Tensor  # [blocks, heads, block size, 2]: one for the key, and one for the value

    @property
    def dtype(self):
        return torch.float32

    def gather(self, blocks, offsets):
        keys, values = super().gather(blocks, offsets)
        scales = self.scales[blocks, :, offsets]
        return keys * scales[..., :1], values * scales[..., 1:]

    def scatter(self, blocks, offsets, keys, values):
        scales = torch.stack([keys.abs().amax(-1), values.abs().amax(-1)], dim=-1) / 127
        self.scales[blocks, :, offsets] = scales
        keys, values = (keys / scales[..., :1]).round(), (values / scales[..., 1:]).round()
        super().scatter(blocks, offsets, keys.to(torch.int8), values.to(torch.int8))


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("make", [new_cpu, partial(RuntimeOnly, None)], ids=["cpu", "static"])
def test_a_plugins_own_cache_format(make, in_a_graph):
    backend, (exact, sequences) = make(), paged(HOST, [(20, 0), (3, 0)], 2, 8, 6, padding=2)
    stored = (torch.zeros_like(tensor, dtype=torch.int8) for tensor in (exact.keys, exact.values))
    cache, scoring = Int8Cache(*stored, torch.zeros(*exact.keys.shape[:3], 2)), Scoring(scale=0.3)
    query, keys, values = randn(25, 4, 8), randn(25, 2, 8), randn(25, 2, 6)

    def attend(backend, cache):
        backend.write_kv(cache, keys, values, sequences.slots)
        out = backend.paged_attention(query, cache, sequences, scoring).out
        return out[:23], backend.read_keys(cache, sequences.block_table[0], 2, 19)

    results = replayed(backend, lambda: attend(backend, cache)) if in_a_graph else attend(backend, cache)
    for ours, theirs in zip(results, attend(HOST, exact), strict=True):
        assert 0 < (ours - theirs).abs().max() < 0.03
    assert backend.portable_operations == {Backend.write_kv, Backend.paged_attention, Backend.read_keys}


def test_a_record_in_a_callback_node_does_not_hold_the_pools_memory():
    like, keys, slots = KVCache(*torch.empty(2, 1, 1, 1, 8)), randn(4, 1, 8), torch.arange(4)
    with HOST.graph_pool().record() as graph:
        scratch = HOST.scratch_cache(like, 4)
        address = scratch.keys.data_ptr()
        HOST.write_kv(scratch, keys, None, slots)
        del scratch
        reused = HOST.empty(4, 1, 8, dtype=torch.float32)
    assert reused.data_ptr() == address
    graph.replay()
    assert torch.equal(reused, keys)


def latent_site():
    """At the least sizes that Ascend's fused prolog takes. Also returns the tensors that its weights were read from."""
    shapes = {"down": (1536 + 576, 1024), "query_up": (2 * 192, 1536), "latent_up": (2 * 256, 512)}
    tensors = {name: randn(1, *shape, dtype=torch.bfloat16) / 30 for name, shape in shapes.items()}
    origins = {name: Origin(layer=name, parameters=("w",), read=lambda found: Weight(found["w"])) for name in shapes}
    site = LatentSite(
        name="layer",
        sizes=LatentSizes(heads=2, rank=512, nope=128, rope=64, value=128),
        dtype=torch.bfloat16,
        scale=1.0,
        query_norm=Norm(randn(1536), 1e-6),
        latent_norm=Norm(randn(512), 1e-6),
        rotary=Rotary(randn(4, 64), interleaved=True),
        **{name: origin.rebuild({"w": tensors[name]}) for name, origin in origins.items()},
    )
    return site, tensors


def unpacked(weight, always_pack=False):
    return weight


def test_derived_latent_weights_can_be_rebuilt_from_new_parameters():
    site, tensors = latent_site()
    weights = prepare_weights(site, HOST, unpacked, fused=True, expands=False)
    fused = npu_prolog.fused(weights.prolog, unpacked)
    for weight in (weights.prolog.absorb, weights.value_up, fused.query_down, fused.down, fused.key_up, fused.absorb):
        assert torch.equal(weight.origin.rebuild({"w": -tensors[weight.origin.layer]}).values, -weight.values)


def test_the_portable_prolog_takes_weights_that_were_prepared_for_ascends_operator():
    prolog, results = prepare_weights(latent_site()[0], HOST, unpacked, fused=True, expands=False).prolog, []
    for each in (prolog, npu_prolog.fused(prolog, unpacked)):
        cache, tokens = HOST.kv_cache(torch.zeros(1, 1, 4, 576), 576, 512), torch.arange(4)
        results.append((*HOST.latent_prolog(randn(4, 1024), tokens, each, cache, tokens), cache.keys))
    close(*results)


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs/writing-backends.md").read_text()
    names = {"AcceleratorBackend": AcceleratorBackend, "DevicePlatform": DevicePlatform, "__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    backend, x, weight = names["MyBackend"](None), randn(3, 1, 8), Weight(randn(1, 4, 8))
    close(replayed(backend, lambda: backend.linear(x, weight)), HOST.linear(x, weight))
    close(replayed(backend, lambda: names["soft_cap"](backend, x, 2.0)), torch.tanh(x / 2) * 2)
    assert backend.portable_operations == {names["soft_cap"]}
    cache = names["Int8Cache"](*torch.zeros(2, 2, 1, BLOCK, 8, dtype=torch.int8), scale=0.05)
    backend.write_kv(cache, x, x, torch.arange(3) + BLOCK)
    close(backend.read_keys(cache, torch.tensor([1]), 0, 3), x, atol=0.03)
