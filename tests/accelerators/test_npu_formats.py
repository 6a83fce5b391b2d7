"""Quantised weights on the npu backend, against the reference. The device is emulated."""

from contextlib import nullcontext

import pytest
import torch
from attrs import evolve

from ascend.marks import emulated
from ascend.runtime import Device
from ascend.torch_operators import DeviceRules
from runner_backends.npu import NpuBackend, products
from runner_backends.npu.backend import NpuOptions
from runner_backends.npu.schemes import BY_TOKEN
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import WEIGHT_KINDS, quantized_weight
from runner_core.conformance.operations import TOKENS, Bench
from runner_core.packing import Packer
from runner_graph.buffers import map_tensors
from runner_strategies import Activation, Backend, ExpertMLP, LatentProlog, Refusal, Routing, Scoring

BF16, FP16 = torch.bfloat16, torch.float16
WEIGHT_ONLY, GROUPED_WEIGHT_ONLY = {"npu_weight_quant_batchmatmul"}, "grouped weight-only"
# With the checkpoint's rounding: all that a linear layer calls, and the form of the experts' grouped product.
OPERATORS = {
    "w8a8": ({"npu_dynamic_quant", "npu_quant_matmul"}, "grouped W8A8"),
    "w8a8_static": ({"npu_quantize", "npu_quant_matmul"}, GROUPED_WEIGHT_ONLY),
    "w8a8_asymmetric": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "w8a8_groups": (WEIGHT_ONLY, "grouped plain"),
    "w8a16": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "w8a16_groups": (WEIGHT_ONLY, "grouped plain"),
    "w8a16_zero_points": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "w8a16_groups_zero_points": (WEIGHT_ONLY, "grouped plain"),
    "w4a8": (WEIGHT_ONLY, "grouped W4A8"),
    "w4a8_groups": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "w4a16": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "w4a16_groups": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "awq": (WEIGHT_ONLY, GROUPED_WEIGHT_ONLY),
    "flatquant": ({"npu_kronecker_quant", "npu_quant_matmul"}, None),
}
REFUSED = {"w4a8_fp8": "activations to FP8", "mxfp4": "not FP4", "nvfp4": "not FP4", "w4a8_levels": "even steps"}
REFUSED |= dict.fromkeys(["fp8", "fp8_static", "fp8_blocks", "fp8_blocks_e8m0"], "not FP8")


def npu_in(dtype):
    backend = NpuBackend(NpuOptions())
    backend._model_dtype = dtype
    return backend


@torch.inference_mode()
def operators_of(case, *arguments, dtype=BF16, packing="quantized", tolerance=0.02, portable=(), packed_for=None):
    """Compares a case with the reference. A case prepares its weights, and returns a step. Returns what that called."""
    npu, results = npu_in(packed_for or dtype), []
    for backend, own_type in ((ReferenceBackend(None), torch.float32), (npu, dtype)):
        bench = Bench(backend, own_type, dtype)
        bench.prepare = Packer(backend, packing).prepare
        step = case(bench, *arguments)
        Device.current.calls.clear()
        with DeviceRules() if backend is npu else nullcontext():
            results.append(step())
    assert (results[1] - results[0]).norm() <= tolerance * results[0].norm(), (arguments, dtype, packing)
    assert npu.portable_operations == set(portable)
    return set(Device.current.calls)


def linear(bench, weight):
    inputs = weight.input_transform.inputs if weight.input_transform else weight.inputs
    prepared, x, bias = bench.prepare(weight), bench.noise(5, inputs), bench.noise(weight.outputs).float()
    return lambda: bench.backend.linear(x, prepared, bias)


def experts(bench, gate_up, down, mlp=None):
    """This rank holds only some of 6 experts."""
    backend, held, x = bench.backend, len(down.values), bench.noise(7, gate_up.inputs)
    local_ids = torch.tensor([*[-1] * (6 - held), *range(held)], dtype=torch.int32)
    routed = backend.route(bench.scores(7, 6), Routing(top_k=3, renormalize=True, local_ids=local_ids))
    operands = x, *routed, bench.prepare(gate_up), bench.prepare(down), None
    return lambda: backend.custom_experts(*operands, mlp) if mlp else backend.experts(*operands)


def stacks(kind, held=4, hidden=192, width=128):
    return quantized_weight(kind, (held, 2 * width, hidden)), quantized_weight(kind, (held, hidden, width), seed=1)


def flatquant(columns=None):
    """Its factors are exact in 16 bits, or some inputs would round to the next of only 16 values."""
    weight = quantized_weight("flatquant", (1, 64, 256))
    transform = map_tensors(weight.input_transform, lambda factor: (factor * 64).round() / 64)
    if columns:  # a rank's share of the inputs
        weight, transform = (
            quantized_weight("flatquant", (1, 64, 16 * columns)),
            evolve(transform, left=transform.left[:, :columns]),
        )
    return evolve(weight, input_transform=transform)


def test_every_kind_is_covered():
    assert {*OPERATORS, *REFUSED} == set(WEIGHT_KINDS)


@emulated
def test_each_kind_runs_on_its_operators():
    for kind, (for_linear, for_experts) in OPERATORS.items():
        weight = flatquant() if kind == "flatquant" else quantized_weight(kind, (1, 72, 192))
        for dtype in (BF16, FP16):
            assert operators_of(linear, weight, dtype=dtype, tolerance=0.006) == for_linear, kind
            if for_experts:
                assert for_experts in operators_of(experts, *stacks(kind), dtype=dtype), kind
        if for_experts:
            assert for_linear <= operators_of(experts, *stacks(kind, held=1)), kind
        if not weight.bits:
            unpacked = WEIGHT_ONLY if kind == "w8a8_static" else for_linear
            assert operators_of(linear, weight, packing="never") == unpacked, kind
            assert for_experts in operators_of(experts, *stacks(kind), packing="never"), kind


@emulated
def test_inputs_of_another_type_than_the_models():
    for dtype, other in ((BF16, FP16), (FP16, BF16)):
        for weight in (quantized_weight("w8a8_static", (1, 8, 64)), quantized_weight("awq", (1, 8, 64)), flatquant()):
            operators_of(linear, weight, dtype=dtype, packed_for=other)
        operators_of(experts, stacks("w8a8")[0], stacks("w4a8")[1], dtype=dtype, packed_for=other)


@emulated
def test_inputs_are_rounded_only_as_the_weight_says():
    """A coarse scale makes any other rounding, or none, far off."""
    static = quantized_weight("w8a8_static", (1, 72, 192))
    coarse = evolve(static.input_quantization, scale=torch.tensor([0.7]))
    for rounding in (coarse, evolve(coarse, zero_point=None), evolve(BY_TOKEN, bits=4, group=32), None):
        for packing in ("quantized", "never"):
            operators_of(linear, evolve(static, input_quantization=rounding), packing=packing, tolerance=0.006)
    gate_up, down = stacks("w8a16")
    by_expert = evolve(coarse, scale=torch.tensor([0.7, 0.01, 1.3, 0.4]), zero_point=torch.tensor([0.0, 90, -5, 3]))
    operators_of(experts, evolve(gate_up, input_quantization=by_expert), down)


@emulated
def test_shapes_that_sharding_and_other_writers_give():
    def in_groups(weight, group):
        steps = 1 + torch.arange(weight.inputs // group) / 2
        output_scales = torch.linspace(0.5, 1, weight.outputs).expand(len(weight.values), -1)
        return evolve(weight, scales=weight.scales * steps, block=(1, group), output_scales=output_scales)

    gate_up, down = stacks("w4a8", hidden=512, width=256)
    assert "grouped W4A8" in operators_of(experts, in_groups(gate_up, 256), down)
    assert "grouped W4A8" in operators_of(experts, *stacks("w4a8", width=24))  # no whole tiles of NZ
    assert "npu_grouped_matmul_swiglu_quant_v2" in operators_of(experts, stacks("w8a8")[0], stacks("w4a8")[1])
    operators_of(experts, stacks("w8a8")[0], stacks("awq")[1])
    operators_of(experts, *stacks("awq", width=32))  # a rank has one group
    operators_of(linear, quantized_weight("awq", (1, 72, 80)))  # the last group is short
    operators_of(linear, evolve(quantized_weight("w4a16", (1, 72, 64)), encoding="unsigned"))
    operators_of(linear, in_groups(quantized_weight("w8a16", (1, 8, 64)), 16), portable=[Backend.linear])

    assert "npu_kronecker_quant" in operators_of(linear, flatquant(columns=4), dtype=FP16, tolerance=0.03)
    assert operators_of(linear, evolve(flatquant(), input_quantization=None)) == WEIGHT_ONLY
    products.MOST_TRANSFORMED = 2
    operators_of(linear, flatquant())
    assert Device.current.calls["npu_kronecker_quant"] == 3


@emulated
def test_packing_keeps_the_size_and_works_on_the_meta_device():
    backend = npu_in(BF16)
    for kind, (_, for_experts) in OPERATORS.items():
        for matrices in (1, 4) if for_experts else (1,):
            weight = quantized_weight(kind, (matrices, 128, 256))
            packed, planned = map(backend.pack, (weight, map_tensors(weight, lambda tensor: tensor.to("meta"))))
            assert all(tensor.is_meta for tensor in planned.tensors)
            assert [tensor.nbytes for tensor in planned.tensors] == [tensor.nbytes for tensor in packed.tensors]
            assert packed.values.nbytes == weight.values.nbytes
            is_nz = packed.values.data_ptr() in Device.current.nz
            assert is_nz == ((kind, matrices) in {("w8a8", 1), ("w8a8", 4), ("w8a8_static", 1), ("w4a8", 4)})
    first, second = (backend.pack(stacks("w4a16_groups")[0]) for _ in range(2))
    assert first.offsets is second.offsets


@emulated
def test_the_rounding_that_it_prefers_and_what_it_refuses():
    backend = npu_in(BF16)

    def preferred(kind, shape):
        weight = map_tensors(quantized_weight(kind, shape), lambda tensor: tensor.to("meta"))
        rounding = backend.input_rounding(weight)
        return "own" if rounding is weight.input_quantization else rounding and rounding.is_by_token and "by token"

    expected = {  # for a linear layer, and for experts
        "w8a8": ("own", "own"),
        "w8a8_static": ("own", "by token"),
        "w8a8_asymmetric": ("by token", "by token"),
        "w4a8": (None, "own"),
        "w4a8_groups": (None, None),
        "w4a8_fp8": (None, None),
    }
    assert {kind: tuple(preferred(kind, (count, 64, 256)) for count in (1, 4)) for kind in expected} == expected
    assert preferred("flatquant", (1, 64, 256)) == "own"
    backend._model_config = {"q_lora_rank": 1536, "hidden_size": 1024, "qk_nope_head_dim": 128}
    shapes = (1, 1536 + 576, 1024), (1, 384, 1536), (1, 1024, 256)  # the prolog's two, and the output projection
    assert [preferred("w8a8_static", shape) for shape in shapes] == ["by token", "by token", "own"]

    for kind, message in REFUSED.items():
        for packing in ("quantized", "never"):
            with pytest.raises(Refusal, match=f"the npu backend .*{message}"):
                operators_of(linear, quantized_weight(kind, (1, 128, 128)), packing=packing)
    for case, *weights in ((linear, quantized_weight("awq", (1, 64, 64))), (experts, *stacks("w4a8"))):
        with pytest.raises(Refusal, match="the npu backend must repack 4-bit weights"):
            operators_of(case, *weights, packing="never")


@emulated
def test_experts_with_biases_and_a_clamped_activation():
    for kind, held in (("w8a8", 4), ("w4a8", 4), ("awq", 4), ("w8a16", 1)):
        biases = {"gate_up_bias": torch.randn(held, 256), "down_bias": torch.randn(held, 192)}
        mlp = ExpertMLP(alpha=1.702, limit=1.5, up_offset=1.0, **biases)
        assert "npu_clipped_swiglu" in operators_of(experts, *stacks(kind, held), mlp)
    operators_of(experts, *stacks("w8a16"), ExpertMLP(alpha=2.0))
    assert "npu_geglu" in operators_of(
        experts, *stacks("w8a16"), ExpertMLP(activation=Activation.GELU, limit=0.5, up_offset=1.0)
    )


def prolog(bench, kind, biased=None):
    """A backend may reorder the rope lanes, so this compares attention over what the prolog wrote."""
    requests = (4, 0), (5, 0)
    backend, cache = bench.backend, bench.cache(1, 576, 512, True, requests)
    sequences, positions = bench.sequences(requests)
    parts = {"query_norm": bench.norm(1536), "latent_norm": bench.norm(512)}
    if biased in parts:
        parts[biased] = evolve(parts[biased], bias=bench.scores(len(parts[biased].gain)))
    elif biased:
        parts[biased] = bench.scores({"down_bias": 1536 + 576, "query_up_bias": 192}[biased])
    unpacked = LatentProlog(
        down=quantized_weight(kind, (1, 1536 + 576, 1024)),
        query_up=quantized_weight(kind, (1, 192, 1536)),
        absorb=evolve(bench.weight(512, 128), use="per_head"),
        rotary=bench.rotary(64, True),
        heads=1,
        **parts,
    )
    prepared, hidden = backend.prepare_prolog(unpacked, bench.prepare), bench.noise(len(positions), 1024)

    def step():
        query, _ = backend.latent_prolog(hidden, positions, prepared, cache, sequences.slots)
        return backend.paged_attention(query[:TOKENS], cache, sequences, Scoring(scale=0.05)).out

    return step


@emulated
def test_the_fused_prolog_declines_biases_and_other_rounding():
    assert "npu_mla_prolog_v3" in operators_of(prolog, "w8a8", tolerance=0.04)
    for case in (
        ("w8a8_static",),
        ("w8a16",),
        *(("w8a8", name) for name in ("down_bias", "query_up_bias", "query_norm")),
    ):
        assert "npu_kv_rmsnorm_rope_cache" in operators_of(prolog, *case, tolerance=0.04)
    used = operators_of(prolog, "w8a8", "latent_norm", tolerance=0.04, portable=[Backend.latent_prolog])
    assert {"npu_rms_norm", "npu_quant_matmul"} <= used


@emulated
def test_an_rms_norm_with_a_bias():
    def case(bench):
        norm, x, residual = evolve(bench.norm(64), bias=bench.scores(64)), bench.noise(3, 64), bench.noise(3, 64)
        return lambda: torch.cat([bench.backend.normalize(x, norm), *bench.backend.add_normalize(x, residual, norm)])

    assert operators_of(case) == {"npu_rms_norm", "npu_add_rms_norm"}
