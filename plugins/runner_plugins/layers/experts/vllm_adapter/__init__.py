"""vLLM's mixture-of-experts layer, on the backend."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import config as moe_settings
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform

from runner_graph import all_reduce
from runner_plugins.layers.experts.vllm_adapter.site import ACTIVATIONS, site_of
from runner_plugins.layers.modules import BackendLinear
from runner_strategies import Group, Loader, Pending, Plugin, Refusal, Routing

RUNNERS = ("MoERunner", "TransformersMoERunner")
TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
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


class BackendExperts(nn.Module):
    """A rank holds some of the experts, or a slice of each. Its dispatcher applies all of them to its tokens."""

    def __init__(self, layer: MoERunner, plugin: Plugin, loader: Loader) -> None:
        super().__init__()
        routed, bias, ranks = layer.routed_experts, layer.routed_experts.e_score_correction_bias, plugin.ranks
        self.backend = plugin.backend
        self.shared = layer.shared_experts and loader.convert(layer.shared_experts._layer)
        # Collectives on two streams can wait for each other.
        self.overlaps_shared = self.shared and not any(map(loader.needs_all_inputs, self.shared.modules()))
        self.gate = _gate(layer, plugin, loader)
        self.to_latent, self.from_latent = (
            None if transform is None else loader.convert(transform)
            for transform in (layer.routed_input_transform, layer.routed_output_transform)
        )
        # Where the router weights an expert's input, its output gets this weight of 1.
        self.one = torch.ones(1, 1, device=plugin.backend.device) if routed.apply_router_weight_on_input else None
        self.site = site_of(layer, plugin, loader)
        self.dispatcher = loader.dispatcher(self.site)
        # In float16, DeepSeek's layers divide their hidden states by the experts' scale to avoid overflow.
        guarded = layer.routed_scale_mode.name == "OUTPUT_FP16_GUARD" and routed.params_dtype == torch.float16
        self.output_scale = 1 / layer.routed_scaling_factor if guarded else 1.0
        self.routing = Routing(
            top_k=routed.top_k,
            sigmoid=routed.scoring_func == "sigmoid",
            bias=None if bias is None else bias.data.float(),
            groups=self.site.groups,
            top_groups=(routed.use_grouped_topk and routed.topk_group) or 1,
            renormalize=routed.renormalize,
            scale=routed.routed_scaling_factor * layer.routed_scaling_factor * self.output_scale,
            local_ids=None if self.dispatcher else routed.expert_map,
        )
        self.routing = evolve(self.routing, **_known_routing(layer))
        self.moe_config = config = layer.moe_config  # vLLM's transformers backend reads it here
        self.sum_group = Group() if config.is_sequence_parallel or config.skip_final_all_reduce else ranks.tensor
        # A transform that is not linear needs the sum over all ranks.
        is_linear = getattr(layer.routed_output_transform, "reduce_commutative", False)
        self.latent_sum_group = Group() if config.is_sequence_parallel or is_linear else ranks.tensor
        self.is_first_rank = self.latent_sum_group.rank == 0

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        if self.gate:
            logits = self.gate(hidden_states, dtype=torch.float32)
        elif (logits := router_logits).dtype != torch.float32:
            logits = self.backend.cast(logits, torch.float32)
        return self._mix(hidden_states, *self.backend.route(logits, self.routing))

    def _shared_output(self, tokens: Tensor) -> Tensor:
        out: Tensor = cast(nn.Module, self.shared)(tokens)
        return out if self.output_scale == 1 else out.mul_(self.output_scale)

    def _start_shared(self, tokens: Tensor) -> Pending[Tensor] | None:
        if self.shared is None:
            return None
        if self.site.token_groups and self.overlaps_shared:
            return self.backend.start_beside(self._shared_output, tokens)
        return Pending(partial(self._shared_output, tokens))

    def _operands(self, tokens: Tensor, weights: Tensor, ids: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """What the routed experts are called with: once, or once for each of a token's choices."""
        inputs = tokens if self.to_latent is None else _first(self.to_latent(tokens))
        if self.one is None:
            yield inputs, weights, ids
            return
        # The router weights each expert's input, so a token's experts cannot share one. Llama 4 chooses only one.
        for weight, chosen in zip(weights.split(1, dim=1), ids.split(1, dim=1), strict=True):
            weighted = self.backend.apply_gate(inputs, weight, sigmoid=False)
            yield weighted, self.one.expand(len(inputs), 1), chosen.contiguous()

    def _mix(self, tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        shared, out = self._start_shared(tokens), None
        if shared and self.dispatcher is None and self.from_latent is None:
            out, shared = shared.wait(), None  # the experts' kernel adds it
        for operands in self._operands(tokens, weights, ids):
            if self.dispatcher is None:
                out = self.site.apply(self.backend, *operands, out)
                continue
            travelling = self.dispatcher(*operands)
            if shared:
                shared.progress()
            out = travelling.wait() if out is None else self.backend.add(out, travelling.wait())
        assert out is not None
        if self.from_latent is not None:
            out = _first(self.from_latent(all_reduce(out, self.latent_sum_group)))
            if not self.is_first_rank:  # every rank has the whole result now, and the last sum must count it once
                out = torch.zeros_like(out)
        if shared:
            out = self.backend.add(out, shared.wait())
        return all_reduce(out, self.sum_group)

    def _mix_chosen(self, tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """For experts that the model's own code has chosen."""
        weights, ids = weights.float().contiguous(), ids.long().contiguous()
        if self.dispatcher is None and self.site.local_slots is not None:
            ids = self.backend.map_experts(ids, self.site.local_slots)
        return self._mix(tokens, weights, ids)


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
