"""Gives each of vLLM's recurrent layers a new forward pass. It keeps its projections, and describes its own pages."""

import os
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

from runner_plugins.attention.recurrent.vllm_adapter import invariance
from runner_plugins.attention.recurrent.vllm_adapter.delta import KimiForward, QwenForward
from runner_plugins.attention.recurrent.vllm_adapter.mamba import Mamba2Forward, ShortConvForward
from runner_strategies import Attention, CacheLayer, Loader, Refusal

# By the exact class, since a subclass may compute something else.
FORWARDS = {
    "QwenGatedDeltaNetAttention": QwenForward,
    "OlmoHybridGatedDeltaNetAttention": QwenForward,
    "KimiGatedDeltaNetAttention": KimiForward,
    "MambaMixer2": Mamba2Forward,
    "ShortConv": ShortConvForward,
}
STATE_TYPES = "auto", "float32", "float16", "bfloat16"


def register(config: VllmConfig, **_: Any) -> None:
    cache = config.cache_config
    unsupported = {
        "--use-replayssm": cache.use_replayssm,
        f"--mamba-ssm-cache-dtype {cache.mamba_ssm_cache_dtype}": cache.mamba_ssm_cache_dtype not in STATE_TYPES,
        "--enable-mamba-cache-stochastic-rounding": config.mamba_config.enable_stochastic_rounding,
    }
    if found := [flag for flag, is_set in unsupported.items() if is_set]:
        raise Refusal(f"runner-core's recurrent layers do not support {', '.join(found)}")
    if "Nixl" in str(config.kv_transfer_config):  # it divides a convolution's window between ranks by channel
        os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
        get_conv_state_layout.cache_clear()
    if envs.VLLM_BATCH_INVARIANT and config.speculative_config:
        invariance.allow_drafts(config)


def attach(plugin: Attention, model: nn.Module, loader: Loader, config: VllmConfig, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    for module in model.modules():
        if not isinstance(module, MambaBase):
            continue
        if (kind := FORWARDS.get(type(module).__name__)) is None:
            raise Refusal(f"no plugin supports the recurrent layer {type(module).__name__}")
        forward = kind(module, plugin, config.model_config.hf_text_config)
        layers += (made := plugin.make_layers(forward.site, loader.prepare))
        forward.layer, module.forward = made[0], forward
        # Without an alignment, the scheduler ends a chunk wherever it wants to cache a state.
        module.get_cache_checkpoint_alignment = lambda: None  # type: ignore[method-assign]
        if plugin.engine.batch_invariant:
            invariance.lift_limits(module)
    return layers
