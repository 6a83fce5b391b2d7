"""vLLM's CUDA kernels in place of the backend's plain torch. What one of them does not take stays plain."""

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

from runner_backends.cuda import CudaBackend
from runner_backends.reference import layers
from runner_strategies import Activation, Weight

GATED = {Activation.SILU: "silu_and_mul", Activation.GELU: "gelu_and_mul", Activation.GELU_TANH: "gelu_tanh_and_mul"}


@cache
def _in_type(gain: Tensor, dtype: torch.dtype) -> Tensor:
    """The first pass runs outside any capture, so the copy is not in a graph's memory."""
    return gain.to(dtype)


def normalize(
    out: Tensor,
    summed: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> None:
    if centred or bias is not None:
        layers.normalize(out, summed, x, residual, gain, bias, eps, centred)
    elif summed is None or residual is None:
        ops.rms_norm(out, x, _in_type(gain, x.dtype), eps)
    else:
        ops.fused_add_rms_norm(out.copy_(x)[:, 0], summed.copy_(residual)[:, 0], _in_type(gain, x.dtype), eps)


def activate(out: Tensor, x: Tensor, activation: Activation) -> None:
    if x.shape == out.shape:
        layers.activate(out, x, activation)
    else:
        getattr(torch.ops._C, GATED[activation])(out, x.contiguous())


def _by_channel(weight: Weight) -> bool:
    return weight.block == (1, weight.values.shape[2])


def linear(plain: Any, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    """These quantise the activations too. 16-bit weights go to cuBLAS, as in vLLM."""
    values, is_fp8 = weight.values[0], weight.values.is_floating_point()
    if weight.scales is None or any(size % 16 for size in values.shape) or not (is_fp8 or _by_channel(weight)):
        plain(out, x, weight, bias)
        return
    rows, scales = x[:, 0].contiguous(), weight.scales[0]
    if not _by_channel(weight):
        rows, row_scales = per_token_group_quant_fp8(rows, weight.block[1], use_ue8m0=False)
        product = w8a8_triton_block_scaled_mm(rows, values, row_scales, scales, list(weight.block), x.dtype)
    else:
        quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True) if is_fp8 else ops.scaled_int8_quant
        rows, row_scales = quantize(rows)[:2]
        product = ops.cutlass_scaled_mm(rows, values.T, row_scales, scales, x.dtype)
    out[:, 0] = product if bias is None else product + bias


def experts(
    plain: Any,
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    shared: Tensor | None,
) -> None:
    quantization = None
    if gate_up.scales is not None and down.scales is not None:
        scales, by_channel = (gate_up.scales, down.scales), _by_channel(gate_up)
        if gate_up.values.is_floating_point():
            block = None if by_channel else list(gate_up.block)
            quantization = fp8_w8a8_moe_quant_config(
                *scales, per_act_token_quant=by_channel, per_out_ch_quant=by_channel, block_shape=block
            )
        elif by_channel:
            quantization = int8_w8a8_moe_quant_config(
                *scales, None, None, per_act_token_quant=True, per_out_ch_quant=True
            )
        else:
            plain(out, x, weights, ids, gate_up, down, shared)
            return
    # vLLM learns of another rank's experts from a map, so all of those become one more expert that is absent.
    count = len(gate_up.values)
    present = torch.nn.functional.pad(torch.arange(count, dtype=torch.int32, device=x.device), (0, 1), value=-1)
    routed = fused_experts(
        *(x.contiguous(), gate_up.values, down.values, weights, torch.where(ids < 0, count, ids).int()),
        global_num_experts=count + 1,
        expert_map=present,
        quant_config=quantization,
    )
    out.copy_(routed if shared is None else routed + shared)


def register(backend: CudaBackend, **_: Any) -> None:
    plain = dict(backend.kernels)
    backend.kernels |= {"normalize": normalize, "activate": activate}
    backend.kernels |= {kernel.__name__: partial(kernel, plain[kernel.__name__]) for kernel in (linear, experts)}
