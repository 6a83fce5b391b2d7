"""Quantisation, matrix products and experts."""

import torch
import torch.nn.functional as F

from runner_graph import call_on_host
from vllm_kernels.operators import FP8, HALF, capability, check_int32, check_rows, operator


def mm_to_float32(x, y, dtype):
    assert x.dtype == y.dtype in HALF
    assert dtype == torch.float32
    return x.float() @ y.float()


def _quantize(out, scales, x):
    groups = x.float().unflatten(1, (scales.shape[1], -1))
    scales.copy_(groups.abs().amax(2).clamp(min=1e-10) / (448 if out.dtype == FP8 else 127))
    scaled = (groups / scales[..., None]).flatten(1)
    out.copy_(scaled.clamp(-448, 448) if out.dtype == FP8 else scaled.round())


def _launch_quantize(out, scales, x, dtype, group):
    assert (out.dtype, out.shape) == (dtype, x.shape)
    assert (scales.dtype, scales.shape) == (torch.float32, (len(x), x.shape[1] / group))
    assert x.is_contiguous()
    assert out.is_contiguous()
    call_on_host(_quantize, out, scales, x)


@operator("_C")
def per_token_group_fp8_quant(x, out, scales, group, eps, least, largest, powers_of_two, transposed, aligned):
    assert (least, largest, powers_of_two) == (-448, 448, False)
    _launch_quantize(out, scales, x, FP8, group)


@operator("_C")
def dynamic_per_token_scaled_fp8_quant(out, x, scales, bound):
    _launch_quantize(out, scales, x, FP8, x.shape[1])


@operator("_C")
def dynamic_scaled_int8_quant(out, x, scales, zero_points):
    _launch_quantize(out, scales, x, torch.int8, x.shape[1])


def _restored(values, scales, block):
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values.float() * scales[rows[:, None], columns]


def _multiply(out, x, x_scales, matrix, scales, block):
    out.copy_(_restored(x, x_scales, (1, block[1])) @ _restored(matrix, scales, block).T)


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
    if x_scales.numel() == len(x) and scales.numel() == outputs:
        assert x_scales.is_contiguous()
        assert scales.is_contiguous()
        _launch_product(out, x, x_scales, transposed.T, scales.view(-1, 1), (1, inputs))
    else:
        assert capability() >= 90
        assert len(x) % 4 == 0
        assert x_scales.T.is_contiguous(), "the kernel takes block scales to be column-major, whatever their strides"
        assert scales.T.is_contiguous()
        _launch_product(out, x, x_scales, transposed.T, scales.T, (128, 128))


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


def _expert_product(x, matrix, scales, block):
    if scales is None:
        return x.float() @ matrix.float().T
    block = block or (1, x.shape[1])
    rounded, x_scales = torch.empty_like(x, dtype=matrix.dtype), torch.empty(len(x), x.shape[1] // block[1])
    _quantize(rounded, x_scales, x)
    return _restored(rounded, x_scales, (1, block[1])) @ _restored(matrix, scales, block).T


def _mix(out, x, gate_up, down, weights, ids, count, expert_map, quantization):
    assert ((ids >= 0) & (ids < count)).all(), "an id is not an expert's"
    local, total = ids if expert_map is None else expert_map[ids], torch.zeros(x.shape, dtype=torch.float32)
    for expert in set(local.flatten().tolist()) - {-1}:
        tokens, ranks = (local == expert).nonzero().T
        first, second = (s if s is None else s[expert] for s in (quantization.w1_scale, quantization.w2_scale))
        gate, up = _expert_product(x[tokens], gate_up[expert], first, quantization.block_shape).chunk(2, 1)
        result = _expert_product(F.silu(gate) * up, down[expert], second, quantization.block_shape)
        total.index_add_(0, tokens, result * weights[tokens, ranks, None])
    out.copy_(total)


def fused_experts(x, gate_up, down, weights, ids, *, global_num_experts, expert_map, quant_config):
    assert x.is_contiguous()
    assert weights.is_contiguous()
    assert weights.dtype == torch.float32
    assert global_num_experts < 992, "the kernel that sorts tokens by expert has 1024 threads"
    check_int32(ids, *weights.shape)
    stored = FP8 if quant_config.use_fp8_w8a8 else torch.int8 if quant_config.use_int8_w8a8 else x.dtype
    assert gate_up.dtype == down.dtype == stored
    assert stored != FP8 or capability() >= 89, "FP8 needs Ada or later"
    if stored != x.dtype and quant_config.block_shape is None:
        assert quant_config.per_act_token_quant
        assert quant_config.per_out_ch_quant
    if expert_map is None:
        assert global_num_experts == len(gate_up)
    else:
        check_int32(expert_map, global_num_experts)
    out = torch.empty_like(x)
    call_on_host(_mix, out, x, gate_up, down, weights, ids, global_num_experts, expert_map, quant_config)
    return out
