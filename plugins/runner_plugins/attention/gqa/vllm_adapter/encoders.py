"""The layers of BERT-style encoders, in which a text's tokens all attend to each other in one pass.

vLLM gives them no cache. Here the first asks for one and the others reuse it, each overwriting the one before.
So they run on the same kernels and graphs as a decoder's layers.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from runner_strategies import HeadSite, Refusal, Scoring


def _cache_config(module: Any, config: VllmConfig) -> KVCacheLayerConfig:
    sizes = {"num_kv_heads": module.num_kv_heads, "head_size": module.head_size, "head_size_v": module.head_size_v}
    spec = AttentionSpec(block_size=config.cache_config.block_size, dtype=module.dtype, **sizes)
    return FullAttentionManager.layer_config(spec)


def _refuse_partial_texts(name: str, config: VllmConfig) -> None:
    parallel = config.parallel_config
    dividing = {
        "--enable-chunked-prefill": config.scheduler_config.enable_chunked_prefill,
        "--enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
    }
    if flags := [flag for flag, is_given in dividing.items() if is_given]:
        raise Refusal(f"{name} reads a whole text in one pass and keeps no cache; drop {' and '.join(flags)}")


def encoder_site(module: Any, scoring: Scoring, earlier: Mapping[str, HeadSite], config: VllmConfig) -> HeadSite:
    """`earlier` has the sites of the layers before it, by their names."""
    _refuse_partial_texts(module.layer_name, config)
    if scoring.window or scoring.extensions:
        raise Refusal(f"{module.layer_name} is an encoder's layer with a window or ALiBi, which gqa does not support")
    shape, layers = (module.num_kv_heads, module.head_size), config.compilation_config.static_forward_context
    alike = (
        site.name
        for name, site in earlier.items()
        if layers[name].attn_type == module.attn_type and (layers[name].num_kv_heads, site.key_size) == shape
    )
    owner = next(alike, module.layer_name)
    if owner == module.layer_name:
        module.get_kv_cache_config = partial(_cache_config, module)
    else:
        module.kv_sharing_target_layer_name = owner
    return HeadSite(owner, module.head_size, module.head_size_v, scoring)
