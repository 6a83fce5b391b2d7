"""Finds a model's towers and its M-RoPE layers, and follows each request's images and embeddings."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from runner_plugins.multimodal import Multimodal
from runner_plugins.multimodal.positions import AXES, axis_of_each_pair
from runner_plugins.multimodal.vllm_adapter.prompts import Prompts
from runner_strategies import Loader, Refusal, WorkerAccess, WorkerExtension

TEXT_ONLY = "pass --language-model-only to serve its text"


def _refuse_unsupported(plugin: Multimodal, target: nn.Module, model: Any) -> None:
    settings, layout = model.multimodal_config, plugin.engine.layout
    unsupported = {
        "attends both ways within an image by a rule of its own": (
            model.is_mm_prefix_lm and model.hf_config.model_type != "gemma3"
        ),
        "attends both ways within an image, which context parallelism would divide": (
            model.is_mm_prefix_lm and max(layout.prefill_context, layout.decode_context) > 1
        ),
        "has a kind of M-RoPE that we lack": model.uses_mrope and not any(map(_has_axes, target.modules())),
        "has placeholder tokens outside its vocabulary, which a drafter cannot read": (
            plugin.engine.speculation and getattr(target, "_has_oov_mm_tokens", False)
        ),
    }
    if problem := next((problem for problem, applies in unsupported.items() if applies), None):
        raise Refusal(f"{model.architecture} {problem}; {TEXT_ONLY}")
    for flag in ("video_pruning_rate", "mm_encoder_only"):
        if getattr(settings, flag, None):
            raise Refusal(f"runner-core does not support --{flag.replace('_', '-')}")


def _has_axes(layer: nn.Module) -> bool:
    return type(layer) is MRotaryEmbedding and len(layer.mrope_section or ()) == AXES


def adapt_target(plugin: Multimodal, target: nn.Module, config: Any, **_: Any) -> None:
    if not config.model_config.supports_multimodal_inputs:
        return
    _refuse_unsupported(plugin, target, config.model_config)
    plugin.attends_within_images = config.model_config.is_mm_prefix_lm
    for name in getattr(target, "_tower_model_names", ()):
        vars(target.get_submodule(name))["is_tower"] = True


def convert_layer(plugin: Multimodal, layer: Any, loader: Loader, config: Any, **_: Any) -> nn.Module | None:
    if vars(layer).get("is_tower"):
        # A tower runs eagerly, and its code reaches into its norms and ropes. vLLM's linear layers stay what they are.
        for linear in (each for each in layer.modules() if isinstance(each, LinearBase) and each is not layer):
            loader.convert(linear)
        return None if isinstance(layer, LinearBase) else layer
    if _has_axes(layer) and config.model_config.supports_multimodal_inputs:
        axes = axis_of_each_pair(layer.mrope_section, layer.mrope_interleaved)
        return plugin.rope.layer(loader.rotary(layer), layer.head_size, axes)
    return None


def extend_worker(plugin: Multimodal, worker: WorkerAccess, config: Any, **_: Any) -> WorkerExtension:
    return Prompts(plugin, worker, config)
