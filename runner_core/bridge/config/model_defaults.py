"""vLLM sets some flags by itself for some models, to suit its own kernels. They are not the user's to be refused."""

from copy import deepcopy

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP

logger = init_logger("vllm.runner_core")

# Each is a part of the configuration, its field, and the field's value where nobody has set it.
KERNEL_CHOICES = (
    ("attention_config", "backend", None),
    ("cache_config", "cache_dtype", "auto"),
    ("kernel_config", "moe_backend", "auto"),
    ("kernel_config", "linear_backend", "auto"),
)


def undo_kernel_choices(config: VllmConfig) -> None:
    """vLLM does not note who set a flag. So its rule for the model runs again, on a copy with the flag unset."""
    if config.model_config is None or (rule := MODELS_CONFIG_MAP.get(config.model_config.architecture)) is None:
        return
    for part, field, unset in KERNEL_CHOICES:
        if (value := getattr(getattr(config, part), field)) == unset:
            continue
        trial = deepcopy(config)
        setattr(getattr(trial, part), field, unset)
        rule.verify_and_update_config(trial)
        if getattr(getattr(trial, part), field) == value:
            logger.warning("Not using %s.%s=%s, which vLLM chooses for its own kernels.", part, field, value)
            setattr(getattr(config, part), field, unset)
