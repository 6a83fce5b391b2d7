"""Mixtures of experts, by vLLM's fused Triton kernel."""

from collections.abc import Iterator
from importlib import import_module

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEQuantConfig,
    fp8_w8a8_moe_quant_config,
    int8_w8a8_moe_quant_config,
)

from runner_backends.cuda.vllm_adapter.conditions import (
    FP8,
    HALF_TYPES,
    capability,
    is_8_bit,
    is_by_channel,
    is_unquantized,
)
from runner_strategies import AnyWeight, Backend, Weight

fused_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")


def _quantization(gate_up: Weight, down: Weight) -> FusedMoEQuantConfig:
    if gate_up.scales is None or down.scales is None:
        return FUSED_MOE_UNQUANTIZED_CONFIG
    scales = gate_up.scales, down.scales
    if gate_up.values.dtype != FP8:
        return int8_w8a8_moe_quant_config(*scales, None, None, per_act_token_quant=True, per_out_ch_quant=True)
    if is_by_channel(gate_up):
        return fp8_w8a8_moe_quant_config(*scales, per_act_token_quant=True, per_out_ch_quant=True)
    return fp8_w8a8_moe_quant_config(*scales, block_shape=list(gate_up.block))


def _routed(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    count, expert_map = len(gate_up.values), None
    if not gate_up.all_experts:
        # vLLM skips the experts that its map marks as absent. So other ranks' experts become one absent expert, 0.
        expert_map, ids, count = torch.arange(-1, count, dtype=torch.int32, device=x.device), ids + 1, count + 1
    out: Tensor = fused_moe.fused_experts(
        *(x.contiguous(), gate_up.values, down.values, weights.contiguous(), ids.int().contiguous()),
        global_num_experts=count,
        expert_map=expert_map,
        quant_config=_quantization(gate_up, down),
    )
    return out


class FusedExperts:
    """The kernel for this GPU, in an engine whose experts see at most `max_tokens` in a step."""

    def __init__(self, max_tokens: int) -> None:
        self._capability = capability()
        self._max_tokens = max_tokens
        self._examples: dict[object, tuple[Weight, Weight, int, torch.dtype]] = {}  # one layer of each shape

    def add_kernels(self, backend: Backend) -> None:
        """It takes unquantised weights, int8 by channel, and FP8 by channel or by block."""
        backend.add_kernel(Backend.experts, self._experts, when=self._takes)

    def warm_up(self, backend: Backend) -> None:
        """Runs each shape of layer once for each variant of the kernel."""
        for gate_up, down, top_k, dtype in list(self._examples.values()):
            for tokens in self._one_size_for_each_variant(gate_up, down, top_k, dtype):
                x = torch.zeros(tokens, gate_up.inputs, dtype=dtype, device=backend.device)
                ids = torch.arange(tokens * top_k, device=backend.device).view(tokens, top_k) % len(gate_up.values)
                _routed(x, torch.zeros_like(ids, dtype=torch.float32), ids, gate_up, down)

    def _one_size_for_each_variant(
        self, gate_up: Weight, down: Weight, top_k: int, dtype: torch.dtype
    ) -> Iterator[int]:
        """vLLM picks tiles by the number of tokens. Triton also compiles anew if a count is 1 or a multiple of 16.

        The kernel's counts are the pairs of a token and an expert, and those pairs padded to whole tiles. vLLM has
        other ways to pad if the pairs are few, or the tokens do not fill a tile.
        """
        quantization, experts, seen = _quantization(gate_up, down), len(gate_up.values) + (not gate_up.all_experts), []
        shapes, kind = (gate_up.values.shape, down.values.shape), quantization.config_name(dtype)
        for tokens in range(1, self._max_tokens + 1):
            tiles = fused_moe.try_get_optimal_moe_config(*shapes, top_k, kind, tokens, quantization.block_shape)
            pairs = tokens * top_k
            variant = (
                tiles,
                pairs % 16,
                pairs == 1,
                4 * pairs <= experts,
                pairs < experts,
                tokens < tiles["BLOCK_SIZE_M"],
            )
            if variant not in seen:
                seen.append(variant)
                yield tokens

    def _takes(self, x: Tensor, gate_up: AnyWeight, down: AnyWeight) -> bool:
        if not (isinstance(gate_up, Weight) and isinstance(down, Weight) and len(x)):
            return False
        if is_unquantized(gate_up) and is_unquantized(down):
            return x.dtype == gate_up.values.dtype == down.values.dtype
        are_alike = (is_by_channel(gate_up) and is_by_channel(down)) or gate_up.block == down.block
        return (
            x.dtype in HALF_TYPES
            and is_8_bit(gate_up, self._capability)
            and is_8_bit(down, self._capability)
            and gate_up.values.dtype == down.values.dtype
            and are_alike
        )

    def _experts(
        self,
        backend: Backend,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Weight,
        down: Weight,
        shared: Tensor | None,
    ) -> Tensor:
        shape = gate_up.values.shape, gate_up.values.dtype, gate_up.block, gate_up.all_experts, ids.shape[1], x.dtype
        self._examples.setdefault(shape, (gate_up, down, ids.shape[1], x.dtype))
        routed = _routed(x, weights, ids, gate_up, down)
        return routed if shared is None else routed.add_(shared)
