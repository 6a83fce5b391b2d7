"""Marlin, for linear layers and for experts.

The layout comes from the permutations in vLLM's own test utilities. test_vllm_weights.py also checks these stand-ins
against weights that vLLM's utilities have packed.
"""

from functools import cache

import torch
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.scalar_type import ScalarType, scalar_types

from runner_graph import call_on_host
from vllm_kernels.experts import grouped_product
from vllm_kernels.operators import FP8, capability, check_int32, check_rows, marlin_variants, operator

E8M0 = torch.float8_e8m0fnu
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
TYPES = {
    torch.float16: scalar_types.float16,
    torch.bfloat16: scalar_types.bfloat16,
    FP8: scalar_types.float8_e4m3fn,
    E8M0: scalar_types.float8_e8m0fnu,
}
EXPONENT_BIASES = {torch.float16: 15, torch.bfloat16: 127}
MOST_MULTIPROCESSORS = 188


def _codes(words, bits):
    """[rows, words] -> [rows, codes], from the lowest bits of each word."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & (1 << bits) - 1).flatten(1)


def _undo(permuted, order):
    """The inverse of taking each run of numbers in this order."""
    return permuted.reshape(-1, len(order))[:, torch.as_tensor(order).argsort()].view(permuted.shape)


def _check_tiles(inputs, outputs):
    assert (inputs % 128, outputs % 64) == (0, 0) or (inputs % 64, outputs % 128) == (0, 0), "no tile fits"


@operator("_C")
def gptq_marlin_repack(words, inputs, outputs, bits):
    _check_tiles(inputs, outputs)
    check_int32(words, inputs * bits // 32, outputs)
    assert words.is_contiguous()
    order = marlin_utils_test.get_weight_perm(bits)
    return marlin_utils_test.marlin_weights(_codes(words.T, bits).T, inputs, outputs, bits, order)


@cache
def _places(inputs, outputs, bits):
    """[inputs, outputs]: where each value lies among the packed codes."""
    index, order = torch.arange(inputs * outputs).view(inputs, outputs), marlin_utils_test.get_weight_perm(bits)
    return marlin_utils_test.marlin_permute_weights(index, inputs, outputs, order).flatten().argsort().view_as(index)


def _matrix(words, scales, global_scale, zero_points, type_id, dtype):
    """[outputs, inputs]. The kernel moves a float's bits into the input's type, and leaves the bias to the scales."""
    kind, (groups, outputs), inputs = ScalarType.from_id(type_id), scales.shape, 16 * len(words)
    codes = _codes(words, kind.size_bits).flatten()[_places(inputs, outputs, kind.size_bits)]
    by_group, by_channel = marlin_utils.get_scale_perms()
    if kind == scalar_types.float4_e2m1f:
        values, scales = E2M1_VALUES[codes].double(), _undo(scales.view(torch.uint8), [0, 2, 1, 3])
        if global_scale is None:
            scales = scales.view(E8M0).float()
        else:  # five bits of exponent and three of mantissa
            scales = (scales.short() << 7).view(torch.float16).double() * global_scale.double()
            values *= 2.0 ** (1 - EXPONENT_BIASES[dtype])
    elif kind == scalar_types.float8_e4m3fn:
        values = codes.byte().view(FP8).double() * 2.0 ** (7 - EXPONENT_BIASES[dtype])
    else:
        values = (codes - kind.bias).double()
    values = values.view(groups, -1, outputs)
    if zero_points is not None:
        values -= _undo(_undo(_codes(zero_points, 4), [0, 2, 4, 6, 1, 3, 5, 7]), by_group)[:, None]
    return (values * _undo(scales, by_group if groups > 1 else by_channel)[:, None]).flatten(0, 1).T.float()


def _check(namespace, x, words, bias, scales, global_scale, zero_points, locks, type_id, rows, outputs, inputs):
    """The weight's tensors are stacks of matrices."""
    kind, (matrices, groups, _) = ScalarType.from_id(type_id), scales.shape
    assert capability() >= 80
    assert bias is None, "it is not emulated"
    assert rows > 0
    assert x.shape == (rows, inputs)
    check_rows(x)
    _check_tiles(inputs, outputs)
    check_int32(words, matrices, inputs // 16, outputs * kind.size_bits // 2)
    assert (scales.shape[2], inputs % groups) == (outputs, 0)
    variant = TYPES[x.dtype].id, type_id, TYPES[scales.dtype].id, inputs // groups if groups > 1 else -1
    assert variant in marlin_variants(namespace), "the wheel has no such kernel"
    assert (global_scale is not None) == (scales.dtype == FP8)
    assert global_scale is None or (global_scale.dtype, global_scale.numel()) == (torch.float32, matrices)
    assert (zero_points is not None) == (kind == scalar_types.uint4)
    if zero_points is not None:
        check_int32(zero_points, matrices, groups, outputs // 8)
    assert all(tensor is None or tensor.is_contiguous() for tensor in (words, scales, global_scale, zero_points))
    assert locks.dtype == torch.int32
    assert len(locks) >= 4 * MOST_MULTIPROCESSORS


def _linear(out, x, locks, *weight):
    assert not locks.any()
    out.copy_(x.float() @ _matrix(*weight, x.dtype).T)


@operator("_C")
def marlin_gemm(x, out, words, bias, scales, global_scale, zero_points, locks, type_id, rows, outputs, inputs, *sums):
    stacked = None if zero_points is None else zero_points[None]
    _check("_C", x, words[None], bias, scales[None], global_scale, stacked, locks, type_id, rows, outputs, inputs)
    assert out is None, "it is not emulated"
    out = x.new_empty(rows, outputs)
    call_on_host(_linear, out, x, locks, words, scales, global_scale, zero_points, type_id)
    return out


def _experts(out, x, locks, tensors, type_id, *assignment):
    def matrix_of(expert):
        return _matrix(*(None if tensor is None else tensor[expert] for tensor in tensors), type_id, x.dtype)

    assert not locks.any()
    grouped_product(out, x, cache(matrix_of), *assignment)


@operator("_moe_C")
def moe_wna16_marlin_gemm(x, out, words, bias, scales, global_scale, zero_points, locks, *rest):
    pairs, owners, padded_count, weights, tile, top_k, weighted, type_id, rows, outputs, inputs, *_ = rest
    _check("_moe_C", x, words, bias, scales, global_scale, zero_points, locks, type_id, rows, outputs, inputs)
    assert tile in (8, 16, 32, 48, 64)
    assert (out.dtype, out.shape) == (x.dtype, (rows * top_k, outputs))
    assert (weights.dtype, weights.numel()) == (torch.float32, len(out))
    assert all(tensor.is_contiguous() for tensor in (x, out, weights))
    assignment = pairs, owners, padded_count, tile, top_k, weights if weighted else None
    call_on_host(_experts, out, x, locks, (words, scales, global_scale, zero_points), type_id, *assignment)
    return out
