"""The KV cache, as vLLM's planner describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from attrs import evolve
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig, KVCacheSpec, MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from runner_core.bridge.model.loading import Models
from runner_core.memory import Needs, kv_bytes
from runner_core.model_caches import CacheGroup
from runner_strategies import Backend, CacheLayer, DeviceMemory, Refusal

# In both, a layer's pages are [blocks, heads, block size, entry]. vLLM uses the second if DCP skips a layer.
LAYOUTS = KVCacheLayout.LBHNC, KVCacheLayout.BLHNC


def layer_configs(config: VllmConfig, models: Models) -> dict[str, KVCacheLayerConfig]:
    drafts = {layer.name for layer in models.draft.layers} if models.draft else set()
    owned = {layer.name: layer for model in (models.target, models.draft) if model for layer in model.layers}
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
    layers = {name: each for name, each in layers.items() if not getattr(each, "kv_sharing_target_layer_name", None)}
    if orphans := sorted(layers.keys() - owned.keys()):
        orphan = layers[orphans[0]]
        if isinstance(orphan, MambaBase) and models.draft and orphan in models.draft.module.modules():
            raise Refusal(f"the drafter has recurrent layers, such as {orphans[0]}, and only a target may have those")
        raise Refusal(f"no attention plugin takes {orphans[0]}, which is a {type(orphan).__name__}")
    found = {name: layer.get_kv_cache_config(config) for name, layer in layers.items()}
    return {
        name: replace(
            layer,
            is_draft=name in drafts,
            spec=replace(
                _in_format(layer.spec, owned[name]),
                dcp_sharded=_can_shard(layers[name], owned[name], config, name in drafts),
            ),
        )
        for name, layer in found.items()
        if layer is not None
    }


def _in_format(spec: KVCacheSpec, layer: CacheLayer) -> KVCacheSpec:
    """The spec of pages as the layer stores them, which is not how vLLM's kernels would."""
    if not isinstance(spec, AttentionSpec):
        return spec
    if layer.entry_bytes is not None:
        return replace(spec, dtype=torch.uint8, state_content_bytes=layer.entry_bytes, page_size_padded=None)
    if spec.dtype.itemsize == 1:
        raise Refusal(f"the plugin that takes {layer.name} cannot store its cache in 8 bits")
    return spec


def _can_shard(layer: AttentionLayerBase, ours: CacheLayer, config: VllmConfig, is_draft: bool) -> bool:
    """Whether decode-context ranks can each store a share of the layer's cache.

    A sliding window cannot, since its blocks are freed as it moves. Nor can a recurrent state, or a drafter whose
    ranks hold different KV heads.
    """
    parallel, spec = config.parallel_config, config.speculative_config
    if parallel.decode_context_parallel_size == 1:
        return True  # vLLM's default, which then means nothing
    if getattr(layer, "sliding_window", None) or isinstance(layer, MambaBase) or not ours.can_shard:
        return False
    if spec is None or not is_draft:
        return True
    tensor_ranks = parallel.decode_context_parallel_size // parallel.prefill_context_parallel_size
    copies = parallel.tensor_parallel_size // spec.draft_model_config.get_total_num_kv_heads()
    alike = spec.draft_model_config.use_mla or max(copies, 1) % tensor_ranks == 0
    return alike and spec.draft_decode_context_parallel_size != 1


def _group(
    block_size: int, sharded: bool, holds_states: bool, pages: dict[str, Tensor], config: VllmConfig
) -> CacheGroup:
    parallel = config.parallel_config
    if sharded and (ranks := parallel.decode_context_parallel_size) > 1:
        return CacheGroup(block_size * ranks, pages, parallel.cp_kv_cache_interleave_size)
    return CacheGroup(block_size, pages, holds_states=holds_states)


def subdivided(group: CacheGroup, backend: Backend) -> CacheGroup:
    """Beside recurrent layers, vLLM grows a block until it is as large as a state. Some kernels take only one size."""
    size = backend.block_size
    if size is None or group.holds_states or all(pages.shape[2] == size for pages in group.pages.values()):
        return group
    views, shapes = {}, set()
    for name, pages in group.pages.items():
        blocks, heads, tokens, entry = pages.shape
        parts, (stride, rest) = tokens // size, divmod(pages.stride(0), heads * size * entry)
        shapes.add((parts, stride))
        if rest or tokens % size or len(shapes) > 1:
            raise Refusal(f"the pages of {name} cannot be cut into this backend's blocks of {size} tokens")
        shape = (blocks - 1) * stride + parts, heads, size, entry
        views[name] = pages.as_strided(shape, (heads * size * entry, size * entry, entry, 1))
    return evolve(group, block_size=group.block_size // parts, pages=views, parts=parts, stride=stride)


def zero_blocks(groups: Sequence[CacheGroup], blocks: list[int], backend: Backend) -> None:
    """A page of keys may have held a state, whose bytes could read as NaN in the slots that are not written yet."""
    index = backend.upload(np.array(blocks, dtype=np.int64))
    by_address = {
        (pages.data_ptr(), pages[0].nbytes): pages
        for group in groups
        if not group.holds_states
        for pages in group.pages.values()
    }
    for pages in by_address.values():
        pages.index_copy_(0, index, pages.new_zeros(()).expand(len(blocks), *pages.shape[1:]))


def _fewest_blocks(block_size: int, backend: Backend, config: VllmConfig) -> int:
    """An operator that takes lengths on the host may check that the cache could hold them, even in a capture."""
    if not backend.needs_host_params:
        return 1
    scheduler = config.scheduler_config
    return max(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // block_size + 2)


def one_block(layers: Mapping[str, KVCacheLayerConfig], backend: Backend, config: VllmConfig) -> list[CacheGroup]:
    """The smallest cache in the real layout. Passes are measured on it, and then the real cache can be sized.

    Only its first block is ever written. So if it needs more, layers that are alike share their pages.
    """
    by_manager: dict[object, CacheGroup] = {}
    shared = cache(backend.allocate)
    for name, layer in layers.items():
        spec = layer.spec
        kind = spec.block_size, spec.dcp_sharded, isinstance(spec, MambaSpec)
        group = by_manager.setdefault((layer.manager_config, kind), _group(*kind, {}, config))
        if isinstance(spec, AttentionSpec):
            blocks, page_bytes = _fewest_blocks(spec.block_size, backend, config), spec.unpadded_page_size_bytes
            pages = (shared if blocks > 1 else backend.allocate)(blocks * page_bytes).view(spec.dtype)
            group.pages[name] = pages.view(blocks, spec.num_heads, spec.block_size, -1)
        else:  # a recurrent state, which its layer cuts out of the bytes
            group.pages[name] = backend.allocate(spec.page_size_bytes).view(1, 1, 1, -1)
    return list(by_manager.values())


def size(
    layers: Mapping[str, KVCacheLayerConfig], needs: Needs, memory: DeviceMemory, config: VllmConfig, share: float = 1
) -> int:
    """The cache's bytes, on a rank that holds this `share` of the layers' entries."""
    # vLLM keeps a block for itself, and rounds groups of unequal size up to the largest.
    reserved = sum(layer.spec.page_size_bytes for layer in layers.values())
    one_request = int(share * (2 * reserved + sum(layer.max_memory_usage_bytes(config) for layer in layers.values())))
    return kv_bytes(
        needs,
        memory,
        one_request=one_request + one_request // 8,
        all_requests=one_request * config.scheduler_config.max_num_seqs,
        exact=config.cache_config.kv_cache_memory_bytes,
        share=config.cache_config.gpu_memory_utilization,
    )


def _aligned(backend: Backend, size: int, alignment: int) -> Tensor:
    """Bytes whose storage starts at a multiple of `alignment`. A connector registers the storage, and not a view."""
    if alignment == 1:
        return backend.allocate(size)
    spacious = backend.allocate(size + alignment)
    start = -spacious.data_ptr() % alignment
    return spacious.new_empty(0).set_(spacious.untyped_storage()[start : start + size])


def allocate(plan: KVCacheConfig, backend: Backend, config: VllmConfig) -> list[CacheGroup]:
    layout = config.cache_config.get_resolved_kv_cache_layout()
    alignment = backend.platform.transfer_alignment if backend.platform and config.kv_transfer_config else 1
    # The system maps a page on its first write. Writing all pages now keeps that cost out of the first requests.
    pages = allocate_kv_cache(
        plan, backend.device, layout, allocate=lambda size: _aligned(backend, size, alignment).zero_()
    )
    layers, groups = config.compilation_config.static_forward_context, []
    for group in plan.kv_cache_groups:
        own = {name: pages[name] for name in group.layer_names}
        holds_states = any(isinstance(layers[name], MambaBase) for name in own)
        groups.append(_group(group.block_size, group.dcp_sharded, holds_states, own, config))
    has_chunks = any(isinstance(layer, ChunkedLocalAttention) for layer in layers.values())
    if has_chunks and config.cache_config.enable_prefix_caching and len({group.block_size for group in groups}) > 1:
        raise Refusal(
            "vLLM cannot find prefix hits for chunked attention if cache groups differ in block size, as under "
            "decode context parallelism; pass --no-enable-prefix-caching"
        )
    return groups
