"""vLLM's mixture-of-experts layer, on the backend."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from runner_core.bridge.operands import VllmLoader
from runner_strategies import Refusal, Routing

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
    def __init__(self, layer: MoERunner, loader: VllmLoader, gate: nn.Module | None, shared: nn.Module | None) -> None:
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
        )

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        logits = router_logits.float() if self.gate is None else self.gate(hidden_states, dtype=torch.float32)
        weights, ids = self.backend.route(logits, self.routing)
        shared = None if self.shared is None else self.shared(hidden_states)
        if shared is not None and self.output_scale != 1:
            shared *= self.output_scale
        return self.backend.experts(hidden_states, weights, ids, self.gate_up, self.down, shared)
