"""The KV cache, as vLLM's planner describes it."""

from collections.abc import Mapping
from dataclasses import replace

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from runner_core.model_path import CacheGroup
from runner_strategies import Backend, Refusal

LAYOUT = KVCacheLayout.LBHNC  # each layer's pages are [blocks, heads, block size, entry]


def layer_configs(config: VllmConfig, owned: set[str], drafts: set[str]) -> dict[str, KVCacheLayerConfig]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
    if orphans := sorted(set(layers) - owned):
        raise Refusal(f"no attention plugin takes {orphans[0]}, which is a {type(layers[orphans[0]]).__name__}")
    found = {name: layer.get_kv_cache_config(config) for name, layer in layers.items()}
    return {name: replace(layer, is_draft=name in drafts) for name, layer in found.items() if layer is not None}


def one_block(layers: Mapping[str, KVCacheLayerConfig], backend: Backend) -> list[CacheGroup]:
    """A stand-in with the real layout, to measure passes on before the real cache can be sized."""
    by_manager: dict[object, CacheGroup] = {}
    for name, layer in layers.items():
        spec = layer.spec
        assert isinstance(spec, AttentionSpec)
        group = by_manager.setdefault((layer.manager_config, spec.block_size), CacheGroup(spec.block_size, {}))
        page = backend.allocate(spec.unpadded_page_size_bytes).view(spec.dtype)
        group.pages[name] = page.view(1, spec.num_heads, spec.block_size, -1)
    return list(by_manager.values())


def allocate(plan: KVCacheConfig, backend: Backend) -> list[CacheGroup]:
    pages = allocate_kv_cache(plan, backend.device, LAYOUT, allocate=backend.allocate)
    return [
        CacheGroup(group.block_size, {name: pages[name] for name in group.layer_names})
        for group in plan.kv_cache_groups
    ]
