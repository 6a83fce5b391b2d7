"""Choosing the class that runs a checkpoint: one of vLLM's own, or transformers' code through vLLM's backend for it.

The choice is made on a copy of the model's configuration, so it holds for one load only.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.quantization import _CUSTOMIZED_METHOD_TO_QUANT_CONFIG
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from runner_core.bridge.config_keys import ignored_keys, is_from_transformers, keys_for_vllm, set_windows
from runner_strategies import Refusal

logger = init_logger("vllm.runner_core")
Load = Callable[..., nn.Module]  # (config, model's config, prefix) -> vLLM's model

# vLLM would run these through transformers' code, whose rope and residual adds are not layers that we can move.
LLAMA_SHAPED = ("llama", "qwen2")
# vLLM's CUDA classes for these do not go through the latent attention wrapper.
GENERIC_ON_CUDA = {
    "DeepseekV32ForCausalLM": "deepseek_v2.DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v2.GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "deepseek_mtp.DeepSeekMTP",
}
# The process-wide entries that change while a model is built. vLLM's transformers backend sets the last itself.
CHANGED_WHILE_BUILDING: list[tuple[Any, str]] = [
    (op_registry_oot, "MultiHeadLatentAttentionWrapper"),
    (_CUSTOMIZED_METHOD_TO_QUANT_CONFIG, "fp8"),
    (_CUSTOMIZED_METHOD_TO_QUANT_CONFIG, "compressed-tensors"),
    (os.environ, "VLLM_MLA_DISABLE"),
]


@contextmanager
def temporary_registrations() -> Iterator[None]:
    """Leaves vLLM's registries as they were, for a later engine that may not be ours."""
    before = [(table, key, table.get(key)) for table, key in CHANGED_WHILE_BUILDING]
    try:
        yield
    finally:
        for table, key, value in before:
            table.pop(key, None)
            if value is not None:
                table[key] = value


def _with_class(model: ModelConfig, path: str) -> ModelConfig:
    """Registers the class under a name that no checkpoint has, which only the returned copy asks for."""
    name = f"runner_core.{path}"
    if name not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(name, resolve_obj_by_qualname(f"vllm.model_executor.models.{path}"))
    model = copy(model)
    model.hf_config = model.hf_text_config = copy(model.hf_config)
    model.hf_config.architectures = [name]
    return model


def _with_transformers(model: ModelConfig, ignored: list[str]) -> ModelConfig:
    problem = f"vLLM's class for {model.architecture} cannot run a config.json with {', '.join(ignored)}"
    if model.model_impl == "vllm":
        raise Refusal(f"{problem}; drop --model-impl vllm")
    if model.use_mla:
        raise Refusal(f"{problem}, and latent attention cannot run through transformers' code")
    logger.info("%s, so transformers' code runs it.", problem)
    return _with_class(model, f"transformers.{model._get_transformers_backend_cls()}")


def load_with_right_class(load: Load, config: VllmConfig, model: ModelConfig, prefix: str = "") -> nn.Module:
    settings, chosen = model.hf_config, model
    if current_platform.is_cuda() and model.architecture in GENERIC_ON_CUDA:
        chosen = _with_class(model, GENERIC_ON_CUDA[model.architecture])
    is_head = model is not config.model_config  # Eagle and MTP heads exist only as vLLM's classes
    if is_head or model.model_impl == "transformers" or not is_from_transformers(settings):
        return load(config, chosen, prefix)
    ignored = list(ignored_keys(settings))
    if model.using_transformers_backend() and (ignored or settings.model_type not in LLAMA_SHAPED):
        return load(config, model, prefix)
    if ignored:
        return load(config, _with_transformers(model, ignored), prefix)
    settings.update(keys_for_vllm(settings))
    if model.using_transformers_backend():
        chosen = _with_class(model, "llama.LlamaForCausalLM")
    module = load(config, chosen, prefix)
    set_windows(module, settings)
    return module
