"""Loads a DSpark head as a DFlash head, and hands its bias to the plugin."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner_plugins.proposers.dflash.vllm_adapter import load_block_head, prepare_target
from runner_plugins.proposers.vllm_adapter import Load
from runner_strategies import DraftModule

__all__ = ["load_draft", "prepare_target"]

ARCHITECTURES = ("Qwen3DSparkModel",)


def _add_bias(head: Any, target_ids: Tensor | None, logits: Tensor, previous: Tensor) -> Tensor:
    """With a reduced vocabulary, `target_ids` says which logit each column of the bias belongs to."""
    bias = head.markov_bias(head.markov_embed(previous)).float()
    return logits.add_(bias) if target_ids is None else logits.index_add_(1, target_ids, bias)


def load_draft(plugin: Any, target: Any, config: Any, load: Load, **_: Any) -> DraftModule:
    loaded = load_block_head(plugin, target, config, load, ARCHITECTURES)
    head: Any = loaded.module
    head.model.confidence_head = None  # the runner chooses the number of drafts from how many were accepted
    offsets = head.draft_id_to_target_id
    target_ids = None if offsets is None else offsets + torch.arange(len(offsets), device=offsets.device)
    plugin.add_bias = partial(_add_bias, head, target_ids)
    return loaded
