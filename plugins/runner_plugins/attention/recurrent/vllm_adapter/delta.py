"""The forward passes around the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from runner_graph import result_between_pieces
from runner_plugins.attention.recurrent.vllm_adapter.common import Forward
from runner_strategies import Attention, DeltaGates, DeltaSite, GatedNorm, Refusal


def _rate(module: Any) -> Tensor:
    rate: Tensor = -module.A_log.data.float().exp()
    return rate


def _sorted_columns(heads: int, sizes: list[int], device: torch.device) -> Tensor:
    """For a projection that has one part of each size for every head: the columns that put like parts together."""
    parts = torch.arange(heads * sum(sizes), dtype=torch.int32, device="cpu").view(heads, -1).split(sizes, dim=1)
    return torch.cat([part.flatten() for part in parts]).to(device)


class QwenForward(Forward):
    site: DeltaSite

    def __init__(self, module: Any, plugin: Attention, model_config: Any) -> None:
        super().__init__(module, plugin, model_config)
        self.site = site = DeltaSite(
            **self.site_fields(module.conv1d, module.activation),
            key_heads=module.num_k_heads // module.tp_size,
            key_size=module.head_k_dim,
            value_heads=module.num_v_heads // module.tp_size,
            value_size=module.head_v_dim,
            gates=DeltaGates(rate=_rate(module), bias=module.dt_bias.data.float(), beta_scale=module.beta_scale),
        )
        norm = module.norm
        self.norm = GatedNorm(gain=norm.weight.data.float()[None], eps=norm.eps, sigmoid=norm.activation == "sigmoid")
        self.columns: list[Tensor] = []
        if module.gqa_interleaved_layout:  # Qwen3-Next's projections are ordered by key head
            group = site.value_heads // site.key_heads
            sizes = [site.key_size] * 2 + [group * site.value_size] * 2, [group] * 2
            self.columns = [_sorted_columns(site.key_heads, parts, self.backend.device) for parts in sizes]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module, heads, size = self.module, self.site.value_heads, self.site.value_size
        projections = module.in_proj_qkvz(hidden_states)[0], module.in_proj_ba(hidden_states)[0]
        qkvz, ba = map(self.backend.take_columns, projections, self.columns) if self.columns else projections
        x, gate = qkvz.tensor_split([-heads * size], dim=1)
        b, a = module.split_ba(ba)
        mixed = result_between_pieces(self.layer.attend, (len(x), heads, size), x, a, b)
        gated = self.backend.gated_normalize(mixed, gate.unflatten(1, (heads, size)), self.norm)
        result: Tensor = module.out_proj(gated.flatten(1))[0]
        return result


class KimiForward(Forward):
    site: DeltaSite

    def __init__(self, module: Any, plugin: Attention, model_config: Any) -> None:
        super().__init__(module, plugin, model_config)
        if module.use_full_rank_gate or module.gate_lower_bound is not None:
            raise Refusal(f"{module.prefix} has use_full_rank_gate or gate_lower_bound, which kda does not support")
        heads, size = module.local_num_heads, module.head_dim
        self.site = DeltaSite(
            **self.site_fields(module.conv1d, module.activation),
            key_heads=heads,
            key_size=size,
            value_heads=heads,
            value_size=size,
            gates=DeltaGates(rate=_rate(module), bias=module.dt_bias.data.float().view(heads, size)),
        )
        # vLLM's norm has a fixed epsilon, and the model's is the configured one.
        self.norm = GatedNorm(gain=module.o_norm.weight.data.float()[None], eps=module.layer_norm_epsilon, sigmoid=True)

    def __call__(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        module, heads, size = self.module, self.site.value_heads, self.site.value_size
        x, b, low_rank_a = module.in_proj_qkvgfab(hidden_states)[0].split([3 * heads * size, heads, size], dim=1)
        a = module.f_b_proj(low_rank_a)[0].unflatten(1, (heads, size))
        gate = module.g_b_proj(module.g_a_proj(hidden_states)[0])[0].unflatten(1, (heads, size))
        mixed = result_between_pieces(self.layer.attend, (len(x), heads, size), x, a, b)
        result: Tensor = module.o_proj(self.backend.gated_normalize(mixed, gate, self.norm).flatten(1))[0]
        return result
