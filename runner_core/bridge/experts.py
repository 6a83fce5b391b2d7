"""vLLM's mixture-of-experts layer, on the backend."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from runner_core.bridge.operands import VllmLoader
from runner_graph import all_gather, all_reduce, reduce_scatter
from runner_strategies import Group, Ranks, Refusal, Routing

TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def _refuse_unsupported(layer: MoERunner) -> None:
    routed = layer.routed_experts
    unsupported = {
        type(layer).__name__: type(layer) is not MoERunner,
        type(layer.router).__name__: type(layer.router).__name__ not in TOP_K_ROUTERS,
        f"{routed.scoring_func} scoring": routed.scoring_func not in ("softmax", "sigmoid"),
        f"the activation {routed.activation.value}": routed.activation.value != "silu" or routed.swiglu_limit,
        "biases": layer.moe_config.has_bias,
        "router weights on the input": routed.apply_router_weight_on_input,
        "a gate on the shared experts": layer.shared_expert_gate,
        "a transform around the experts": layer.routed_input_transform or layer.routed_output_transform,
    }
    if found := [name for name, asked in unsupported.items() if asked]:
        raise Refusal(f"the experts of {layer.layer_name} use {', '.join(found)}, which runner-core does not support")


class BackendExperts(nn.Module):
    """A rank holds some of the experts, or a slice of each. It applies them to the tokens of all ranks."""

    def __init__(
        self, layer: MoERunner, loader: VllmLoader, ranks: Ranks, gate: nn.Module | None, shared: nn.Module | None
    ) -> None:
        super().__init__()
        _refuse_unsupported(layer)
        routed, bias = layer.routed_experts, layer.routed_experts.e_score_correction_bias
        self.backend = loader.backend
        self.gate = gate
        self.shared = shared
        self.gate_up = loader.prepare(loader.take_weight(routed, "w13_weight"))
        self.down = loader.prepare(loader.take_weight(routed, "w2_weight"))
        # Against overflow, DeepSeek's layers carry float16 hidden states divided by the experts' scale.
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
        config = layer.moe_config
        # With sequence parallelism, tensor ranks have tokens of their own too, and whole shared experts.
        with_own_tokens = [ranks.experts] if config.is_sequence_parallel else [ranks.prefill_context, ranks.data]
        self.token_groups = [group for group in with_own_tokens if group.size > 1]
        self.sum_group = Group() if config.is_sequence_parallel or config.skip_final_all_reduce else ranks.tensor

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        shared = None if self.shared is None else self.shared(hidden_states)
        if shared is not None and self.output_scale != 1:
            shared *= self.output_scale
        if not self.token_groups:
            return all_reduce(self._routed(hidden_states, router_logits, shared), self.sum_group)
        for group in self.token_groups:
            hidden_states = all_gather(hidden_states, group).flatten(0, 1)
            if self.gate is None:
                router_logits = all_gather(router_logits, group).flatten(0, 1)
        out = self._routed(hidden_states, router_logits, None)
        for group in reversed(self.token_groups):
            out = reduce_scatter(out.unflatten(0, (group.size, -1)), group)
        return all_reduce(out if shared is None else out.add_(shared), self.sum_group)

    def _routed(self, x: Tensor, router_logits: Tensor, shared: Tensor | None) -> Tensor:
        logits = router_logits.float() if self.gate is None else self.gate(x, dtype=torch.float32)
        weights, ids = self.backend.route(logits, self.routing)
        return self.backend.experts(x, weights, ids, self.gate_up, self.down, shared)
