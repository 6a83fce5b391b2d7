"""vLLM's mixture-of-experts layer, on the backend."""

from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from runner_graph import all_gather, all_reduce, reduce_scatter
from runner_plugins.layers.modules import BackendLinear
from runner_strategies import ExpertMLP, Group, Loader, Plugin, Refusal, Routing, Weight

RUNNERS = ("MoERunner", "TransformersMoERunner")
TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
INTERLEAVED = "swigluoai"  # gpt-oss's, whose gate and up projections take turns in the outputs
ACTIVATIONS = {"silu": ExpertMLP(), INTERLEAVED: ExpertMLP(alpha=1.702, limit=7.0, up_offset=1.0)}


def _refuse_unsupported(layer: MoERunner) -> None:
    routed, router = layer.routed_experts, type(layer.router).__name__
    unsupported = {
        type(layer).__name__: type(layer).__name__ not in RUNNERS,
        router: router not in (*TOP_K_ROUTERS, "CustomRoutingRouter"),
        f"{routed.scoring_func} scoring": routed.scoring_func not in ("softmax", "sigmoid"),
        f"the activation {routed.activation.value}": routed.activation.value not in ACTIVATIONS,
        "a limit on SwiGLU": routed.activation.value == "silu" and routed.swiglu_limit,
        "router weights on the input": routed.apply_router_weight_on_input,
        "a gate on the shared experts": layer.shared_expert_gate,
        "a transform around the experts": layer.routed_input_transform or layer.routed_output_transform,
    }
    if found := [name for name, asked in unsupported.items() if asked]:
        raise Refusal(f"the experts of {layer.layer_name} use {', '.join(found)}, which runner-core does not support")


def convert_layer(plugin: Plugin, layer: nn.Module, loader: Loader, **_: Any) -> nn.Module | None:
    if not isinstance(layer, MoERunner):
        return None
    _refuse_unsupported(layer)
    if type(layer).__name__ == "TransformersMoERunner":
        return PreroutedExperts(layer, plugin, loader)
    kind = BackendExperts if type(layer.router).__name__ in TOP_K_ROUTERS else CustomRoutedExperts
    return kind(layer, plugin, loader)


def _gate(layer: MoERunner, plugin: Plugin, loader: Loader) -> BackendLinear | None:
    """The router's linear layer, unless the model applies it itself."""
    if layer.gate is None:
        return None
    if (weight := loader.shared_weight(layer.gate)) is None:
        raise Refusal(f"another plugin has taken the router's weight from the experts of {layer.layer_name}")
    return BackendLinear(plugin.backend, weight, getattr(layer.gate, "bias", None))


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
    activation, has_bias = routed.activation.value, routed.moe_config.has_bias
    if not has_bias:
        return None if activation == "silu" else ACTIVATIONS[activation]
    gate_up, down = routed.w13_bias.data.float(), routed.w2_bias.data.float()
    gate_up = _gates_first(gate_up) if activation == INTERLEAVED else gate_up
    return evolve(ACTIVATIONS[activation], gate_up_bias=gate_up, down_bias=down)


class BackendExperts(nn.Module):
    """A rank holds some of the experts, or a slice of each. It applies them to the tokens of all ranks."""

    def __init__(self, layer: MoERunner, plugin: Plugin, loader: Loader) -> None:
        super().__init__()
        routed, bias, ranks = layer.routed_experts, layer.routed_experts.e_score_correction_bias, plugin.ranks
        self.backend = plugin.backend
        self.shared = layer.shared_experts and loader.convert(layer.shared_experts._layer)
        self.gate = _gate(layer, plugin, loader)
        mark = partial(evolve, all_experts=routed.expert_map is None)
        gate_up = loader.take_weight(routed, "w13_weight").derive(mark)
        if routed.activation.value == INTERLEAVED:
            gate_up = gate_up.derive(_deinterleaved)
        self.gate_up, self.mlp = loader.prepare(gate_up), _mlp(routed)
        del gate_up  # so that only one weight is held twice
        self.down = loader.prepare(loader.take_weight(routed, "w2_weight").derive(mark))
        # In float16, DeepSeek's layers divide their hidden states by the experts' scale to avoid overflow.
        guarded = layer.routed_scale_mode.name == "OUTPUT_FP16_GUARD" and routed.params_dtype == torch.float16
        self.output_scale = 1 / layer.routed_scaling_factor if guarded else 1.0
        grouped = routed.use_grouped_topk
        self.routing = Routing(
            top_k=routed.top_k,
            sigmoid=routed.scoring_func == "sigmoid",
            bias=None if bias is None else bias.data.float(),
            groups=(grouped and routed.num_expert_group) or 1,
            top_groups=(grouped and routed.topk_group) or 1,
            renormalize=routed.renormalize,
            scale=routed.routed_scaling_factor * layer.routed_scaling_factor * self.output_scale,
            local_ids=routed.expert_map,
        )
        self.moe_config = config = layer.moe_config  # vLLM's transformers backend reads it here
        # With sequence parallelism, each tensor rank has its own tokens too, and a whole copy of the shared experts.
        with_own_tokens = [ranks.experts] if config.is_sequence_parallel else [ranks.prefill_context, ranks.data]
        self.token_groups = [group for group in with_own_tokens if group.size > 1]
        self.sum_group = Group() if config.is_sequence_parallel or config.skip_final_all_reduce else ranks.tensor

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        all_tokens = self._gathered(hidden_states)
        logits = self.gate(all_tokens, dtype=torch.float32) if self.gate else self._gathered(router_logits).float()
        return self._mix(hidden_states, all_tokens, *self.backend.route(logits, self.routing))

    def _gathered(self, rows: Tensor) -> Tensor:
        for group in self.token_groups:
            rows = all_gather(rows, group).flatten(0, 1)
        return rows

    def _mix(self, local_tokens: Tensor, all_tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The result for this rank's tokens. `weights` and `ids` cover the tokens of all ranks."""
        shared = None if self.shared is None else self.shared(local_tokens)
        if shared is not None and self.output_scale != 1:
            shared *= self.output_scale
        fused = None if self.token_groups else shared
        operands = all_tokens, weights, ids, self.gate_up, self.down, fused
        out = self.backend.experts(*operands) if self.mlp is None else self.backend.custom_experts(*operands, self.mlp)
        for group in reversed(self.token_groups):
            out = reduce_scatter(out.unflatten(0, (group.size, -1)), group)
        return all_reduce(out.add_(shared) if shared is not None and fused is None else out, self.sum_group)

    def _mix_chosen(self, local_tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """For experts that the model's own code has chosen for this rank's tokens."""
        weights, ids = self._gathered(weights.float().contiguous()), self._gathered(ids.long().contiguous())
        if (local_ids := self.routing.local_ids) is not None:
            ids = local_ids[ids].long()
        return self._mix(local_tokens, self._gathered(local_tokens), weights, ids)


class CustomRoutedExperts(BackendExperts):
    """The model brings a routing function, which runs as plain torch."""

    def __init__(self, layer: Any, *rest: Any) -> None:
        super().__init__(layer, *rest)
        self.route = layer.router.custom_routing_function
        self.routed_scale = layer.routed_scaling_factor * self.output_scale

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        logits = self.gate(hidden_states, dtype=torch.float32) if self.gate else router_logits
        how = {"topk": self.routing.top_k, "renormalize": self.routing.renormalize}
        weights, ids = self.route(hidden_states=hidden_states, gating_output=logits, **how)
        return self._mix_chosen(hidden_states, weights * self.routed_scale, ids)


class PreroutedExperts(BackendExperts):
    """Called as transformers calls its experts, after its own router has run."""

    def forward(self, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:  # type: ignore[override]
        return self._mix_chosen(hidden_states, topk_weights, topk_ids)
