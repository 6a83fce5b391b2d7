"""Loads the prediction layer, which uses the target's output layer and usually its embedding."""

from typing import Any

import torch
from vllm.config import VllmConfig

from runner_plugins.proposers.vllm_adapter import Load, is_missing, load_head
from runner_strategies import DraftModule


def load_draft(target: Any, config: VllmConfig, load: Load, **_: Any) -> DraftModule:
    head = load_head(target, config, load)
    own, targets = head.model.embed_tokens, target.model.embed_tokens
    table = getattr(targets, "weight", None)  # a packed one has another name
    is_absent = own is None or own.weight.is_meta or is_missing(own)
    if is_absent or (table is not None and torch.equal(own.weight, table)):
        head.model.embed_tokens = targets
    if hasattr(head, "lm_head"):
        head.lm_head = target.lm_head
    else:  # DeepSeek's has one in each layer
        for layer in head.model.layers.values():
            layer.shared_head.head = target.lm_head
    return DraftModule(head, features=lambda hidden, _: hidden)
