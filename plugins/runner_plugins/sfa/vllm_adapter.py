"""Adds vLLM's indexer weights to the mla plugin's adapter. The index keys are cached in the model's type."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig

from runner_plugins.mla import vllm_adapter as mla
from runner_plugins.sfa import SFA
from runner_plugins.sfa.layer import Indexer, IndexerWeights, SFALayer
from runner_strategies import CacheLayer, Loader, Refusal


def register(config: VllmConfig, **_: Any) -> None:
    mla.register()
    # transformers saves which layers share an index under one name, and vLLM's model reads another.
    model = config.model_config.hf_config
    if (kinds := getattr(model, "indexer_types", None)) and not getattr(model, "index_topk_pattern", None):
        model.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in kinds)


def _indexer(plugin: SFA, parts: Any, loader: Loader, config: VllmConfig) -> Indexer:
    theirs, name = parts.indexer, parts.indexer.k_cache.prefix
    mla.LatentCache(name, theirs.head_dim, config)
    weights = IndexerWeights(
        query=loader.prepare(loader.take_weight(theirs.wq_b)),
        key_and_gains=loader.prepare(loader.take_weight(theirs.wk_weights_proj)),
        key_norm=loader.norm(theirs.k_norm),
        rotary=loader.rotary(parts.indexer_rotary_emb),
    )
    del theirs.wk, theirs.weights_proj, theirs.indexer_op  # views of the fused weight, and the CUDA operation
    return Indexer(name, plugin.backend, weights)


def attach(plugin: SFA, model: nn.Module, loader: Loader, config: VllmConfig, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    fused = plugin.options.fused_prolog
    for module in mla.latent_modules(model):
        if module.shares_index and not layers:
            raise Refusal(f"{module.cache_name} shares an index, but no layer before it makes one")
        weights = module.prepare(loader, plugin.engine.model.dtype, fused=fused, expands=False)
        module.layer = layer = SFALayer(module.cache_name, plugin.backend, weights, module.scale, fused=fused)
        layer.selection = module.parts.topk_indices_buffer.zero_()  # touched now, so that it counts as in use
        layer.indexer = None if module.shares_index else _indexer(plugin, module.parts, loader, config)
        layers += [layer] if layer.indexer is None else [layer, layer.indexer]
    return layers
