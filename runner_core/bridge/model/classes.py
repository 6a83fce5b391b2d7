"""Choosing the class that runs a checkpoint: one of vLLM's own, or transformers' code through vLLM's backend for it.

The choice is made on a copy of the model's configuration, so it holds for one load only.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn
from transformers import MODEL_MAPPING
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import config as moe_settings
from vllm.model_executor.layers.quantization import _CUSTOMIZED_METHOD_TO_QUANT_CONFIG
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from runner_core import registry
from runner_core.bridge.model.config_keys import (
    ignored_keys,
    is_from_transformers,
    keys_for_vllm,
    needs_transformers_code,
)
from runner_core.bridge.model.corrections import correct
from runner_core.bridge.model.hybrid_keys import hybrid_keys
from runner_core.bridge.model.multimodal import share_tying
from runner_core.bridge.model.transformers_backend import (
    check_attention_calls,
    refuse_stateful_layers,
    restore_chunks,
    restore_temperature,
    use_transformers_config,
)
from runner_core.bridge.model.transformers_experts import expert_settings, restore_experts
from runner_strategies import Refusal

logger = init_logger("vllm.runner_core")
Load = Callable[..., nn.Module]  # (config, model's config, prefix) -> vLLM's model

# vLLM would run these through transformers' code, whose rope and residual adds are not layers that we can convert.
LLAMA_SHAPED = ("llama", "qwen2")
# vLLM's transformers backend accepts these, and then fails in their first pass.
BROKEN_IN_BACKEND = ("gpt2", "phimoe")
# vLLM's CUDA classes for these call fused kernels, and not the layers that our plugins take.
GENERIC_ON_CUDA = {
    "DeepseekV32ForCausalLM": "deepseek_v2.DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v2.GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "deepseek_mtp.DeepSeekMTP",
    **{
        name: f"qwen3_5.{name}"
        for family in ("Qwen3_5", "Qwen3_5Moe")
        for name in (f"{family}ForCausalLM", f"{family}ForConditionalGeneration")
    },
    **{name: f"qwen3_5_mtp.{name}" for name in ("Qwen3_5MTP", "Qwen3_5MoeMTP")},
}
# The same on every device. Of vLLM's classes for Kimi Linear, that for Intel's GPUs is made of its common layers.
GENERIC = {"KimiLinearForCausalLM": "vllm.models.kimi_k3.xpu.linear.KimiLinearForCausalLM"}
# The process-wide entries that change while a model is built.
CHANGED_WHILE_BUILDING: list[tuple[Any, str]] = [
    (op_registry_oot, "MultiHeadLatentAttentionWrapper"),
    (op_registry_oot, "KimiK3MultiHeadLatentAttentionWrapper"),
    (vars(moe_settings), "current_platform"),
    (os.environ, "VLLM_MLA_DISABLE"),
]


@contextmanager
def temporary_registrations() -> Iterator[None]:
    """Leaves vLLM's registries as they were, for a later engine that may not be ours."""
    formats = [(_CUSTOMIZED_METHOD_TO_QUANT_CONFIG, name) for name in registry.format_names()]
    before = [(table, key, table.get(key)) for table, key in (*CHANGED_WHILE_BUILDING, *formats)]
    try:
        yield
    finally:
        for table, key, value in before:
            table.pop(key, None)
            if value is not None:
                table[key] = value


def _with_class(model: ModelConfig, path: str) -> ModelConfig:
    """Registers the class under a name that no checkpoint has, which only the returned copy asks for."""
    name, module = f"runner_core.{path}", "" if path.startswith("vllm.") else "vllm.model_executor.models."
    if name not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(name, resolve_obj_by_qualname(module + path))
    model = copy(model)
    is_nested = model.hf_text_config is not model.hf_config
    model.hf_config = copy(model.hf_config)
    model.hf_text_config = model.hf_text_config if is_nested else model.hf_config
    model.hf_config.architectures = [name]
    return model


def _require_fallback(model: ModelConfig, problem: str) -> None:
    """Raises `Refusal` unless transformers' code may run the model in place of vLLM's class."""
    if model.model_impl == "vllm":
        raise Refusal(f"{problem}; drop --model-impl vllm")
    original: Any = MODEL_MAPPING[type(model.hf_config)]
    if not original.is_backend_compatible() or model.use_mla or model.hf_config.model_type in BROKEN_IN_BACKEND:
        raise Refusal(f"{problem}, and this family cannot run through transformers' code")


def _load_transformers(load: Load, config: VllmConfig, model: ModelConfig, prefix: str) -> nn.Module:
    refuse_stateful_layers(model)
    model = _with_class(model, f"transformers.{model._get_transformers_backend_cls()}")
    if use_transformers_config(model):  # the backend reads it from the engine's configuration
        config = copy(config)
        config.model_config = model
    experts = expert_settings(model)
    os.environ["VLLM_MLA_DISABLE"] = "1"  # so that every latent is expanded, as `ModelTraits.expands_latents` says
    # On a later pipeline stage the backend reads a tensor's version counter, which inference mode does not keep.
    with torch.inference_mode(config.parallel_config.pipeline_parallel_size == 1), torch.no_grad():
        module = load(config, model, prefix)
    restore_experts(module, experts)
    restore_chunks(module)
    restore_temperature(module)
    check_attention_calls(module)
    return module


def _load_own_class(load: Load, config: VllmConfig, model: ModelConfig, prefix: str) -> nn.Module:
    if path := (GENERIC | GENERIC_ON_CUDA if current_platform.is_cuda() else GENERIC).get(model.architecture):
        model = _with_class(model, path)
    return load(config, model, prefix)


def _fits_llama_class(model: ModelConfig) -> bool:
    settings = model.hf_config  # a multimodal checkpoint has another model type here
    is_shaped = settings.model_type in LLAMA_SHAPED and is_from_transformers(settings)
    return is_shaped and model.model_impl != "transformers" and not any(ignored_keys(settings))


def load_with_right_class(load: Load, config: VllmConfig, model: ModelConfig, prefix: str = "") -> nn.Module:
    try:
        return _choose_and_load(load, config, model, prefix)
    except Refusal:
        raise
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
        if "KV sharing target" in str(error) and config.parallel_config.pipeline_parallel_size > 1:
            raise Refusal(f"layers of {model.architecture} share a KV cache across pipeline stages: {error}") from error
        # Many of vLLM's classes assert that its own kernels are present. We turn that into a readable refusal.
        raise Refusal(f"vLLM could not load {model.architecture} ({model.model}) for runner-core: {error!r}") from error


@contextmanager
def refusing_a_failed_first_pass(model: ModelConfig) -> Iterator[None]:
    """Some of vLLM's classes call its own kernels directly, or reach into layers that we have replaced."""
    try:
        yield
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        raise Refusal(f"{model.architecture} failed in its first pass on runner-core: {error!r}") from error


def _choose_and_load(load: Load, config: VllmConfig, model: ModelConfig, prefix: str) -> nn.Module:
    target, settings = config.model_config, model.hf_text_config
    if model is not target:  # an Eagle or MTP head, for which transformers has no model
        if model.model == target.model and is_from_transformers(target.hf_text_config):
            settings.update(keys_for_vllm(target.hf_text_config))
        return _load_own_class(load, config, model, prefix)
    share_tying(model)
    settings.update(hybrid_keys(settings))
    if needs_transformers_code(model) and not _fits_llama_class(model):
        return _load_transformers(load, config, model, prefix)
    if not is_from_transformers(settings):
        return _load_own_class(load, config, model, prefix)
    if ignored := ", ".join(ignored_keys(settings)):
        problem = f"vLLM's class for {model.architecture} cannot run a config.json with {ignored}"
        _require_fallback(model, problem)
        logger.info("%s, so transformers' code runs it.", problem)
        return _load_transformers(load, config, model, prefix)
    settings.update(keys_for_vllm(settings))
    if settings.model_type == "llama4_text":  # its class overwrites this key with the generation settings' or a guess
        tuning = {"attn_temperature_tuning": settings.attn_temperature_tuning}
        model.override_generation_config = tuning | model.override_generation_config
    if model.using_transformers_backend():
        model = _with_class(model, "llama.LlamaForCausalLM")
    module = _load_own_class(load, config, model, prefix)
    correct(module, settings)
    return module
