"""Loads vLLM's draft model classes, and shares with the target what their checkpoints leave out."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import (
    get_eagle3_aux_layers_from_config,
    set_eagle3_aux_hidden_state_layers,
)
from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed, share_target_lm_head

from runner_plugins.proposers import MTP, DraftModel, Eagle3, ModelProposer
from runner_plugins.proposers.stages import LayerTaps
from runner_strategies import DraftModule, Refusal


def _is_missing(layer: nn.Module) -> bool:
    """The bridge notes on a layer which of its tensors the checkpoint lacks."""
    return bool(getattr(layer, "missing_tensors", None))


def _share_with_mtp(head: Any, target: Any) -> None:
    own, theirs = head.model.embed_tokens, target.model.embed_tokens
    if own.weight.is_meta or _is_missing(own) or torch.equal(own.weight, theirs.weight):
        head.model.embed_tokens = target.model.embed_tokens
    for layer in head.model.layers.values():
        layer.shared_head.head = target.lm_head


def _reads_layers(plugin: ModelProposer, spec: Any) -> bool:
    return isinstance(plugin, Eagle3) and spec.speculator_config.uses_aux_hidden_states


def prepare_target(plugin: ModelProposer, target: Any, config: VllmConfig, **_: Any) -> None:
    if not ((spec := config.speculative_config) and _reads_layers(plugin, spec)):
        return
    if plugin.ranks.pipeline.size == 1:
        set_eagle3_aux_hidden_state_layers(target, spec)
    else:  # few of vLLM's models pass them on by themselves
        taps = get_eagle3_aux_layers_from_config(spec) or target.get_eagle3_default_aux_hidden_state_layers()
        LayerTaps(target, taps, plugin.ranks)


def _lend_embedding(head: Any, target: Any, config: VllmConfig) -> None:
    """A head without an embedding uses its target's, which a later pipeline stage may have to read for it."""
    own = head.model.embed_tokens
    if isinstance(target.model.embed_tokens, PPMissingLayer):
        target.model.embed_tokens = own
        if _is_missing(own) and isinstance(loader := get_model_loader(config.load_config), DefaultModelLoader):
            weights = loader.get_all_weights(config.model_config, target)
            own.weight_loader(own.weight, next(value for name, value in weights if name == "model.embed_tokens.weight"))
            own.missing_tensors.clear()


def load_draft(
    plugin: ModelProposer, target: Any, config: VllmConfig, load: Callable[..., nn.Module], **_: Any
) -> DraftModule:
    spec = config.speculative_config
    assert spec is not None
    config = copy(config)
    config.load_config = spec.draft_load_config or config.load_config
    if isinstance(plugin, DraftModel):
        config.model_config = spec.draft_model_config
        config.quant_config = VllmConfig.get_quantization_config(config.model_config, config.load_config)
        config.cache_config = copy(config.cache_config)
        # The cache's window is the default of every layer, and so far it is the target's.
        mixed = "full_attention" in (getattr(config.model_config.hf_config, "layer_types", None) or ())
        config.cache_config.sliding_window = None if mixed else config.model_config.get_sliding_window()
        return DraftModule(load(config, config.model_config, prefix="draft_model"))

    head: Any = load(config, spec.draft_model_config)
    _lend_embedding(head, target, config)
    mapping = getattr(head, "draft_id_to_target_id", None)  # of a reduced vocabulary
    if isinstance(plugin, MTP):
        _share_with_mtp(head, target)
    else:
        maybe_share_target_embed(head, head.model, target.model)
        share_target_lm_head(head, target.lm_head, None, can_share=mapping is None)
    if mapping is not None and not (mapping.is_meta or mapping.any()):
        raise Refusal(f"the checkpoint {spec.model} has a reduced vocabulary, but lacks its d2t tensor")
    if _reads_layers(plugin, spec):
        return DraftModule(head, lambda _, layers: head.combine_hidden_states(torch.cat(layers, dim=1)))
    return DraftModule(head, lambda hidden, _: hidden)
