"""Weights in NZ, and their products: linear layers and experts, in 16 bits or W8A8."""

import os

import torch
from torch import Tensor

from runner_strategies import AnyWeight, PackedWeight, Packing, Refusal, Weight

NZ = 29
NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
POLICIES: dict[str, Packing] = {"0": "never", "1": "quantized", "2": "always"}


def packing_from_environment() -> Packing:
    """The packing policy that vllm-ascend's variable asks for."""
    if (value := os.environ.get(NZ_VARIABLE, "").strip() or "1") not in POLICIES:
        raise Refusal(f"{NZ_VARIABLE} must be 0, 1 or 2, not {value!r}")
    return POLICIES[value]


def takes(weight: AnyWeight) -> bool:
    """Whether the operators read this weight: unquantised, or int8 with a scale for each output channel.

    The device has no FP8, so not even the portable default could run such a weight. That raises `Refusal`.
    """
    if isinstance(weight, PackedWeight):
        return True
    if weight.values.dtype == torch.float8_e4m3fn:
        raise Refusal("the npu backend reads 8-bit weights only as int8, not FP8")
    is_w8a8 = (weight.values.dtype, weight.block) == (torch.int8, (1, weight.inputs))
    return weight.is_simple and (weight.scales is None or is_w8a8)


def _channel_scales(weight: Weight) -> Tensor | None:
    """[matrices, outputs]"""
    return None if weight.scales is None else weight.scales[..., 0]


def pack(weight: Weight) -> AnyWeight:
    """The weight in NZ, Ascend's tiled layout. Batched products and lookups cannot read NZ; float32 gains nothing."""
    if not takes(weight) or weight.use != "product" or weight.values.dtype == torch.float32:
        return weight
    scales, outputs, inputs = _channel_scales(weight), weight.outputs, weight.inputs
    values = weight.values.mT.contiguous()
    values = values[0] if len(values) == 1 else values  # a view of an NZ tensor would be copied at every use
    return PackedWeight(
        values if values.is_meta else torch.ops.npu.npu_format_cast(values, NZ), scales, outputs, inputs, inputs
    )


def _operands(weight: AnyWeight) -> tuple[Tensor, Tensor | None]:
    """[[matrices,] inputs, outputs], and the scales."""
    if isinstance(weight, PackedWeight):
        return weight.values, weight.scales
    return (weight.values[0] if len(weight.values) == 1 else weight.values).mT, _channel_scales(weight)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`Backend.linear`. With an int8 weight, each token of `x` is quantised too."""
    (matrix, scales), rows = _operands(weight), x.reshape(-1, x.shape[-1])
    if scales is None:
        out = torch.mm(rows.to(matrix.dtype), matrix)
    else:
        rows, row_scales = torch.ops.npu.npu_dynamic_quant(rows.contiguous())
        out = torch.ops.npu.npu_quant_matmul(rows, matrix, scales[0], pertoken_scale=row_scales, output_dtype=x.dtype)
    return (out if bias is None else out + bias).to(dtype).view(*x.shape[:-1], out.shape[1])


def _grouped(x: Tensor, weight: AnyWeight, counts: Tensor) -> Tensor:
    (matrices, scales), dtype, quantized = _operands(weight), x.dtype, {}
    if scales is not None:
        x, row_scales = torch.ops.npu.npu_dynamic_quant(x)
        # The operator pairs a bfloat16 result with bfloat16 scales, and a float16 one with float32.
        quantized = {
            "scale": [scales.to(dtype) if dtype == torch.bfloat16 else scales],
            "per_token_scale": [row_scales],
        }
    out: Tensor = torch.ops.npu.npu_grouped_matmul(
        [x],
        [matrices if matrices.dim() == 3 else matrices[None]],
        **quantized,
        group_list=counts,
        split_item=2,
        group_type=0,
        group_list_type=1,
        output_dtype=dtype,
    )[0]
    return out


def experts(x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight) -> Tensor:
    """The routed experts' weighted sum. Other ranks' experts become one more expert, outside the active range."""
    count = len(gate_up.values) if gate_up.values.dim() == 3 else 1
    rows, row_of_choice, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        torch.where(ids < 0, count, ids).int(),
        active_num=ids.numel(),
        expert_num=count + 1,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )
    outputs = _grouped(torch.ops.npu.npu_swiglu(_grouped(rows, gate_up, counts)), down, counts)
    outputs[0].nan_to_num_(0, 0, 0)  # absent choices read this row with a weight of 0, whatever it holds
    out: Tensor = torch.ops.npu.npu_moe_token_unpermute(
        outputs, row_of_choice.clamp(min=0), weights.masked_fill(ids < 0, 0).to(x.dtype)
    )
    return out
