"""What the adapters of all draft models share."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.models.utils import PPMissingLayer

from runner_strategies import Proposer, Refusal

Load = Callable[..., nn.Module]
EMBEDDINGS = "embed_tokens", "embedding"  # gpt-oss has the second
STORED_EMBEDDINGS = "embed_tokens.weight", "backbone.embeddings.weight"


def config_for_draft(config: VllmConfig) -> tuple[VllmConfig, Any]:
    """A copy of the configuration with the drafter's own load settings, and the drafter's `ModelConfig`."""
    spec = config.speculative_config
    assert spec is not None
    config = copy(config)
    config.load_config = spec.draft_load_config or config.load_config
    return config, spec.draft_model_config


def hidden_input(plugin: Proposer) -> Tensor:
    """`DraftPass.hidden_input`, for hidden states of the draft model's own width."""
    draft = plugin.speculation.model
    assert draft is not None
    return torch.zeros(0, draft.hidden_size, dtype=draft.dtype, device=plugin.backend.device)


def is_missing(layer: nn.Module) -> bool:
    """The bridge notes on a layer which of its tensors the checkpoint lacks."""
    return bool(getattr(layer, "missing_tensors", None))


def embedding_name(target: Any) -> str:
    """The attribute of `target.model` that is its embedding."""
    if name := next((name for name in EMBEDDINGS if hasattr(getattr(target, "model", None), name)), None):
        return name
    raise Refusal(f"a draft head cannot find the embedding of {type(target).__name__}, which it must share")


def load_head(target: Any, config: VllmConfig, load: Load) -> Any:
    """Loads a draft head, and makes sure that the target has an embedding to share with it."""
    config, model_config = config_for_draft(config)
    own_name = embedding_name(target)
    head: Any = load(config, model_config)
    if isinstance(getattr(target.model, own_name), PPMissingLayer):  # only the first pipeline stage has loaded it
        setattr(target.model, own_name, embedding := head.model.embed_tokens)
        if is_missing(embedding) and isinstance(loader := get_model_loader(config.load_config), DefaultModelLoader):
            weights = loader.get_all_weights(config.model_config, target)
            stored = next(value for name, value in weights if name.endswith(STORED_EMBEDDINGS))
            embedding.weight_loader(embedding.weight, stored)
            embedding.missing_tensors.clear()
    return head
