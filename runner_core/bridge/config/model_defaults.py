"""Undoes the flags that vLLM sets for some models to suit its own kernels.

We would otherwise refuse those flags, although the user never gave them.
"""

from copy import deepcopy
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP

from runner_core.bridge.config.graph_flags import GRAPH_FLAGS, MODE

logger = init_logger("vllm.runner_core")

# Each entry is a part of the configuration, a field of it, and that field's default.
KERNEL_CHOICES = (
    ("attention_config", "backend", None),
    ("cache_config", "cache_dtype", "auto"),
    ("kernel_config", "moe_backend", "auto"),
    ("kernel_config", "linear_backend", "auto"),
)


def _copy_without_layers(config: VllmConfig) -> VllmConfig:
    """A server's engine checks its configuration again after loading, when that holds the model's layers."""
    return deepcopy(config, memo={id(config.compilation_config.static_forward_context): {}})


def _undo_graph_sizes(config: VllmConfig, rule: Any) -> None:
    """gpt-oss's rule sets sizes only if the user has given none, so they are tried and reset together."""
    names = [name for name in GRAPH_FLAGS if name != MODE and getattr(config.compilation_config, name, None)]
    if not names:
        return
    trial = _copy_without_layers(config)
    for name in names:
        setattr(trial.compilation_config, name, None)
    rule.verify_and_update_config(trial)
    if all(getattr(trial.compilation_config, name) == getattr(config.compilation_config, name) for name in names):
        for name in names:
            setattr(config.compilation_config, name, None)


def undo_kernel_choices(config: VllmConfig) -> None:
    """Resets each flag that vLLM's rule for this model has set.

    vLLM does not record who set a flag. So the rule runs again on a copy with the flag at its default. If the rule
    gives the same value, the value counts as vLLM's.
    """
    if config.model_config is None or (rule := MODELS_CONFIG_MAP.get(config.model_config.architecture)) is None:
        return
    _undo_graph_sizes(config, rule)
    for part, field, default in KERNEL_CHOICES:
        if (value := getattr(getattr(config, part), field)) == default:
            continue
        trial = _copy_without_layers(config)
        setattr(getattr(trial, part), field, default)
        rule.verify_and_update_config(trial)
        if getattr(getattr(trial, part), field) == value:
            logger.warning("Not using %s.%s=%s, which vLLM chooses for its own kernels.", part, field, value)
            setattr(getattr(config, part), field, default)
