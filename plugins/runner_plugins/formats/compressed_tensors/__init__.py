"""The compressed-tensors format. `schemes` has its layouts, and the adapter matches them to layers."""

from runner_plugins.formats.cache_scales import FP8_NAMES, FP8_SCALES, fp8_cache
from runner_strategies import CacheFormat, CacheSite, WeightFormat, hookimpl


class CompressedTensors(WeightFormat):
    """llm-compressor's checkpoints: integer, FP8, MXFP4 and NVFP4 weights, and scales for an FP8 cache."""

    vllm_adapter = "runner_plugins.formats.compressed_tensors.vllm_adapter"
    quantizes_tables = True
    side_tensors = FP8_SCALES

    @hookimpl
    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        """A checkpoint has these scales only under a `kv_cache_scheme`, which asks for the cache by default."""
        return fp8_cache(site) if site.asked in ("auto", *FP8_NAMES) else None
