"""Loads the prediction layers, which use the target's output layer and usually its embedding."""

from copy import copy
from functools import partial
from inspect import signature
from typing import Any

import torch
from vllm.config import VllmConfig

from runner_plugins.attention.mla.vllm_adapter import latent_modules
from runner_plugins.proposers.mtp import MTP
from runner_plugins.proposers.mtp.index_share import IndexShare
from runner_plugins.proposers.vllm_adapter import Load, hidden_input, is_missing, load_head
from runner_strategies import DraftModule, DraftPass, Refusal


def _passes(plugin: Any, head: Any) -> list[DraftPass]:
    if not isinstance(plugin, MTP):  # a third party's proposer may use this adapter too
        return []
    layers, hidden = plugin.layers, hidden_input(plugin)
    if plugin.shares_index:
        return IndexShare(head, next(latent_modules(head)), hidden).passes()
    if layers == 1:
        return []
    if "spec_step_idx" not in signature(head.forward).parameters:
        raise Refusal(f"vLLM's {type(head).__name__} runs only its first prediction layer; ask for one draft")
    return [
        DraftPass(partial(head, spec_step_idx=index), hidden, partial(head.compute_logits, spec_step_idx=index))
        for index in range(layers)
    ]


def load_draft(target: Any, config: VllmConfig, load: Load, plugin: Any = None, **_: Any) -> DraftModule:
    # The layers size their buffers by this limit, and their queries may be longer than the target's.
    config = copy(config)
    limits = config.scheduler_config = copy(config.scheduler_config)
    limits.max_num_batched_tokens += getattr(plugin, "extra_tokens", 0) * limits.max_num_seqs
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
    return DraftModule(head, features=lambda hidden, _: hidden, passes=_passes(plugin, head))
