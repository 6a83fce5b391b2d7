"""A mixture of experts: routing, and the grouped products."""

from typing import cast

import torch
from torch import Tensor

from runner_backends.npu.products import linear
from runner_backends.npu.weights import grouped_scale_type, is_w8a8, operand
from runner_strategies import AnyWeight, PackedWeight, Routing

MOST_ROUTED, WIDEST_FUSED = 2048, 10240


def takes_routing(logits: Tensor, routing: Routing) -> bool:
    """Whether `route` takes these operands. Its operator always renormalises sigmoid scores, as DeepSeek V3 does."""
    group_size = logits.shape[1] // routing.groups
    sizes_fit = group_size > 2 and -(-group_size // 32) * 32 * routing.groups <= MOST_ROUTED
    return sizes_fit and (routing.renormalize or not routing.sigmoid)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """`Backend.route`, with ids in int32."""
    divides = routing.renormalize and not routing.sigmoid  # the operator leaves softmax scores as they are
    weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k(
        logits,
        routing.top_k,
        bias=routing.bias,
        k_group=routing.top_groups,
        group_count=routing.groups,
        group_select_mode=int(routing.bias is not None),
        norm_type=int(routing.sigmoid),
        routed_scaling_factor=1.0 if divides else routing.scale,
    )
    if divides:
        total = weights.sum(1, keepdim=True)
        weights = weights / (total if routing.scale == 1 else total / routing.scale)
    if routing.local_ids is not None:
        ids = routing.local_ids.index_select(0, ids.flatten()).view(ids.shape)
    return weights, ids


def _grouped(rows: Tensor, scales: Tensor | None, weight: AnyWeight, counts: Tensor, dtype: torch.dtype) -> Tensor:
    """Each expert's product with its rows. If the rows are int8 already, `scales` has their scales."""
    weight, quantized = operand(weight, dtype), {}
    if weight.scales is not None:
        if scales is None:
            rows, scales = torch.ops.npu.npu_dynamic_quant(rows)
        quantized = {"scale": [weight.scales.to(grouped_scale_type(dtype))], "per_token_scale": [scales]}
    (out,) = torch.ops.npu.npu_grouped_matmul(
        [rows],
        [weight.values],
        **quantized,
        group_list=counts,
        split_item=2,
        group_type=0,
        group_list_type=1,
        output_dtype=dtype,
    )
    return cast(Tensor, out)


def _fuses_swiglu(gate_up: AnyWeight, down: AnyWeight) -> bool:
    """One operator does the first product and SwiGLU, and quantises the result. It reads only whole tiles of NZ."""
    sizes_fit = gate_up.outputs <= WIDEST_FUSED and gate_up.outputs % 32 == gate_up.inputs % 16 == 0
    return isinstance(gate_up, PackedWeight) and is_w8a8(gate_up) and is_w8a8(down) and sizes_fit


def mix(x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight) -> Tensor:
    """The routed experts' weighted sum. Other ranks' experts become one more expert, outside the active range."""
    count, absent = len(gate_up.values) if gate_up.values.dim() == 3 else 1, ids < 0
    weights = weights.masked_fill(absent, 0).to(x.dtype)
    if count == 1:  # its weights are plain matrices, which the grouped product does not read in NZ
        hidden = torch.ops.npu.npu_swiglu(linear(x, gate_up, None, x.dtype))
        return linear(hidden, down, None, x.dtype).mul_(weights.sum(1, keepdim=True))
    rows, row_of_choice, counts, scales = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        ids.int().masked_fill(absent, count),
        active_num=ids.numel(),
        expert_num=count + 1,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
        quant_mode=1 if is_w8a8(gate_up) else -1,
    )
    if _fuses_swiglu(gate_up, down):
        rows, scales = torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(
            rows, [gate_up.values], [gate_up.scales], scales, counts, group_list_type=1
        )
    else:
        rows, scales = torch.ops.npu.npu_swiglu(_grouped(rows, scales, gate_up, counts, x.dtype)), None
    outputs = _grouped(rows, scales, down, counts, x.dtype)
    outputs[0].nan_to_num_(0, 0, 0)  # absent choices read this row with a weight of 0, whatever it holds
    return cast(Tensor, torch.ops.npu.npu_moe_token_unpermute(outputs, row_of_choice.clamp(min=0), weights))
