"""Loads an Eagle3 head as an Eagle head, and has the target return the layers' outputs that it reads."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import (
    get_eagle3_aux_layers_from_config,
    set_eagle3_aux_hidden_state_layers,
)

from runner_plugins.proposers.eagle import vllm_adapter as eagle
from runner_plugins.proposers.eagle3.taps import LayerTaps
from runner_plugins.proposers.vllm_adapter import Load
from runner_strategies import DraftModule, Plugin


def _reads_layers(config: Any) -> bool:
    """Some checkpoints read only the last hidden state."""
    return bool(config.speculative_config.speculator_config.uses_aux_hidden_states)


def prepare_target(plugin: Plugin, target: Any, config: Any, **_: Any) -> None:
    if not _reads_layers(config):
        return
    spec = config.speculative_config
    if plugin.ranks.pipeline.size == 1:
        set_eagle3_aux_hidden_state_layers(target, spec)
    else:  # few of vLLM's models pass those outputs on to the next stage
        taps = get_eagle3_aux_layers_from_config(spec) or target.get_eagle3_default_aux_hidden_state_layers()
        LayerTaps(target, taps, plugin.ranks)


def load_draft(target: Any, config: Any, load: Load, **_: Any) -> DraftModule:
    loaded = eagle.load_draft(target, config, load)
    if not _reads_layers(config):
        return loaded
    head: Any = loaded.module
    return DraftModule(head, features=lambda _, layers: head.combine_hidden_states(torch.cat(layers, dim=1)))
