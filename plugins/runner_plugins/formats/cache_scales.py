"""A cache's fixed scales, out of a checkpoint's side tensors."""

import torch
from torch import Tensor

from runner_strategies import CacheEncoding, CacheFormat, CacheSite, Refusal

FP8 = torch.float8_e4m3fn
FP8_NAMES = "fp8", "fp8_e4m3"
# Writers put these on the attention module or on its projections. We never round queries or probabilities.
FP8_SCALES = r"\.([qkv]|kv|prob)_(scale|zero_point)$"


def find(site: CacheSite, *names: str) -> Tensor | None:
    """The first of these tensors that the site has, at any depth."""
    return next((t for name in names for key, t in site.tensors.items() if f".{key}".endswith(f".{name}")), None)


def for_this_rank(site: CacheSite, name: str, tensor: Tensor, size: int) -> Tensor:
    """One number, one for each KV head, or one for each channel -> [this rank's heads, size] in float32."""
    if tensor.numel() not in (1, site.all_heads, site.all_heads * size) or not tensor.isfinite().all():
        raise Refusal(
            f"the {name} of {site.name} has the shape {list(tensor.shape)}; it must hold finite numbers: one, "
            f"one for each of {site.all_heads} heads, or one for each of their {size} channels"
        )
    by_head = tensor.float().reshape(min(tensor.numel(), site.all_heads), -1).expand(site.all_heads, size)
    return by_head[site.heads.start : site.heads.stop]


def scale_for_this_rank(site: CacheSite, name: str, tensor: Tensor, size: int) -> Tensor:
    """The same for a scale, by which values are divided."""
    if (tensor <= 0).any():
        raise Refusal(f"the {name} of {site.name} must be positive")
    return for_this_rank(site, name, tensor, size)


def fp8_cache(site: CacheSite) -> CacheFormat | None:
    """An FP8 cache with the checkpoint's `k_scale` and `v_scale`, if it has them. A latent uses `k_scale`."""
    keys, values = find(site, "k_scale", "kv_scale"), find(site, "v_scale", "kv_scale")
    values = keys if site.is_latent else values
    if keys is None or values is None:
        if keys is not None or values is not None:
            raise Refusal(f"the checkpoint lacks {'k_scale' if keys is None else 'v_scale'} for {site.name}")
        return None
    return CacheFormat(
        site,
        CacheEncoding(FP8, scale_for_this_rank(site, "k_scale", keys, site.key_size)),
        CacheEncoding(FP8, scale_for_this_rank(site, "v_scale", values, site.value_size)),
    )
