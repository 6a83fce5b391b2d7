"""vLLM's CUDA kernels, as kernels of the cuda backend. Their 8-bit products quantise the activations too."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config, int8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    per_token_group_quant_fp8,
    w8a8_triton_block_scaled_mm,
)

from runner_strategies import Activation, Backend, Norm, Weight

GATED = {Activation.SILU: "silu_and_mul", Activation.GELU: "gelu_and_mul", Activation.GELU_TANH: "gelu_tanh_and_mul"}


@cache
def _in_type(gain: Tensor, dtype: torch.dtype) -> Tensor:
    """A lasting copy. The first pass runs outside any capture, so the copy is not in a graph's memory."""
    return gain.to(dtype)


def _is_rms(norm: Norm) -> bool:
    return not norm.centred and norm.bias is None


def _normalize(backend: Backend, x: Tensor, norm: Norm) -> Tensor:
    rows = x if x.dim() == 3 else x.reshape(-1, 1, x.shape[-1])
    out = backend.empty(*rows.shape, dtype=x.dtype)
    ops.rms_norm(out, rows, _in_type(norm.gain, x.dtype), float(norm.eps))
    return out.view(x.shape)


def _add_normalize(backend: Backend, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """vLLM's kernel works in place, so it gets copies."""
    out, summed = (backend.empty(*x.shape, dtype=x.dtype).copy_(tensor) for tensor in (x, residual))
    ops.fused_add_rms_norm(out.flatten(0, -2), summed.flatten(0, -2), _in_type(norm.gain, x.dtype), float(norm.eps))
    return out, summed


def _is_gated(gated: bool) -> bool:
    return gated


def _activate(backend: Backend, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    out = backend.empty(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype)
    getattr(torch.ops._C, GATED[activation])(out.flatten(0, -2), x.flatten(0, -2).contiguous())
    return out


def _by_channel(weight: Weight) -> bool:
    return weight.block == (1, weight.inputs)


def _is_8_bit(weight: Weight) -> bool:
    """Whether it is in a format that vLLM's kernels read: FP8, or int8 with a scale for each output channel."""
    is_fp8 = weight.values.is_floating_point()
    return weight.is_simple and weight.scales is not None and (is_fp8 or _by_channel(weight))


def _takes_linear(weight: Weight) -> bool:
    """Unquantised weights are left to the backend's cuBLAS kernel, as in vLLM."""
    return _is_8_bit(weight) and weight.outputs % 16 == 0 and weight.inputs % 16 == 0


def _linear(
    backend: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    assert weight.scales is not None
    rows, values, scales = x.reshape(-1, x.shape[-1]).contiguous(), weight.values[0], weight.scales[0]
    if not _by_channel(weight):
        rows, row_scales = per_token_group_quant_fp8(rows, weight.block[1], use_ue8m0=False)
        product = w8a8_triton_block_scaled_mm(rows, values, row_scales, scales, list(weight.block), x.dtype)
    else:
        is_fp8 = values.is_floating_point()
        quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True) if is_fp8 else ops.scaled_int8_quant
        rows, row_scales = quantize(rows)[:2]
        product = ops.cutlass_scaled_mm(rows, values.T, row_scales, scales, x.dtype)
    return (product if bias is None else product + bias).to(dtype or x.dtype).view(*x.shape[:-1], weight.outputs)


def _takes_experts(gate_up: Weight, down: Weight) -> bool:
    is_unquantized = all(weight.is_simple and weight.scales is None for weight in (gate_up, down))
    return is_unquantized or (_is_8_bit(gate_up) and _is_8_bit(down))


def _experts(
    backend: Backend, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Weight, down: Weight, shared: Tensor | None
) -> Tensor:
    quantization = None
    if gate_up.scales is not None and down.scales is not None:
        scales, by_channel = (gate_up.scales, down.scales), _by_channel(gate_up)
        if gate_up.values.is_floating_point():
            block = None if by_channel else list(gate_up.block)
            quantization = fp8_w8a8_moe_quant_config(
                *scales, per_act_token_quant=by_channel, per_out_ch_quant=by_channel, block_shape=block
            )
        else:
            quantization = int8_w8a8_moe_quant_config(
                *scales, None, None, per_act_token_quant=True, per_out_ch_quant=True
            )
    # vLLM skips the experts that its map marks as absent. So all other ranks' experts become one more, absent expert.
    count = len(gate_up.values)
    expert_map = torch.nn.functional.pad(torch.arange(count, dtype=torch.int32, device=x.device), (0, 1), value=-1)
    routed = fused_experts(
        *(x.contiguous(), gate_up.values, down.values, weights, torch.where(ids < 0, count, ids).int()),
        global_num_experts=count + 1,
        expert_map=expert_map,
        quant_config=quantization,
    )
    return routed if shared is None else routed + shared


def register(backend: Backend, **_: Any) -> None:
    """Adds the kernels to the backend."""
    backend.add_kernel(Backend.normalize, _normalize, when=_is_rms)
    backend.add_kernel(Backend.add_normalize, _add_normalize, when=_is_rms)
    backend.add_kernel(Backend.activate, _activate, when=_is_gated)
    backend.add_kernel(Backend.linear, _linear, when=_takes_linear)
    backend.add_kernel(Backend.experts, _experts, when=_takes_experts)
