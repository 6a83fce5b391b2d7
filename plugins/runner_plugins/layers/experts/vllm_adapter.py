"""vLLM's mixture-of-experts layer, on the backend."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import config as moe_settings
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform

from runner_graph import all_gather, all_reduce, reduce_scatter
from runner_plugins.layers.modules import BackendLinear
from runner_strategies import Activation, ExpertMLP, Group, Loader, Plugin, Refusal, Routing, Weight

RUNNERS = ("MoERunner", "TransformersMoERunner")
TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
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
SIGMOID_OF_TOP_K: dict[str, Any] = {"sigmoid": True, "renormalize": False}
# Models' routing functions that `Routing` can describe, so that they need not run as plain torch.
KNOWN_ROUTING: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Llama4MoE.custom_routing_function": lambda function: SIGMOID_OF_TOP_K,
    "Gemma4Router.routing_function": lambda function: {
        "renormalize": True,
        "expert_scales": function.__self__.per_expert_scale.data.float(),
    },
}


class _AsXpu:
    """The platform, for the one module of vLLM that allows experts without a gate only on vLLM's own platforms."""

    def is_xpu(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(current_platform, name)


def register(**_: Any) -> None:
    vars(moe_settings)["current_platform"] = _AsXpu()  # the bridge puts the real one back once the model is built


def _refuse_unsupported(layer: MoERunner) -> None:
    routed, router = layer.routed_experts, type(layer.router).__name__
    unsupported = {
        type(layer).__name__: type(layer).__name__ not in RUNNERS,
        router: router not in (*TOP_K_ROUTERS, "CustomRoutingRouter"),
        f"{routed.scoring_func} scoring": routed.scoring_func not in ("softmax", "sigmoid"),
        f"the activation {routed.activation.value}": routed.activation.value not in ACTIVATIONS,
        "shared experts that are fused with them": routed.expert_map_manager.num_fused_shared_experts,
        "a router inside a transform of their input": layer.gate and layer.routed_input_transform,
        "substitutes for some of them": type(routed).__name__ == "SubstitutedRoutedExperts",
        "a table of experts for each token": getattr(routed, "hash_indices_table", None) is not None,
        "a transform that adds the shared experts": getattr(layer.routed_output_transform, "accumulates_residual", 0),
    }
    if found := [name for name, asked in unsupported.items() if asked]:
        raise Refusal(f"the experts of {layer.layer_name} use {', '.join(found)}, which runner-core does not support")


def convert_layer(plugin: Plugin, layer: nn.Module, loader: Loader, **_: Any) -> nn.Module | None:
    if type(layer).__name__ == "Llama4TextMoe":
        return Llama4Block(layer, plugin, loader)
    if not isinstance(layer, MoERunner):
        return None
    _refuse_unsupported(layer)
    if type(layer).__name__ == "TransformersMoERunner":
        return PreroutedExperts(layer, plugin, loader)
    is_top_k = type(layer.router).__name__ in TOP_K_ROUTERS or _known_routing(layer)
    return (BackendExperts if is_top_k else CustomRoutedExperts)(layer, plugin, loader)


def _known_routing(layer: MoERunner) -> dict[str, Any]:
    """The fields of `Routing` that stand for the model's routing function. Empty if it has none that we know."""
    function = layer.routed_experts.custom_routing_function
    describe = KNOWN_ROUTING.get(getattr(function, "__qualname__", ""))
    return describe(function) if describe else {}


def _first(result: Tensor | tuple[Tensor, Any]) -> Tensor:
    """vLLM's linear layers also return a bias, which they have added already."""
    return result[0] if isinstance(result, tuple) else result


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
    activation = routed.activation.value
    given = {field: value for field, key in SETTINGS.get(activation, {}).items() if (value := getattr(routed, key))}
    mlp = evolve(ACTIVATIONS[activation], **given)
    if not routed.moe_config.has_bias:
        return None if activation == "silu" and not given else mlp
    gate_up, down = routed.w13_bias.data.float(), routed.w2_bias.data.float()
    gate_up = _gates_first(gate_up) if activation == INTERLEAVED else gate_up
    return evolve(mlp, gate_up_bias=gate_up, down_bias=down)


class BackendExperts(nn.Module):
    """A rank holds some of the experts, or a slice of each. It applies them to the tokens of all ranks."""

    def __init__(self, layer: MoERunner, plugin: Plugin, loader: Loader) -> None:
        super().__init__()
        routed, bias, ranks = layer.routed_experts, layer.routed_experts.e_score_correction_bias, plugin.ranks
        self.backend = plugin.backend
        self.shared = layer.shared_experts and loader.convert(layer.shared_experts._layer)
        self.gate = _gate(layer, plugin, loader)
        self.to_latent, self.from_latent = (
            None if transform is None else loader.convert(transform)
            for transform in (layer.routed_input_transform, layer.routed_output_transform)
        )
        self.one = torch.ones(1, 1, device=plugin.backend.device) if routed.apply_router_weight_on_input else None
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
        self.routing = evolve(self.routing, **_known_routing(layer))
        self.moe_config = config = layer.moe_config  # vLLM's transformers backend reads it here
        # With sequence parallelism, each tensor rank has its own tokens too, and a whole copy of the shared experts.
        with_own_tokens = [ranks.experts] if config.is_sequence_parallel else [ranks.prefill_context, ranks.data]
        self.token_groups = [group for group in with_own_tokens if group.size > 1]
        self.sum_group = Group() if config.is_sequence_parallel or config.skip_final_all_reduce else ranks.tensor
        # A transform that is not linear needs the sum over all ranks.
        is_linear = getattr(layer.routed_output_transform, "reduce_commutative", False)
        self.latent_sum_group = Group() if config.is_sequence_parallel or is_linear else ranks.tensor
        self.is_first_rank = self.latent_sum_group.rank == 0

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        inputs = self._inputs(hidden_states)
        if self.gate:
            logits = self.gate(inputs, dtype=torch.float32)
        elif (logits := self._gathered(router_logits)).dtype != torch.float32:
            logits = self.backend.cast(logits, torch.float32)
        return self._mix(hidden_states, inputs, *self.backend.route(logits, self.routing))

    def _inputs(self, local_tokens: Tensor) -> Tensor:
        """What the routed experts read, for the tokens of all ranks."""
        return self._gathered(local_tokens if self.to_latent is None else _first(self.to_latent(local_tokens)))

    def _gathered(self, rows: Tensor) -> Tensor:
        for group in self.token_groups:
            rows = all_gather(rows, group).flatten(0, 1)
        return rows

    def _experts(self, inputs: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
        operands = inputs, weights, ids, self.gate_up, self.down, shared
        return self.backend.experts(*operands) if self.mlp is None else self.backend.custom_experts(*operands, self.mlp)

    def _routed(self, inputs: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
        if self.one is None:
            return self._experts(inputs, weights, ids, shared)
        # The router weights each expert's input, so a token's experts cannot share one. Llama 4 chooses only one.
        total = shared
        for weight, chosen in zip(weights.split(1, dim=1), ids.split(1, dim=1), strict=True):
            weighted = self.backend.apply_gate(inputs, weight, sigmoid=False)
            total = self._experts(weighted, self.one.expand(len(inputs), 1), chosen.contiguous(), total)
        return cast(Tensor, total)

    def _mix(self, local_tokens: Tensor, inputs: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The result for this rank's tokens. `inputs`, `weights` and `ids` cover the tokens of all ranks."""
        shared = None if self.shared is None else self.shared(local_tokens)
        if shared is not None and self.output_scale != 1:
            shared *= self.output_scale
        fused = None if self.token_groups or self.from_latent is not None else shared
        out = self._routed(inputs, weights, ids, fused)
        for group in reversed(self.token_groups):
            out = reduce_scatter(out.unflatten(0, (group.size, -1)), group)
        if self.from_latent is not None:
            out = _first(self.from_latent(all_reduce(out, self.latent_sum_group)))
            if not self.is_first_rank:  # every rank has the whole result now, and the last sum must count it once
                out = torch.zeros_like(out)
        if shared is not None and fused is None:
            out = self.backend.add(out, shared)
        return all_reduce(out, self.sum_group)

    def _mix_chosen(self, local_tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """For experts that the model's own code has chosen for this rank's tokens."""
        weights, ids = self._gathered(weights.float().contiguous()), self._gathered(ids.long().contiguous())
        if (local_ids := self.routing.local_ids) is not None:
            ids = local_ids[ids].long()
        return self._mix(local_tokens, self._inputs(local_tokens), weights, ids)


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


class Llama4Block(nn.Module):
    """transformers' Llama 4 gives every token to every expert, which vLLM's layer in their place cannot take."""

    def __init__(self, block: Any, plugin: Plugin, loader: Loader) -> None:
        super().__init__()
        runner, self.backend = block.experts, plugin.backend
        runner.gate, runner.routed_experts.apply_router_weight_on_input = block.router, True
        _refuse_unsupported(runner)
        self.experts, self.shared_expert = BackendExperts(runner, plugin, loader), loader.convert(block.shared_expert)
        self.experts.routing = evolve(self.experts.routing, **SIGMOID_OF_TOP_K)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        tokens = hidden_states.flatten(0, -2)
        return self.backend.add(self.experts(tokens, tokens), self.shared_expert(tokens)), None
