"""Refuses models that vLLM's transformers backend would run wrongly.

That backend replaces a model's attention and experts with vLLM's, and silently drops what those cannot do.
"""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from vllm.config import ModelConfig, VllmConfig

from runner_strategies import Refusal

VLLM_ATTENTION, CHECKED_ATTENTION = "vllm", "runner_core"
DROPPED_ARGUMENTS = ("position_bias", "indices", "block_indices")


def _is_swiglu(experts: Any) -> bool:
    """Whether the experts compute standard SwiGLU, which is tested by running their activation on sample values."""
    if getattr(experts, "has_post_expert_norm", False) or not getattr(experts, "is_concatenated", True):
        return False
    gate_up = torch.linspace(-50, 50, 64).view(8, 8)  # the range is wide enough to reveal a clamp
    gate, up = gate_up.chunk(2, dim=-1)
    if hasattr(experts, "_apply_gate"):
        return torch.allclose(experts._apply_gate(gate_up), F.silu(gate) * up)
    activations = [layer.act_fn for layer in experts.modules() if hasattr(layer, "act_fn")]
    return all(torch.allclose(activation(gate), F.silu(gate)) for activation in activations)


def _refuse_other_experts(model: ModelConfig) -> None:
    """Refuses experts that are not SwiGLU, since the backend assumes that all are.

    The backend discards the original layers, so this builds the model again on the meta device.
    """
    with torch.device("meta"):
        original = AutoModel.from_config(  # type: ignore[no-untyped-call]
            deepcopy(model.hf_config), trust_remote_code=model.trust_remote_code
        )
    for name, layer in original.named_modules():
        if name.endswith(".experts") and not _is_swiglu(layer):
            keys = [f"{key}={value}" for key, value in vars(model.hf_config).items() if "_act" in key or "glu" in key]
            raise Refusal(f"runner-core supports only plain SwiGLU experts, unlike those of {name} ({', '.join(keys)})")


def refuse_dropped_settings(model: ModelConfig, config: VllmConfig) -> None:
    """Raises `Refusal` for experts or attention settings that the backend would compute wrongly."""
    if model.is_moe:
        _refuse_other_experts(model)
    settings = model.hf_text_config
    # Llama 4 scales a query by its position, but here it uses the token's index in the batch instead. Below
    # `floor_scale` the scale is 1 either way.
    if getattr(settings, "attn_temperature_tuning", False) and not all(settings.no_rope_layers):
        longest = max(model.max_model_len, config.scheduler_config.max_num_batched_tokens)
        if longest >= settings.floor_scale:
            flags = f"--max-model-len and --max-num-batched-tokens below {settings.floor_scale}"
            raise Refusal(f"attn_temperature_tuning is wrong in vLLM's transformers backend; keep {flags}")


def _checked_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **rest: Any
) -> Any:
    """Calls vLLM's attention function, but first refuses the arguments that it would ignore.

    transformers builds no causal mask for this function, so any mask here is the model's own.
    """
    given = {"attention_mask": attention_mask} | {name: rest.get(name) for name in DROPPED_ARGUMENTS}
    if dropped := [name for name, argument in given.items() if argument is not None]:
        raise Refusal(f"{type(module).__name__} attends with its own {dropped[0]}, which runner-core does not support")
    layer: Any = module.attn
    if key.numel() != key.shape[-2] * layer.num_kv_heads * layer.head_size:
        raise Refusal(f"{type(module).__name__} has other KV heads than its num_key_value_heads says")
    return ALL_ATTENTION_FUNCTIONS[VLLM_ATTENTION](module, query, key, value, attention_mask, **rest)


def check_attention_calls(model: nn.Module) -> None:
    """Routes the model's attention through `_checked_attention`.

    What a model passes to attention shows only when it runs. Its first pass is at start-up, so a refusal still comes
    early.
    """
    AttentionInterface.register(CHECKED_ATTENTION, _checked_attention)
    for layer in model.modules():
        settings: Any = getattr(layer, "config", None)
        if getattr(settings, "_attn_implementation", None) == VLLM_ATTENTION:
            settings._attn_implementation = CHECKED_ATTENTION
