"""Adds vLLM's indexer weights to the mla plugin's adapter."""

from typing import Any

import torch
from attrs import evolve
from torch import nn
from vllm.config import VllmConfig

from runner_plugins.attention.mla import vllm_adapter as mla
from runner_strategies import Attention, CacheLayer, IndexerSite, Loader, Refusal


def register(config: VllmConfig, **_: Any) -> None:
    mla.register(config)
    # transformers saves which layers share an index under one name, and vLLM's model reads another.
    model = config.model_config.hf_config
    if (kinds := getattr(model, "indexer_types", None)) and not getattr(model, "index_topk_pattern", None):
        model.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in kinds)


def _take_indexer(parts: Any, loader: Loader, config: VllmConfig) -> IndexerSite:
    indexer, name = parts.indexer, parts.indexer.k_cache.prefix
    mla.LatentCache(name, indexer.head_dim, config)
    bias, parts_of_fused = None, (indexer.wk, indexer.weights_proj)
    if any(part.bias is not None for part in parts_of_fused):
        bias = torch.cat(
            [part.weight.new_zeros(part.output_size) if part.bias is None else part.bias for part in parts_of_fused]
        )
    del indexer.wk, indexer.weights_proj, indexer.indexer_op  # views of the fused weight, and the CUDA operation
    return IndexerSite(
        name=name,
        query=loader.take_weight(indexer.wq_b),
        key_and_gains=loader.take_weight(indexer.wk_weights_proj),
        key_norm=loader.norm(indexer.k_norm),
        rotary=loader.rotary(parts.indexer_rotary_emb),
        query_bias=mla.bias_of(indexer.wq_b),
        key_and_gains_bias=None if bias is None else bias.data.float(),
        cache_format=loader.cache_format(name, 0, indexer.head_dim, is_latent=True),
    )


def attach(plugin: Attention, model: nn.Module, loader: Loader, config: VllmConfig, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    for module in mla.latent_modules(model):
        if module.shares_index and not layers:
            raise Refusal(f"{module.cache_name} shares an index, but no layer before it on this rank makes one")
        if not module.layers:
            site = evolve(
                module.take_site(plugin, loader, config),
                indexer=None if module.shares_index else _take_indexer(module.parts, loader, config),
                selection=module.parts.topk_indices_buffer.zero_(),  # so that the memory plan sees it as in use
            )
            module.layers = plugin.make_layers(site, loader.prepare)
        layers += module.layers
    return layers
