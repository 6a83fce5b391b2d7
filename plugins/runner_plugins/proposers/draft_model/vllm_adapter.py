"""Loads a whole second model, which shares nothing with the target."""

from copy import copy
from typing import Any

from vllm.config import VllmConfig

from runner_plugins.proposers.vllm_adapter import Load, config_for_draft
from runner_strategies import DraftModule


def load_draft(config: VllmConfig, load: Load, **_: Any) -> DraftModule:
    config, model = config_for_draft(config)
    config.model_config = model
    config.quant_config = VllmConfig.get_quantization_config(model, config.load_config)
    # Every layer takes its default window from the cache's config, which so far has the target's.
    has_mixed_layers = "full_attention" in (getattr(model.hf_config, "layer_types", None) or ())
    config.cache_config = copy(config.cache_config)
    config.cache_config.sliding_window = None if has_mixed_layers else model.get_sliding_window()
    return DraftModule(load(config, model, prefix="draft_model"))
