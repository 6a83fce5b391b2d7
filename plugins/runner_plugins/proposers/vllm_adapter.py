"""What the adapters of all draft models share."""

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.models.utils import PPMissingLayer

Load = Callable[..., nn.Module]
EMBEDDING_NAMES = "embed_tokens.weight", "backbone.embeddings.weight"


def config_for_draft(config: VllmConfig) -> tuple[VllmConfig, Any]:
    """A copy of the configuration with the drafter's own load settings, and the drafter's `ModelConfig`."""
    spec = config.speculative_config
    assert spec is not None
    config = copy(config)
    config.load_config = spec.draft_load_config or config.load_config
    return config, spec.draft_model_config


def is_missing(layer: nn.Module) -> bool:
    """The bridge notes on a layer which of its tensors the checkpoint lacks."""
    return bool(getattr(layer, "missing_tensors", None))


def load_head(target: Any, config: VllmConfig, load: Load) -> Any:
    """Loads a draft head, and makes sure that the target has an embedding to share with it."""
    config, model_config = config_for_draft(config)
    head: Any = load(config, model_config)
    if isinstance(target.model.embed_tokens, PPMissingLayer):  # only the first pipeline stage has loaded it
        target.model.embed_tokens = embedding = head.model.embed_tokens
        if is_missing(embedding) and isinstance(loader := get_model_loader(config.load_config), DefaultModelLoader):
            weights = loader.get_all_weights(config.model_config, target)
            stored = next(value for name, value in weights if name.endswith(EMBEDDING_NAMES))
            embedding.weight_loader(embedding.weight, stored)
            embedding.missing_tensors.clear()
    return head
