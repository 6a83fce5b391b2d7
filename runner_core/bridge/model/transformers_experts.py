"""The experts' activation, which vLLM's transformers backend assumes to be plain SwiGLU."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from runner_strategies import Activation, ExpertMLP, Refusal

Settings = dict[str, Any]  # attributes of vLLM's `RoutedExperts`


def _candidates(experts: nn.Module, config: Any) -> Iterator[tuple[ExpertMLP, Settings]]:
    """What the experts may compute, and how vLLM's layer says the same."""
    yield ExpertMLP(), {}
    yield ExpertMLP(activation=Activation.GELU), {"activation": MoEActivation.GELU}
    yield ExpertMLP(activation=Activation.GELU_TANH), {"activation": MoEActivation.GELU_TANH}
    yield ExpertMLP(activation=Activation.RELU2), {"activation": MoEActivation.RELU2}
    limit, alpha = (getattr(experts, key, getattr(config, key, None)) for key in ("swiglu_limit", "swiglu_alpha"))
    if not isinstance(limit, int | float):
        return
    yield ExpertMLP(limit=limit), {"swiglu_limit": limit}
    yield ExpertMLP(limit=limit, limits_activated=True), {"activation": MoEActivation.SWIGLUSTEP, "swiglu_limit": limit}
    if alpha:
        settings = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": 1.0}
        yield (
            ExpertMLP(limit=limit, alpha=alpha, up_offset=1.0),
            {"activation": MoEActivation.SWIGLUOAI_UNINTERLEAVE, **settings},
        )


def _results(experts: Any, gate_up: Tensor) -> list[Tensor]:
    if hasattr(experts, "_apply_gate"):
        return [experts._apply_gate(gate_up)]
    gate, up = gate_up.chunk(2, dim=-1)
    return [layer.act_fn(gate) * up for layer in experts.modules() if hasattr(layer, "act_fn")]


def _settings_of(experts: nn.Module, config: Any) -> Settings | None:
    """Finds the activation by running it on sample values. None if vLLM's layer cannot stand for these experts."""
    has_usual_weights = getattr(experts, "is_concatenated", True) and getattr(experts, "has_gate", True)
    if not has_usual_weights or getattr(experts, "has_post_expert_norm", False):
        return None
    # The large values reveal a clamp, and the small ones tell the two GELUs apart.
    gate_up = torch.cat([torch.linspace(-50, 50, 64), torch.linspace(-3, 3, 64)]).view(-1, 8)
    results = _results(experts, gate_up)
    for mlp, settings in _candidates(experts, config):
        if all(torch.allclose(result, mlp.between_products(gate_up), atol=1e-5) for result in results):
            return settings
    return None


def expert_settings(model: ModelConfig) -> dict[str, Settings]:
    """What the backend will drop from each layer of experts, by its name. Raises `Refusal` if we cannot restore it.

    The backend discards the original layers, so this builds the model again on the meta device.
    """
    if not model.is_moe:
        return {}
    with torch.device("meta"):
        original = AutoModel.from_config(  # type: ignore[no-untyped-call]
            deepcopy(model.hf_config), trust_remote_code=model.trust_remote_code
        )
    found = {}
    for name, layer in original.named_modules():
        if not name.endswith(".experts"):
            continue
        if (settings := _settings_of(layer, model.hf_text_config)) is None:
            keys = [f"{key}={value}" for key, value in vars(model.hf_config).items() if "_act" in key or "glu" in key]
            raise Refusal(
                f"runner-core cannot run the experts of {name} through transformers' code ({', '.join(keys)})"
            )
        found[name] = settings
        if type(layer).__name__ == "Llama4TextExperts":  # unlike the others, this class does not say so
            type(layer).is_transposed = True
    return found


def restore_experts(module: nn.Module, settings: dict[str, Settings]) -> None:
    """Gives vLLM's layers what `expert_settings` found."""
    for name, layer in module.named_modules():
        if (routed := getattr(layer, "routed_experts", None)) is not None:
            for key, value in settings.get(name.removeprefix("model."), {}).items():
                setattr(routed, key, value)
