"""The KV caches that `--kv-cache-dtype` asks for, where the checkpoint brings no scales for them."""

import torch

from runner_strategies import CacheEncoding, CacheFormat, CacheSite, Plugin, hookimpl

# Each name's type, and whether it has a scale for each token and head.
FORMATS = {
    "fp8": (torch.float8_e4m3fn, False),
    "fp8_e4m3": (torch.float8_e4m3fn, False),
    "fp8_per_token_head": (torch.float8_e4m3fn, True),
    "int8_per_token_head": (torch.int8, True),
}


class EightBitCache(Plugin):
    """Keeps the KV cache in FP8 or int8."""

    role = "feature"

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature in (f"kv_cache_dtype={name}" for name in FORMATS)

    @hookimpl
    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        if site.asked not in FORMATS:
            return None
        dtype, by_token = FORMATS[site.asked]
        keys, values = (
            CacheEncoding(dtype, None if by_token else torch.ones(len(site.heads), size))
            for size in (site.key_size, site.value_size)
        )
        return CacheFormat(site, keys, values)
