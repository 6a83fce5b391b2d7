"""Corrects or refuses the attention that vLLM's transformers backend would run wrongly.

That backend replaces a model's attention with vLLM's, and silently drops what that is not told about.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from runner_strategies import Refusal

VLLM_ATTENTION, CHECKED_ATTENTION = "vllm", "runner_core"
POSITIONS = "positions_for_temperature"
STATEFUL_LAYERS = "hybrid", "conv", "linear_attention", "mamba"
DROPPED_ARGUMENTS = ("position_bias", "indices", "block_indices")


def refuse_stateful_layers(model: ModelConfig) -> None:
    """The backend gives transformers' code no cache, so such a layer would forget its state after every step."""
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    if found := [kind for kind in kinds if kind.startswith(STATEFUL_LAYERS)]:
        raise Refusal(f"transformers' code cannot keep the state of the {found[0]} layers of {model.architecture}")


def use_transformers_config(model: ModelConfig) -> bool:
    """vLLM reads some families' config.json with a class that transformers' code cannot take. True if we replace it."""
    own = model.hf_config
    is_vllms = type(own).__module__.startswith("vllm.") and own is model.hf_text_config
    if not is_vllms or own.model_type not in CONFIG_MAPPING_NAMES:
        return False
    kind = getattr(transformers, CONFIG_MAPPING_NAMES[own.model_type])
    settings = kind.from_pretrained(model.hf_config_path or model.model, revision=model.revision)
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    settings.update({**overrides, "architectures": own.architectures})
    model.hf_config = model.hf_text_config = settings
    return True


def restore_chunks(model: Any) -> None:
    """Gives each chunked layer its chunk size. transformers makes chunks with a mask, which the backend drops."""
    settings = model.text_config
    kinds = getattr(settings, "layer_types", None) or ()
    if "chunked_attention" not in kinds:
        return
    for layer in model.modules():
        if isinstance(layer, Attention) and kinds[extract_layer_index(layer.layer_name)] == "chunked_attention":
            layer.attention_chunk_size = settings.attention_chunk_size


def _pass_positions(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Llama 4's decoder layer keeps `position_ids` to itself, and hands all unknown keywords to its attention."""
    return arguments, {**keywords, POSITIONS: keywords["position_ids"]}


def restore_temperature(model: nn.Module) -> None:
    """Llama 4 scales a query by its position, but without transformers' cache it takes its index in the batch."""
    for layer in model.modules():
        attention: Any = getattr(layer, "self_attn", None)
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            attention.attn_temperature_tuning = False
            layer.register_forward_pre_hook(_pass_positions, with_kwargs=True)


def _with_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """`query` is [1, heads, T, size], and `positions` is [1, T]."""
    steps = torch.div(positions.float() + 1, module.floor_scale, rounding_mode="floor")
    factors: Tensor = 1 + module.attn_scale * steps.log1p()
    return (query * factors[..., None]).to(query.dtype)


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
    if (positions := rest.pop(POSITIONS, None)) is not None:
        query = _with_temperature(module, query, positions)
    out, weights = ALL_ATTENTION_FUNCTIONS[VLLM_ATTENTION](module, query, key, value, attention_mask, **rest)
    # transformers' own functions return [1, T, heads, size], and Beam's gate relies on that.
    return out.reshape(1, query.shape[2], query.shape[1], -1), weights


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
