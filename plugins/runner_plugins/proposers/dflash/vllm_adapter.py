"""Loads a DFlash head, and gives it a pass that caches its context through the attention plugin."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from runner_plugins.proposers.eagle import vllm_adapter as eagle
from runner_plugins.proposers.eagle3.vllm_adapter import prepare_target
from runner_plugins.proposers.vllm_adapter import Load, hidden_input
from runner_strategies import DraftModule, DraftPass, Refusal

__all__ = ["load_block_head", "load_draft", "prepare_target"]

# Other heads of this kind compute their context or their drafts in ways of their own.
ARCHITECTURES = "DFlashDraftModel", "MuseGlimmerAssistantModel", "DFlashMuseGlimmerAssistantModel"


def _store_context(decoder: Any, token_ids: Tensor, positions: Tensor, features: Tensor) -> Tensor:
    """Every layer makes its keys and values from the same features. vLLM's own code for that needs its kernels."""
    states: Tensor = decoder.hidden_norm(features)
    for attention in (layer.self_attn for layer in decoder.layers):
        projected, _ = attention.qkv_proj(states)
        keys, values = projected[:, attention.q_size :].unflatten(1, (2, -1, attention.head_dim)).unbind(1)
        keys, _ = attention.rotary_emb(positions, attention.k_norm(keys))
        attention.attn.impl.store(keys, values if attention.v_scale is None else values * attention.v_scale)
    return states


def _describe_attention(decoder: Any, model_config: Any) -> None:
    """Tells the attention plugin's adapter what vLLM's `Attention` layer does not know."""
    saved = get_hf_file_to_dict("config.json", model_config.model, model_config.revision) or {}
    for attention in (layer.self_attn for layer in decoder.layers):
        causal = attention.causal
        # speculators trains layers without a window both ways. vLLM applies the windowed layers' setting to them too.
        if "speculators_model_type" in saved:
            causal = bool(attention.sliding_window) and not saved.get("sliding_window_non_causal")
        attention.attn.attends_causally, attention.attn.given_context = causal, True


def load_block_head(plugin: Any, target: Any, config: Any, load: Load, architectures: Collection[str]) -> DraftModule:
    model_config = config.speculative_config.draft_model_config
    if (architecture := model_config.architecture) not in architectures:
        method = plugin.speculation.method
        raise Refusal(f"the {method} proposer does not support {architecture}, only {', '.join(architectures)}")
    head = eagle.load_sharing(target, config, load)
    decoder = head.model
    decoder._fused_kv_weight = None  # a second copy of the weights, for vLLM's kernels
    if not decoder.has_separate_mask_embedding:
        vars(decoder).pop("missing_tensors", None)
    _describe_attention(decoder, model_config)

    def features(hidden: Tensor, layers: list[Tensor]) -> Tensor:
        combined: Tensor = head.combine_hidden_states(torch.cat(layers, 1) if decoder.use_aux_hidden_state else hidden)
        return combined

    context = DraftPass(partial(_store_context, decoder), hidden_input(plugin))
    return DraftModule(head, features, [context, DraftPass(head, query_len=plugin.block_width)])


def load_draft(plugin: Any, target: Any, config: Any, load: Load, **_: Any) -> DraftModule:
    return load_block_head(plugin, target, config, load, ARCHITECTURES)
