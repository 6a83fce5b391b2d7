"""Tensors that transformers saves under a name or in a form that vLLM's own class for the family does not take."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.transformers.base import Base as TransformersBackend

from runner_core.bridge.model.unused_tensors import NamedTensors

# By model type, a pattern in the saved names and its replacement.
RENAMED: dict[str | None, dict[str, str]] = {
    "gemma3_text": {r"vision_tower\.(?!vision_model\.)": "vision_tower.vision_model."},
    "kimi_linear": {r"block_sparse_moe\.(?=(gate|up|down)_proj)": "mlp."},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}
FILTER_PART = re.compile(r"(?P<layer>.*)\.(?P<part>[qkv])_conv1d\.weight")


def _joining_filters(tensors: NamedTensors) -> NamedTensors:
    """transformers saves OLMo Hybrid's convolution in three equal parts, even if its values are wider than its keys."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        if not (found := FILTER_PART.fullmatch(name)):
            yield name, tensor
            continue
        parts = waiting.setdefault(found["layer"], {})
        parts[found["part"]] = tensor
        if len(parts) == 3:
            yield f"{found['layer']}.conv1d.weight", torch.cat([parts[part] for part in "qkv"])


def _taking_router_biases(model: nn.Module, tensors: NamedTensors) -> NamedTensors:
    """vLLM's class for Laguna has a place for each router's bias, and skips the tensor."""
    layers = dict(model.named_modules())
    for name, tensor in tensors:
        layer, _, own_name = name.rpartition(".")
        if own_name == "e_score_correction_bias" and (experts := layers.get(f"{layer}.routed_experts")):
            experts.get_parameter(own_name).data.copy_(tensor)
        else:
            yield name, tensor


def with_vllms_names(model: nn.Module, config: Any, tensors: NamedTensors) -> NamedTensors:
    """Passes a checkpoint's tensors through. Those of other families, and for transformers' code, are unchanged."""
    family = None if isinstance(model, TransformersBackend) else config.model_type
    if family == "olmo_hybrid":
        tensors = _joining_filters(tensors)
    elif family == "laguna":
        tensors = _taking_router_biases(model, tensors)
    for name, tensor in tensors:
        for pattern, replacement in RENAMED.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        yield name, tensor
