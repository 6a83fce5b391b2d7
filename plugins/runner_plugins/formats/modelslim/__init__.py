"""The ModelSlim format and its int8 caches. `schemes` has the weights' layouts, and `rotation` fits draft heads."""

import torch

from runner_plugins.formats.cache_scales import find, for_this_rank, scale_for_this_rank
from runner_strategies import CacheEncoding, CacheFormat, CacheSite, Refusal, WeightFormat, hookimpl


def _int8(site: CacheSite, scale_name: str, offset_name: str, size: int) -> CacheEncoding:
    if (scale := find(site, scale_name)) is None:
        raise Refusal(f"the checkpoint lacks {scale_name} for {site.name}")
    offset = find(site, offset_name)
    zero_point = for_this_rank(site, offset_name, offset, size) if offset is not None and offset.any() else None
    return CacheEncoding(torch.int8, scale_for_this_rank(site, scale_name, scale, size), zero_point)


class ModelSlim(WeightFormat):
    """Ascend's checkpoints from msModelSlim, whose `quant_model_description.json` gives each tensor's type."""

    vllm_adapter = "runner_plugins.formats.modelslim.vllm_adapter"
    # The caches' scales, the rotation for MTP, and rotations that an indexer applies to its queries and keys alike.
    side_tensors = (
        r"\.kv_cache_(scale|offset)$|\.fa_[qkv]\.(scale|offset)$|^(model\.)?rot\.weight$|\.indexer\.[qk]_rot$"
    )

    @hookimpl
    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        """A layer that has scales gets its int8 cache, unless `--kv-cache-dtype` names another. An indexer does not."""
        if site.asked != "auto" or not site.key_size:
            return None
        names = [name for name in site.tensors if "indexer." not in name]
        if any("kv_cache_" in name for name in names):  # C8
            keys = _int8(site, "k_proj.kv_cache_scale", "k_proj.kv_cache_offset", site.key_size)
            return CacheFormat(
                site, keys, _int8(site, "v_proj.kv_cache_scale", "v_proj.kv_cache_offset", site.value_size)
            )
        if not any("fa_" in name for name in names):
            return None
        if site.is_latent:  # FAKQuant leaves the rope key as it is
            return CacheFormat(
                site, CacheEncoding(site.dtype), _int8(site, "fa_k.scale", "fa_k.offset", site.value_size)
            )
        keys = _int8(site, "fa_k.scale", "fa_k.offset", site.key_size)
        return CacheFormat(site, keys, _int8(site, "fa_v.scale", "fa_v.offset", site.value_size))
