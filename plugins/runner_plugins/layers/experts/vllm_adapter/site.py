"""The weights of one of vLLM's layers of experts, and where they lie among the ranks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from attrs import evolve
from torch import Tensor
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from runner_plugins.layers.experts.slots import experts_by_slot, local_slot_table, with_spare_slots
from runner_strategies import (
    Activation,
    AnyWeight,
    ExpertMLP,
    ExpertSite,
    Ints,
    Loader,
    Plugin,
    Refusal,
    Weight,
)

INTERLEAVED = "swigluoai"  # gpt-oss's, whose gate and up projections take turns in the outputs
PLAIN = {"silu": Activation.SILU, "gelu": Activation.GELU, "gelu_tanh": Activation.GELU_TANH, "relu2": Activation.RELU2}
ACTIVATIONS = {
    **{name: ExpertMLP(activation=activation) for name, activation in PLAIN.items()},
    **{f"{name}_no_mul": ExpertMLP(activation=activation, gated=False) for name, activation in PLAIN.items()},
    INTERLEAVED: ExpertMLP(alpha=1.702, limit=7.0, up_offset=1.0),
    "swigluoai_uninterleave": ExpertMLP(),
    "swiglustep": ExpertMLP(limit=7.0, limits_activated=True),
}
# The layer's settings that vLLM reads for each activation, by the field that they set.
SETTINGS = {
    "silu": {"limit": "swiglu_limit"},
    "swiglustep": {"limit": "swiglu_limit"},
    "swigluoai_uninterleave": {"limit": "swiglu_limit", "alpha": "swiglu_alpha", "up_offset": "swiglu_beta"},
}


def _gates_first(by_output: Tensor) -> Tensor:
    """[experts, outputs, ...], from interleaved to all gates and then all up projections."""
    return torch.unflatten(by_output, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _deinterleaved(weight: Weight) -> Weight:
    if weight.block[0] != 1:
        raise Refusal("experts with interleaved gates cannot share a scale between outputs")
    scales, zero_points, output_scales = (
        None if part is None else _gates_first(part)
        for part in (weight.scales, weight.zero_points, weight.output_scales)
    )
    return evolve(
        weight, values=_gates_first(weight.values), scales=scales, zero_points=zero_points, output_scales=output_scales
    )


def _mlp(routed: Any) -> ExpertMLP | None:
    """None for plain SwiGLU."""
    activation = routed.activation.value
    given = {field: value for field, key in SETTINGS.get(activation, {}).items() if (value := getattr(routed, key))}
    mlp = evolve(ACTIVATIONS[activation], **given)
    if not routed.moe_config.has_bias:
        return None if activation == "silu" and not given else mlp
    gate_up, down = routed.w13_bias.data.float(), routed.w2_bias.data.float()
    gate_up = _gates_first(gate_up) if activation == INTERLEAVED else gate_up
    return evolve(mlp, gate_up_bias=gate_up, down_bias=down)


@cache
def _expert_ranks(experts: int, ranks: int, strategy: Any) -> Ints:
    """The rank into which vLLM loads each expert."""
    maps: Any = [determine_expert_map(ranks, rank, experts, strategy)[1] for rank in range(ranks)]
    holders: Ints = torch.stack(maps).argmax(0).cpu().numpy()
    return holders


def site_of(layer: MoERunner, plugin: Plugin, loader: Loader) -> ExpertSite:
    routed, config, ranks = layer.routed_experts, layer.moe_config, plugin.ranks
    slot_ranks = slot_experts = local_slots = None
    held = slots = config.num_local_experts
    if routed.expert_map is not None:
        slot_ranks = _expert_ranks(config.num_experts, ranks.experts.size, routed.expert_placement_strategy)
        if (asked := loader.expert_slots(config.num_experts)) is not None:
            slots, slot_experts = asked, experts_by_slot(slot_ranks, asked)
            slot_ranks = np.arange(ranks.experts.size).repeat(slots)
        local_slots = plugin.backend.upload(local_slot_table(slot_ranks, ranks.experts.rank))
    grown: Any = partial(with_spare_slots, held=held, slots=slots)

    def prepared(name: str, *steps: Callable[[Weight], Weight]) -> AnyWeight:
        weight = loader.take_weight(routed, name).derive(partial(evolve, all_experts=routed.expert_map is None))
        for step in (*steps, grown) if slots > held else steps:
            weight = weight.derive(step)
        return loader.prepare(weight)

    # With sequence parallelism, each tensor rank has its own tokens too, and a whole copy of the shared experts.
    with_own_tokens = [ranks.experts] if config.is_sequence_parallel else [ranks.prefill_context, ranks.data]
    gate_up_steps = [_deinterleaved] if routed.activation.value == INTERLEAVED else []
    return ExpertSite(
        name=layer.layer_name,
        experts=config.num_experts,
        top_k=1 if routed.apply_router_weight_on_input else routed.top_k,
        groups=(routed.use_grouped_topk and routed.num_expert_group) or 1,
        gate_up=prepared("w13_weight", *gate_up_steps),
        down=prepared("w2_weight"),
        mlp=(mlp := _mlp(routed)) and grown(mlp),
        slot_ranks=slot_ranks,
        slot_experts=slot_experts,
        local_slots=local_slots,
        token_groups=[group for group in with_own_tokens if group.size > 1],
        token_share=ranks.tensor.rank if config.is_sequence_parallel else 0,
    )
