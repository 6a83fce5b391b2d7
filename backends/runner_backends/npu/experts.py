"""A mixture of experts: routing, and the grouped products."""

from functools import cached_property
from typing import cast

import torch
from attrs import evolve
from torch import Tensor

from runner_backends.npu import rows as row_operators
from runner_backends.npu.schemes import Scheme
from runner_backends.npu.weights import NpuWeight, operand
from runner_strategies import Activation, AnyWeight, Backend, ExpertMLP, InputQuantization, Routing

SWIGLU = ExpertMLP()
BY_TOKEN = Scheme.W8A8, Scheme.W4A8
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
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales.index_select(0, ids.flatten()).view(ids.shape)
    if routing.local_ids is not None:
        ids = routing.local_ids.index_select(0, ids.flatten()).view(ids.shape)
    return weights, ids


class Groups:
    """Rows that are sorted by their expert. Those after the last expert's are unused, and may hold anything."""

    def __init__(self, counts: Tensor, rows: int) -> None:
        self.counts = counts
        self._rows = rows

    @cached_property
    def _experts(self) -> Tensor:
        ends = self.counts.cumsum(0, dtype=torch.int32)[:-1]  # int64 would run on the slow AI CPU
        return (torch.arange(self._rows, dtype=torch.int32, device=ends.device)[:, None] >= ends).sum(1)

    def for_each_row(self, by_expert: Tensor) -> Tensor:
        """[experts or 1, width] -> [rows, width]"""
        return by_expert.expand(len(self.counts), -1).index_select(0, self._experts)


def _rounded(rows: Tensor, rounding: InputQuantization, groups: Groups) -> Tensor:
    """The rows, rounded and restored in plain torch. Under static rounding, each expert has a scale of its own."""
    if rounding.scale is None:
        return rounding.rounded(rows)
    scale = groups.for_each_row(rounding.scale.reshape(-1, 1))
    zero = 0.0 if rounding.zero_point is None else groups.for_each_row(rounding.zero_point.reshape(-1, 1))
    to_nearest = evolve(rounding, scale=scale.new_ones(1), zero_point=None)
    return (to_nearest.rounded(rows / scale + zero) - zero) * scale


def _grouped(
    rows: Tensor, scales: Tensor | None, weight: NpuWeight, bias: Tensor | None, groups: Groups, dtype: torch.dtype
) -> Tensor:
    """Each expert's product with its rows, which it may overwrite. If they are int8, `scales` has their scales."""
    quantized: dict[str, Tensor | None] = {}
    if weight.scheme in BY_TOKEN:
        if scales is None:
            rows, scales = torch.ops.npu.npu_dynamic_quant(rows)
        quantized = {"scale": weight.scales, "per_token_scale": scales, "bias": weight.correction}
    else:
        rows = rows if weight.rounding is None else _rounded(rows, weight.rounding, groups).to(dtype)
        if weight.scales is not None:
            offsets = torch.zeros_like(weight.scales) if weight.offsets is None else weight.offsets
            quantized = {"antiquant_scale": weight.scales, "antiquant_offset": offsets}
    (out,) = torch.ops.npu.npu_grouped_matmul(
        [rows],
        [weight.values],
        **{name: [tensor] for name, tensor in quantized.items() if tensor is not None},
        group_list=groups.counts,
        split_item=2,  # one result for all experts
        group_type=0,  # the groups divide the rows
        group_list_type=1,  # counts, not their running sums
        output_dtype=dtype,
    )
    # The operator's own bias cannot be a float under every scheme.
    return cast(Tensor, out if bias is None else out.add_(groups.for_each_row(bias)))


def _activated(both: Tensor, mlp: ExpertMLP) -> Tensor:
    """What lies between the two products. It may overwrite `both`."""
    if mlp.extensions:  # no fused operator has these
        return mlp.between_products(both)
    if mlp.activation == Activation.SILU and (mlp.alpha != 1 or mlp.limit or mlp.up_offset):
        settings = {"alpha": mlp.alpha, "limit": mlp.limit or torch.finfo(both.dtype).max, "bias": mlp.up_offset}
        return cast(Tensor, torch.ops.npu.npu_clipped_swiglu(both, **settings, interleaved=False))
    if mlp.limit:
        both.clamp_(max=mlp.limit)[:, both.shape[1] // 2 :].clamp_(min=-mlp.limit)
    if mlp.up_offset:
        both[:, both.shape[1] // 2 :].add_(mlp.up_offset)
    return row_operators.gated(both, mlp.activation)


def _fuses_swiglu(gate_up: NpuWeight, down: AnyWeight) -> bool:
    """One operator does the first product and SwiGLU, and quantises the result. It reads only whole tiles of NZ."""
    sizes_fit = gate_up.outputs <= WIDEST_FUSED and gate_up.outputs % 32 == gate_up.inputs % 16 == 0
    reads_int8 = isinstance(down, NpuWeight) and down.scheme in BY_TOKEN
    return gate_up.scheme == Scheme.W8A8 and gate_up.is_nz and reads_int8 and sizes_fit


def local_count(gate_up: AnyWeight) -> int:
    """The experts on this rank. One alone is packed as a plain matrix."""
    return len(gate_up.values) if gate_up.values.dim() == 3 else 1


def one_expert(backend: Backend, x: Tensor, gate_up: AnyWeight, down: AnyWeight, mlp: ExpertMLP) -> Tensor:
    """Its weights are plain matrices, which the grouped product does not read in NZ."""
    first, second = (None if bias is None else bias[0] for bias in (mlp.gate_up_bias, mlp.down_bias))
    return backend.linear(_activated(backend.linear(x, gate_up, first), mlp), down, second)


def sorted_experts(
    rows: Tensor, scales: Tensor | None, counts: Tensor, gate_up: NpuWeight, down: AnyWeight, mlp: ExpertMLP
) -> Tensor:
    """Each expert on its own run of the rows. They are int8 with `scales` if `gate_up` rounds by token."""
    groups, dtype = Groups(counts, len(rows)), gate_up.dtype
    if mlp is SWIGLU and _fuses_swiglu(gate_up, down):
        rows, scales = torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(
            rows, [gate_up.values], [gate_up.scales], scales, counts, group_list_type=1
        )
    else:
        rows, scales = _activated(_grouped(rows, scales, gate_up, mlp.gate_up_bias, groups, dtype), mlp), None
    return _grouped(rows, scales, operand(down, dtype), mlp.down_bias, groups, dtype)


def mix(
    backend: Backend, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, mlp: ExpertMLP
) -> Tensor:
    """The routed experts' weighted sum. Other ranks' experts become one more expert, outside the active range."""
    count, absent = local_count(gate_up), ids < 0
    weights = weights.masked_fill(absent, 0).to(x.dtype)
    if count == 1:
        return one_expert(backend, x, gate_up, down, mlp).mul_(weights.sum(1, keepdim=True))
    gate_up = operand(gate_up, x.dtype)
    rows, row_of_choice, counts, scales = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        ids.int().masked_fill(absent, count),
        active_num=ids.numel(),
        expert_num=count + 1,
        expert_tokens_num_type=1,  # counts, not their running sums
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
        quant_mode=1 if gate_up.scheme in BY_TOKEN else -1,  # int8 by token, or unquantised
    )
    outputs = sorted_experts(rows, scales, counts, gate_up, down, mlp)
    outputs[0].nan_to_num_(0, 0, 0)  # absent choices read this row with a weight of 0, whatever it holds
    return cast(Tensor, torch.ops.npu.npu_moe_token_unpermute(outputs, row_of_choice.clamp(min=0), weights))
