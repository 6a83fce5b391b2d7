"""Mixtures of experts, by vLLM's Triton kernel and by Marlin.

vLLM's `fused_experts` runs plain SwiGLU layers whole. Any other layer is two grouped products, with its activation
between them.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
import triton.language as tl
from attrs import frozen
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEQuantConfig,
    fp8_w8a8_moe_quant_config,
    int8_w8a8_moe_quant_config,
)
from vllm.utils import deep_gemm

from runner_backends.cuda.vllm_adapter import marlin
from runner_backends.cuda.vllm_adapter.assignment import Assignment
from runner_backends.cuda.vllm_adapter.conditions import (
    E8M0,
    FP8,
    HALF_TYPES,
    capability,
    is_by_channel,
    is_symmetric_and_dynamic,
    is_unquantized,
    is_w8a8,
)
from runner_backends.cuda.vllm_adapter.inputs import quantize_by_group, quantize_by_token
from runner_backends.cuda.vllm_adapter.marlin_weights import MarlinWeight
from runner_strategies import Activation, AnyWeight, Backend, ExpertMLP, Weight

fused_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")

SWIGLU = ExpertMLP()
TRITON_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
Stack = Weight | MarlinWeight


def _quantization(gate_up: Weight, down: Weight) -> FusedMoEQuantConfig:
    if gate_up.scales is None or down.scales is None:
        return FUSED_MOE_UNQUANTIZED_CONFIG
    scales = gate_up.scales, down.scales
    if gate_up.values.dtype != FP8:
        return int8_w8a8_moe_quant_config(*scales, None, None, per_act_token_quant=True, per_out_ch_quant=True)
    if is_by_channel(gate_up):
        return fp8_w8a8_moe_quant_config(*scales, per_act_token_quant=True, per_out_ch_quant=True)
    return fp8_w8a8_moe_quant_config(*scales, block_shape=list(gate_up.block))


def _block_shape(weight: Weight) -> list[int] | None:
    return None if weight.scales is None or is_by_channel(weight) else list(weight.block)


def _suits_fused_experts(weight: Weight) -> bool:
    """vLLM decides for itself whether the scales of groups of inputs are powers of two."""
    if (rounding := weight.input_quantization) is None or rounding.group is None:
        return True
    return (rounding.scale_dtype == E8M0) == deep_gemm.is_deep_gemm_e8m0_used()


def _activated(backend: Backend, both: Tensor, mlp: ExpertMLP) -> Tensor:
    """What lies between the two products. It may overwrite `both`."""
    if mlp.activation == Activation.RELU2 and not (mlp.gated or mlp.limit):
        out = backend.empty(*both.shape, dtype=both.dtype)
        torch.ops._C.relu_squared(out, both.contiguous())
        return out
    if mlp.extensions:
        return mlp.between_products(both)
    if mlp.activation == Activation.SILU and (mlp.alpha, mlp.limit, mlp.up_offset) != (1, 0, 0):
        out = backend.empty(len(both), both.shape[1] // 2, dtype=both.dtype)
        options = map(float, (mlp.limit or torch.inf, mlp.alpha, mlp.up_offset))
        torch.ops._C.silu_and_mul_with_clamp(out, both.contiguous(), *options)
        return out
    gate, up = both.chunk(2, dim=1)
    if mlp.limit:
        gate.clamp_(max=mlp.limit)
        up.clamp_(-mlp.limit, mlp.limit)
    if mlp.up_offset:
        up.add_(mlp.up_offset)
    return backend.activate(both, mlp.activation, gated=True)


@frozen(eq=False)
class _Layer:
    """One layer's experts, and how they are called."""

    gate_up: Stack
    down: Stack
    mlp: ExpertMLP
    top_k: int
    dtype: torch.dtype

    @property
    def variant(self) -> tuple[object, ...]:
        """What layers that need the same compiled kernels have in common."""
        stacks = (
            (weight.values.shape, weight.values.dtype, weight.block, _suits_fused_experts(weight))
            for weight in self.triton_weights
        )
        return *stacks, self.gate_up.all_experts, self.mlp is SWIGLU, self.top_k, self.dtype

    @property
    def triton_weights(self) -> list[Weight]:
        """Those that the Triton kernel multiplies."""
        return [weight for weight in (self.gate_up, self.down) if isinstance(weight, Weight)]

    def tiles(self, weight: Weight, tokens: int) -> dict[str, Any]:
        """vLLM's tuned configuration of the Triton kernel."""
        shapes = ((len(stack.values), stack.outputs, stack.inputs) for stack in (self.gate_up, self.down))
        kind = _quantization(weight, weight).config_name(self.dtype)
        return dict(fused_moe.try_get_optimal_moe_config(*shapes, self.top_k, kind, tokens, _block_shape(weight)))

    def run(self, backend: Backend, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The weighted sum of each token's experts."""
        assignment = Assignment(weights, ids, len(self.gate_up.values), self.gate_up.all_experts)
        if self._is_plain():
            gate_up, down = self.triton_weights
            out: Tensor = fused_moe.fused_experts(
                *(x.contiguous(), gate_up.values, down.values, assignment.weights, assignment.mapped_ids),
                global_num_experts=assignment.mapped_experts,
                expert_map=assignment.expert_map,
                quant_config=_quantization(gate_up, down),
            )
            return out
        both = self._product(x, self.gate_up, assignment, is_last=False)
        if self.mlp.gate_up_bias is not None:
            both += self.mlp.gate_up_bias.to(x.dtype)[assignment.ids]
        results = self._product(_activated(backend, both, self.mlp), self.down, assignment, is_last=True)
        if self.mlp.down_bias is not None:
            results.addcmul_(self.mlp.down_bias.to(x.dtype)[assignment.ids], (weights * (ids >= 0)).reshape(-1, 1))
        return results.view(*ids.shape, -1).sum(1)

    def _is_plain(self) -> bool:
        if self.mlp is not SWIGLU or len(weights := self.triton_weights) < 2:
            return False
        first, second = ((weight.values.dtype, _block_shape(weight)) for weight in weights)
        return first == second and all(map(_suits_fused_experts, weights))

    def _product(self, x: Tensor, weight: Stack, assignment: Assignment, is_last: bool) -> Tensor:
        """[tokens or pairs, inputs] -> [pairs, outputs]. The last product is weighted by the router."""
        if isinstance(weight, MarlinWeight):
            return marlin.expert_product(x, weight, assignment, is_last)
        rows, row_scales = x.contiguous(), None
        if (rounding := weight.input_quantization) is not None and rounding.group is None:
            rows, row_scales = quantize_by_token(rows, rounding.dtype)
        elif rounding is not None and rounding.group is not None:
            rows = x.new_empty(x.shape, dtype=FP8)
            row_scales = x.new_empty(len(x), weight.inputs // rounding.group, dtype=torch.float32)
            quantize_by_group(rows, row_scales, x.contiguous(), rounding)
        out, tiles = assignment.result(weight.outputs, x.dtype, is_last), self.tiles(weight, assignment.tokens)
        fused_moe.invoke_fused_moe_triton_kernel(
            *(rows, weight.values, out.unflatten(0, (-1, self.top_k)), row_scales, weight.scales, assignment.weights),
            *(*assignment.sorted_into(tiles["BLOCK_SIZE_M"]), is_last, 1 if is_last else self.top_k, tiles),
            compute_type=TRITON_TYPES[x.dtype],
            use_fp8_w8a8=rows.dtype == FP8,
            use_int8_w8a8=rows.dtype == torch.int8,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=rounding is not None and rounding.group is None,
            block_shape=_block_shape(weight),
        )
        return out


class FusedExperts:
    """The kernels for this GPU, in an engine whose experts see at most `max_tokens` in a step."""

    def __init__(self, max_tokens: int) -> None:
        self._capability = capability()
        self._max_tokens = max_tokens
        self._examples: dict[object, _Layer] = {}  # one layer of each variant

    def add_kernels(self, backend: Backend) -> None:
        """They take unquantised weights, those that `suits` accepts, and those that are packed for Marlin."""
        backend.add_kernel(Backend.experts, self._experts, when=self._takes)
        honours = "relu2", "ungated", "limits_activated"
        backend.add_kernel(Backend.custom_experts, self._experts, when=self._takes, honours=honours)

    def suits(self, weight: Weight) -> bool:
        """Whether the Triton kernel multiplies this 8-bit weight, and rounds the input as the weight says."""
        rounding = weight.input_quantization
        return rounding is not None and is_symmetric_and_dynamic(rounding) and is_w8a8(weight, self._capability)

    def warm_up(self, backend: Backend) -> None:
        """Runs each kind of layer once for each variant of the Triton kernel. Marlin compiles nothing."""
        for layer in list(self._examples.values()):
            for tokens in self._one_size_for_each_variant(layer) if layer.triton_weights else ():
                x = torch.zeros(tokens, layer.gate_up.inputs, dtype=layer.dtype, device=backend.device)
                ids = torch.arange(tokens * layer.top_k, device=backend.device).view(tokens, -1)
                layer.run(backend, x, torch.zeros_like(ids, dtype=torch.float32), ids % len(layer.gate_up.values))

    def _one_size_for_each_variant(self, layer: _Layer) -> Iterator[int]:
        """vLLM picks tiles by the number of tokens. Triton also compiles anew if a count is 1 or a multiple of 16.

        The kernel's counts are the pairs of a token and an expert, and those pairs padded to whole tiles. vLLM has
        other ways to pad if the pairs are few, or the tokens do not fill a tile.
        """
        experts, seen = len(layer.gate_up.values) + (not layer.gate_up.all_experts), []
        for tokens in range(1, self._max_tokens + 1):
            tilings, pairs = [layer.tiles(weight, tokens) for weight in layer.triton_weights], tokens * layer.top_k
            are_short = [tokens < tiles["BLOCK_SIZE_M"] for tiles in tilings]
            variant = tilings, are_short, pairs % 16, pairs == 1, 4 * pairs <= experts, pairs < experts
            if variant not in seen:
                seen.append(variant)
                yield tokens

    def _takes(self, x: Tensor, gate_up: AnyWeight, down: AnyWeight) -> bool:
        return self._takes_weight(x, gate_up) and self._takes_weight(x, down)

    def _takes_weight(self, x: Tensor, weight: AnyWeight) -> bool:
        if not isinstance(weight, Weight):
            return isinstance(weight, MarlinWeight)
        if is_unquantized(weight):
            return x.dtype == weight.values.dtype
        return x.dtype in HALF_TYPES and self.suits(weight)

    def _experts(
        self,
        backend: Backend,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Stack,
        down: Stack,
        shared: Tensor | None,
        mlp: ExpertMLP = SWIGLU,
    ) -> Tensor:
        if not len(x):
            return backend.empty(*x.shape, dtype=x.dtype)
        layer = _Layer(gate_up, down, mlp, ids.shape[1], x.dtype)
        self._examples.setdefault(layer.variant, layer)
        routed = layer.run(backend, x, weights, ids)
        return routed if shared is None else routed.add_(shared)
