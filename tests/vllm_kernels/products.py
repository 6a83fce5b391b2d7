"""Quantisation and 8-bit products."""

import torch

from runner_graph import call_on_host
from vllm_kernels.operators import FP8, HALF, capability, check_int32, check_rows, operator


def mm_to_float32(x, y, dtype):
    assert x.dtype == y.dtype in HALF
    assert dtype == torch.float32
    return x.float() @ y.float()


def _store(out, scaled):
    out.copy_(scaled.clamp(-448, 448) if out.dtype == FP8 else scaled.round().clamp(-128, 127))


def quantize(out, scales, x, powers_of_two=False):
    groups = x.float().unflatten(1, (scales.shape[1], -1))
    scales.copy_(groups.abs().amax(2).clamp(min=1e-10) / (448 if out.dtype == FP8 else 127))
    if powers_of_two:
        scales.log2_().ceil_().exp2_()
    _store(out, (groups / scales[..., None]).flatten(1))


def _quantize_with(out, x, scales, zero_points):
    scaled = x.float() / scales
    _store(out, scaled if zero_points is None else scaled.round() + zero_points)


def _quantize_range(out, scales, x, zero_points):
    low, high = x.float().aminmax(dim=1, keepdim=True)
    scales.copy_((high - low) / 255)
    zero_points.copy_((-128 - low / scales).round().nan_to_num())
    _quantize_with(out, x, scales, zero_points)


def _check_quantize(out, scales, x, dtype, shape, zero_points=None):
    assert (out.dtype, out.shape) == (dtype, x.shape)
    assert (scales.dtype, scales.shape) == (torch.float32, shape)
    assert x.is_contiguous()
    assert out.is_contiguous()
    if zero_points is not None:
        check_int32(zero_points, *shape)


@operator("_C")
def per_token_group_fp8_quant(x, out, scales, group, eps, least, largest, powers_of_two, transposed, aligned):
    assert (least, largest) == (-448, 448)
    _check_quantize(out, scales, x, FP8, (len(x), x.shape[1] / group))
    call_on_host(quantize, out, scales, x, powers_of_two)


@operator("_C")
def dynamic_per_token_scaled_fp8_quant(out, x, scales, bound):
    _check_quantize(out, scales, x, FP8, (len(x), 1))
    call_on_host(quantize, out, scales, x)


@operator("_C")
def dynamic_scaled_int8_quant(out, x, scales, zero_points):
    _check_quantize(out, scales, x, torch.int8, (len(x), 1), zero_points)
    if zero_points is None:
        call_on_host(quantize, out, scales, x)
    else:
        call_on_host(_quantize_range, out, scales, x, zero_points)


@operator("_C")
def static_scaled_int8_quant(out, x, scale, zero_point):
    _check_quantize(out, scale, x, torch.int8, (1,), zero_point)
    call_on_host(_quantize_with, out, x, scale, zero_point)


@operator("_C")
def static_scaled_fp8_quant(out, x, scale, group_shape=None):
    assert group_shape is None
    check_rows(x, aligned=False)
    _check_quantize(out, scale, x.contiguous(), FP8, (1,))
    call_on_host(_quantize_with, out, x, scale, None)


def restored(values, scales, block):
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values.float() * scales[rows[:, None], columns]


def _multiply(out, x, x_scales, matrix, scales, block):
    out.copy_(restored(x, x_scales, (1, block[1])) @ restored(matrix, scales, block).T)


def _launch_product(out, x, x_scales, matrix, scales, block):
    """`matrix` is [outputs, inputs]."""
    outputs, inputs = matrix.shape
    assert x.dtype == matrix.dtype
    assert x.dtype == torch.int8 or (x.dtype == FP8 and capability() >= 89), "FP8 needs Ada or later"
    assert x_scales.dtype == scales.dtype == torch.float32
    assert x_scales.shape == (len(x), inputs / block[1])
    assert scales.shape == (-(-outputs // block[0]), inputs / block[1])
    assert (out.shape, x.shape[1]) == ((len(x), outputs), inputs)
    check_rows(out, x, matrix)
    call_on_host(_multiply, out, x, x_scales, matrix, scales, block)


@operator("_C")
def cutlass_scaled_mm_supports_block_fp8(found):
    return found >= 90


@operator("_C")
def cutlass_scaled_mm(out, x, transposed, x_scales, scales, bias):
    inputs, outputs = transposed.shape
    assert out.dtype in HALF
    assert bias is None
    assert x.dtype == FP8 or capability() < 100, "int8 is not supported on Blackwell"
    if x_scales.numel() in (1, len(x)) and scales.numel() == outputs:
        assert x_scales.is_contiguous()
        assert scales.is_contiguous()
        _launch_product(out, x, x_scales.view(-1, 1).expand(len(x), 1), transposed.T, scales.view(-1, 1), (1, inputs))
    else:
        assert capability() >= 90
        assert len(x) % 4 == 0
        assert x_scales.T.is_contiguous(), "the kernel takes block scales to be column-major, whatever their strides"
        assert scales.T.is_contiguous()
        _launch_product(out, x, x_scales, transposed.T, scales.T, (128, 128))


def _multiply_shifted(out, x, transposed, x_scales, scales, sums, zero_points):
    shift = sums.view(1, -1) if zero_points is None else zero_points.view(-1, 1) * sums.view(1, -1)
    out.copy_((x.double() @ transposed.double() - shift) * x_scales.view(-1, 1) * scales.view(1, -1))


@operator("_C")
def cutlass_scaled_mm_azp(out, x, transposed, x_scales, scales, sums, zero_points, bias):
    assert capability() < 100, "int8 is not supported on Blackwell"
    assert (x.dtype, transposed.dtype, bias) == (torch.int8, torch.int8, None)
    assert out.dtype in HALF
    assert x_scales.dtype == scales.dtype == torch.float32
    assert x_scales.numel() in (1, len(x))
    assert scales.is_contiguous()
    check_rows(out, x, transposed.T)
    check_int32(sums, out.shape[1])
    if zero_points is not None:
        check_int32(zero_points, len(x), 1)
    call_on_host(_multiply_shifted, out, x, transposed, x_scales, scales, sums, zero_points)


def fp8_gemm_nt(x, weight, out, disable_ue8m0_cast):
    assert capability() == 90, "Blackwell takes only scales that are powers of two"
    assert disable_ue8m0_cast
    assert out.dtype == torch.bfloat16
    assert out.shape[1] % 64 == 0
    assert x[1].stride(0) == 1, "other scales would be transposed in one more launch"
    assert x[1].stride(1) % 4 == 0
    assert weight[1].is_contiguous()
    _launch_product(out, *x, *weight, (128, 128))


def triton_block_scaled_mm(x, matrix, x_scales, scales, block, dtype):
    assert x.is_contiguous()
    out = torch.empty(len(x), len(matrix), dtype=dtype)
    _launch_product(out, x, x_scales, matrix, scales, block)
    return out
