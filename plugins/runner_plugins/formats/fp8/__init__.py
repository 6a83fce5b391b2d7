"""The FP8 format. The adapter chooses each layer's scheme."""

from collections.abc import Mapping
from typing import Any

from runner_plugins.formats.cache_scales import FP8_NAMES, FP8_SCALES, fp8_cache
from runner_strategies import CacheFormat, CacheSite, WeightFormat, hookimpl


class BlockFp8(WeightFormat):
    """FP8 weights with a scale for each block, as DeepSeek stores them, or for each tensor. It also quantises."""

    vllm_adapter = "runner_plugins.formats.fp8.vllm_adapter"
    side_tensors = FP8_SCALES

    @classmethod
    def settings_to_quantize(cls, options: Any) -> Mapping[str, Any]:
        return {"activation_scheme": "dynamic", "online": True}

    @hookimpl
    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        return fp8_cache(site) if site.asked in FP8_NAMES else None
