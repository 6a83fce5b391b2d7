"""Every kind of quantised weight on vLLM's kernels, which are emulated, against the reference backend."""

import pytest
import torch
from attrs import evolve
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8, marlin_utils_test
from vllm.scalar_type import scalar_types

from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import WEIGHT_KINDS, quantized_weight
from runner_graph.buffers import map_tensors
from runner_strategies import Activation, Backend, ExpertMLP, InputQuantization, Weight
from support.marks import slow
from support.operands import randn
from vllm_kernels import emulated_gpu, with_vllm

REFERENCE, BF16 = ReferenceBackend(None), torch.bfloat16
CUTLASS, SHIFTED, DEEP_GEMM = "cutlass_scaled_mm", "cutlass_scaled_mm_azp", "fp8_gemm_nt"
MARLIN, TRITON = "marlin_gemm", "w8a8_triton_block_scaled_mm"
FUSED, GROUPED, MARLIN_EXPERTS = "fused_experts", "invoke_fused_moe_triton_kernel", "moe_wna16_marlin_gemm"
PRODUCTS = {CUTLASS, SHIFTED, DEEP_GEMM, MARLIN, TRITON, FUSED, GROUPED, MARLIN_EXPERTS}
# The kernels for a linear layer and for experts. Marlin has every other kind.
INT8 = {"w8a8": (CUTLASS, FUSED), "w8a8_static": (SHIFTED, FUSED), "w8a8_asymmetric": (SHIFTED, FUSED)}
FP8_BY_CHANNEL = dict.fromkeys(["fp8", "fp8_static"], (CUTLASS, FUSED))
KERNELS = {
    80: INT8,
    89: INT8 | FP8_BY_CHANNEL | {"fp8_blocks": (TRITON, FUSED), "fp8_blocks_e8m0": (TRITON, GROUPED)},
    90: INT8 | FP8_BY_CHANNEL | {"fp8_blocks": (DEEP_GEMM, GROUPED), "fp8_blocks_e8m0": (DEEP_GEMM, FUSED)},
    100: dict.fromkeys(INT8, (MARLIN, FUSED))
    | FP8_BY_CHANNEL
    | {"fp8_blocks": (CUTLASS, GROUPED), "fp8_blocks_e8m0": (CUTLASS, FUSED)},
}
KINDS = {kind: made for kind, made in WEIGHT_KINDS.items() if kind != "w4a8_levels"}  # those that have a kernel
EXPERT_KINDS = [kind for kind in KINDS if kind != "flatquant"]
GPT_OSS = {"alpha": 1.702, "limit": 1.0, "up_offset": 1.0}


@pytest.fixture
def hopper():
    with emulated_gpu() as calls:
        yield calls


def assert_near(ours, theirs, tolerance=0.01):
    """Rounding inputs to 8 bits in the wrong way is off by about 0.007 for int8, and 0.03 for FP8."""
    assert ours.shape == theirs.shape
    assert (ours.float() - theirs).norm() <= tolerance * theirs.norm()


def as_loaded(backend, weight):
    return evolve(weight, input_quantization=weight.input_quantization and backend.input_rounding(weight))


def check_linear(backend, calls, weight, dtype=BF16):
    """Returns the kernels that ran."""
    x, bias, packed = randn(2, 5, weight.inputs, dtype=dtype), randn(weight.outputs) / 4, backend.pack(weight)
    calls.clear()
    ours = backend.linear(x, packed, bias)
    assert (ours.dtype, ours.is_contiguous()) == (dtype, True)
    assert_near(ours, REFERENCE.linear(x.float(), weight, bias), 0.006)
    return PRODUCTS & set(calls)


def check_experts(backend, calls, gate_up, down, mlp=None, dtype=BF16, tolerance=None):
    x, shared = (randn(9, gate_up.inputs, dtype=dtype, seed=seed) for seed in (0, 1))
    weights, ids = randn(9, 4 if gate_up.all_experts else 6).softmax(1).topk(3)
    ids = ids if gate_up.all_experts else (ids - 2).clamp(min=-1)
    if tolerance is None:  # a 16-bit value between the products may round to the other neighbour
        rounding = down.input_quantization
        tolerance = 0.012 if rounding is None else 0.02 if rounding.dtype == torch.int8 else 0.04
    operation, more = (Backend.experts, ()) if mlp is None else (Backend.custom_experts, (mlp,))
    packed, shared = (backend.pack(gate_up), backend.pack(down)), shared / 16
    calls.clear()
    ours = operation(backend, x, weights, ids, *packed, shared, *more)
    assert ours.dtype == dtype
    assert_near(ours, operation(REFERENCE, x.float(), weights, ids, gate_up, down, shared.float(), *more), tolerance)
    assert not backend.portable_operations
    return PRODUCTS & set(calls)


def experts_of(kind, width=256, inner=128, all_experts=False, **options):
    shapes = (4, 2 * inner, width), (4, width, inner)
    if kind is None:
        return [Weight((randn(*shape) / shape[2] ** 0.5).to(BF16), all_experts=all_experts) for shape in shapes]
    return [evolve(quantized_weight(kind, shape, **options), all_experts=all_experts) for shape in shapes]


@pytest.mark.parametrize("capability", [90, slow(80), slow(89), slow(100)])
def test_each_kind_gets_its_kernel_and_the_right_result(capability, subtests):
    with emulated_gpu(capability) as calls:
        backend = with_vllm()
        for kind in KINDS:
            linear, experts = KERNELS[capability].get(kind, (MARLIN, MARLIN_EXPERTS))
            with subtests.test(kind):
                weight = as_loaded(backend, quantized_weight(kind, (1, 128, 256)))
                assert (weight.input_quantization is None) == (linear == MARLIN)
                assert check_linear(backend, calls, weight) == {linear}
                if kind in EXPERT_KINDS:
                    stacks = (as_loaded(backend, stack) for stack in experts_of(kind))
                    assert check_experts(backend, calls, *stacks) == {experts}


def test_without_a_compiler_for_deep_gemm_cutlass_has_block_fp8():
    with emulated_gpu(has_nvcc=False) as calls:
        assert check_linear(with_vllm(), calls, quantized_weight("fp8_blocks", (1, 128, 256))) == {CUTLASS}
        assert check_experts(with_vllm(), calls, *experts_of("fp8_blocks")) == {FUSED}


def test_uneven_levels_are_not_taken_for_integers(hopper):
    backend = with_vllm()
    assert check_linear(backend, hopper, as_loaded(backend, quantized_weight("w4a8_levels", (1, 128, 256)))) == set()


def test_a_gpu_before_ampere_has_no_marlin():
    with emulated_gpu(75) as calls:
        backend = with_vllm(torch.float16)
        assert check_linear(backend, calls, quantized_weight("awq", (1, 128, 256)), torch.float16) == set()


@pytest.mark.parametrize("kind", [kind for kind, (_, rounding) in KINDS.items() if rounding])
@pytest.mark.parametrize("rounds_inputs", [True, False], ids=["as the checkpoint says", "not at all"])
def test_inputs_are_rounded(kind, rounds_inputs, hopper):
    backend, weight = with_vllm(), quantized_weight(kind, (1, 128, 256), rounds_inputs=rounds_inputs)
    expected = KERNELS[90][kind][0] if rounds_inputs and kind in KERNELS[90] else MARLIN
    assert check_linear(backend, hopper, weight) == {expected}
    if kind in EXPERT_KINDS:
        stacks = experts_of(kind, all_experts=True, rounds_inputs=rounds_inputs)
        assert check_experts(backend, hopper, *stacks, tolerance=0.08 if "fp4" in kind and rounds_inputs else None)


def test_each_expert_has_its_own_static_scale(hopper):
    coarse = InputQuantization(torch.int8, torch.tensor([0.02, 2.0, 0.5, 1.0]))
    gate_up, down = experts_of("w8a16")
    assert check_experts(with_vllm(), hopper, evolve(gate_up, input_quantization=coarse), down) == {MARLIN_EXPERTS}


def test_a_rounding_that_no_kernel_has_becomes_the_plain_one(hopper):
    weight = quantized_weight("w8a8", (1, 128, 256))
    clipped = evolve(weight, input_quantization=InputQuantization(torch.int8, clip=0.5))
    assert with_vllm().input_rounding(clipped).is_by_token
    assert check_linear(with_vllm(), hopper, clipped) == {MARLIN}


@pytest.mark.parametrize("kind", ["w8a16", "w8a16_zero_points", "w4a16", "awq", "fp8_blocks", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, slow(BF16)], ids=str)
def test_sizes_that_fill_no_tile(kind, dtype, hopper):
    backend, weight = with_vllm(dtype), quantized_weight(kind, (1, 72, 176), rounds_inputs=False)
    assert check_linear(backend, hopper, weight, dtype) == {MARLIN}
    stacks = experts_of(kind, width=192, inner=48, rounds_inputs=False)
    assert check_experts(backend, hopper, *stacks, dtype=dtype) == {MARLIN_EXPERTS}


@pytest.mark.parametrize(
    ("kind", "activation", "kernel"),
    [
        ("mxfp4", GPT_OSS, MARLIN_EXPERTS),
        (None, GPT_OSS, GROUPED),
        ("w8a8", {"alpha": 1.702}, GROUPED),
        ("fp8", {}, GROUPED),
        ("awq", {**GPT_OSS, "activation": Activation.GELU_TANH}, MARLIN_EXPERTS),
    ],
)
def test_experts_with_biases_and_other_activations(kind, activation, kernel, hopper):
    backend, mlp = with_vllm(), ExpertMLP(gate_up_bias=randn(4, 256), down_bias=randn(4, 256, seed=1) / 4, **activation)
    stacks = (as_loaded(backend, stack) for stack in experts_of(kind))
    assert check_experts(backend, hopper, *stacks, mlp) == {kernel}


def test_experts_whose_two_weights_differ_in_kind(hopper):
    gate_up, down = experts_of("awq")[0], experts_of("w8a8")[1]
    assert check_experts(with_vllm(), hopper, gate_up, down) == {MARLIN_EXPERTS, GROUPED}


def test_what_marlin_lacks_goes_to_our_kernel(hopper):
    backend, weight = with_vllm(torch.float16), quantized_weight("w4a16_groups", (1, 128, 256))
    groups_of_16 = evolve(weight, block=(1, 16), scales=weight.scales.repeat(1, 1, 2))
    assert check_linear(backend, hopper, groups_of_16, torch.float16) == set()
    assert not backend.portable_operations
    for unpacked, dtype in ((evolve(weight, use="lookup"), BF16), (weight, torch.float32)):
        assert with_vllm(dtype).pack(unpacked) is unpacked


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_packing_keeps_the_size_and_is_planned_on_the_meta_device(kind, hopper):
    backend, weight = with_vllm(), quantized_weight(kind, (1, 256, 1024))
    planned = backend.pack(map_tensors(weight, lambda tensor: tensor.to("meta")))
    before, after, expected = (sum(t.nbytes for t in each.tensors) for each in (weight, backend.pack(weight), planned))
    assert all(tensor.is_meta for tensor in planned.tensors)
    assert after == expected <= 1.08 * before


def test_the_stand_in_reads_what_vllms_own_utilities_pack(hopper):
    matrix, x, locks = randn(128, 256, dtype=BF16), randn(3, 256, dtype=BF16), torch.zeros(1024, dtype=torch.int32)

    def check(kind, exact, words, scales, global_scale=None, zero_points=None):
        ours = ops.marlin_gemm(x, None, words, None, scales, global_scale, zero_points, locks, kind, 3, 128, 256)
        assert_near(ours, x.float() @ exact.float())

    for group in (-1, 128):
        for kind in (scalar_types.uint4b8, scalar_types.uint8b128):
            check(kind, *marlin_utils_test.marlin_quantize(matrix.T, kind, group))
        *packed, zero_points = marlin_utils_test.awq_marlin_quantize(matrix.T, scalar_types.uint4, group)
        check(scalar_types.uint4, *packed, zero_points=zero_points)
        check(scalar_types.float8_e4m3fn, *marlin_utils_fp8.marlin_quant_fp8_torch(matrix, group))
    check(scalar_types.float4_e2m1f, *marlin_utils_fp4.rand_marlin_weight_nvfp4_like(matrix, 16))
    check(scalar_types.float4_e2m1f, *marlin_utils_fp4.rand_marlin_weight_mxfp4_like(matrix, 32))
