"""Loads an Eagle3 head as an Eagle head, and has the target return the layers' outputs that it reads."""

from typing import Any

import torch
from attrs import evolve
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import (
    get_eagle3_aux_layers_from_config,
    set_eagle3_aux_hidden_state_layers,
)

from runner_plugins.proposers.eagle import vllm_adapter as eagle
from runner_plugins.proposers.eagle3.taps import LayerTaps
from runner_plugins.proposers.vllm_adapter import Load
from runner_strategies import DraftModule, Plugin, Refusal


def _reads_layers(config: Any) -> bool:
    """Some checkpoints read only the last hidden state."""
    return bool(config.speculative_config.speculator_config.uses_aux_hidden_states)


def prepare_target(plugin: Plugin, target: Any, config: Any, **_: Any) -> None:
    if not _reads_layers(config):
        return
    spec = config.speculative_config
    named, layers = get_eagle3_aux_layers_from_config(spec), config.model_config.get_total_num_hidden_layers()
    if named and not all(0 <= tap <= layers for tap in named):
        raise Refusal(f"{spec.model} reads the target after {list(named)} layers, but the target has {layers}")
    if plugin.ranks.pipeline.size == 1:
        if not bool(supports_eagle3(target)):
            raise Refusal(f"{spec.model} reads layers' outputs, which vLLM's {type(target).__name__} does not return")
        set_eagle3_aux_hidden_state_layers(target, spec)
    else:  # few of vLLM's models pass those outputs on to the next stage
        taps = named or target.get_eagle3_default_aux_hidden_state_layers()
        LayerTaps(target, taps, plugin.ranks)


def load_draft(target: Any, config: Any, load: Load, plugin: Any = None, **_: Any) -> DraftModule:
    loaded = eagle.load_draft(target, config, load, plugin)
    if not _reads_layers(config):
        return loaded
    head: Any = loaded.module
    return evolve(loaded, features=lambda _, layers: head.combine_hidden_states(torch.cat(layers, dim=1)))
