"""The layout of 8-bit caches, and their parts as the kernels take them."""

import torch
from attrs import evolve
from torch import Tensor

from runner_backends.cuda.kernels import Coding
from runner_strategies import CacheEncoding, CacheFormat, CachePart, KVCache, QuantizedCache


def laid_out(format: CacheFormat, pages: Tensor) -> QuantizedCache:
    """A cache in uint8 [blocks, heads, block size, bytes].

    Each head of a block has all its tokens' values first, and then their scales. A scale beside each row would
    misalign the rows, which the kernels load 16 bytes at a time.
    """
    site, block_size = format.site, pages.shape[2]
    format = _settled_format(format)
    value_bytes, key_bytes = format.values.value_bytes(site.value_size), format.keys.value_bytes(site.key_size)
    memory = pages.view(*pages.shape[:2], -1)
    rows, scales = memory.tensor_split([block_size * (value_bytes + key_bytes)], dim=2)
    value_rows, key_rows = rows.unflatten(2, (block_size, -1)).tensor_split([value_bytes], dim=3)
    runs = iter(scales.view(torch.float32).split(block_size, dim=2))

    def part(rows: Tensor, encoding: CacheEncoding, size: int) -> CachePart:
        return CachePart(encoding, rows.view(encoding.dtype)[..., :size], next(runs) if encoding.by_token else None)

    values = part(value_rows, format.values, site.value_size)
    keys = part(key_rows, format.keys, site.key_size) if site.key_size else None
    return QuantizedCache((keys or values).data, values.data, format=format, key_part=keys, value_part=values)


def _settled_format(format: CacheFormat) -> CacheFormat:
    """The same format, in which keys and values with equal scales by head share one tensor.

    A step can then see that they are equal without reading the device.
    """
    keys, values = _settled(format.keys), _settled(format.values)
    first, second = head_scales(keys), head_scales(values)
    if first is not None and second is not None and (first.is_meta or torch.equal(first, second)):
        keys = evolve(keys, scale=second[:, None].expand(-1, format.site.key_size))
    return evolve(format, keys=keys, values=values)


def _settled(encoding: CacheEncoding) -> CacheEncoding:
    """The same encoding, without zero points that are all 0. A scale that is constant in each head gets a stride of 0.

    A step can then see both facts without reading the device.
    """
    if (scale := encoding.scale) is None or not scale.numel():
        return encoding
    zero_point, first = encoding.zero_point, scale[:, :1]
    if scale.is_meta or torch.equal(scale, first.expand_as(scale)):
        scale = first.contiguous().expand_as(scale)
    if zero_point is not None:
        zero_point = zero_point.contiguous() if zero_point.is_meta or zero_point.any() else None
    return evolve(encoding, scale=scale, zero_point=zero_point)


def head_scales(encoding: CacheEncoding) -> Tensor | None:
    """[heads], if it is FP8 with one fixed scale for each head."""
    if encoding.dtype != torch.float8_e4m3fn or encoding.zero_point is not None or encoding.scale is None:
        return None
    return encoding.scale[:, 0] if encoding.scale.stride(1) == 0 and encoding.scale.numel() else None


def stored_parts(cache: KVCache) -> list[tuple[Tensor, Coding]]:
    """The keys' part and the values' part, for our Triton kernels. An indexer's only part is both."""
    if not isinstance(cache, QuantizedCache):
        return [(cache.keys, Coding()), (cache.values, Coding())]
    return [_stored(cache.key_part or cache.value_part), _stored(cache.value_part)]


def _stored(part: CachePart) -> tuple[Tensor, Coding]:
    data = part.data.view(torch.uint8) if part.data.dtype == torch.float8_e4m3fn else part.data
    if part.token_scales is not None:
        return data, Coding(part.token_scales, None, None, *part.token_scales.stride())
    if (scales := part.encoding.scale) is None or data.itemsize > 1:
        return data, Coding()
    zero_points = None if part.encoding.zero_point is None else part.encoding.zero_point.contiguous()
    return data, Coding(None, scales, zero_points, None, *scales.stride())
