"""KV caches in int8. The bytes lie as in an `NpuCache`, so that the same operators write them."""

from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_backends.npu import cache as caches
from runner_backends.npu.cache import NpuCache
from runner_strategies import CacheEncoding, CacheFormat, KVCache, Refusal

SCALE_BYTES = 4


def check(format: CacheFormat, *, nz: bool) -> None:
    """Raises `Refusal` for a format that this module cannot lay out."""
    if any(part.dtype.is_floating_point and part.dtype.itemsize == 1 for part in (format.keys, format.values)):
        raise Refusal("the npu backend holds an 8-bit KV cache only as int8, not FP8")
    if nz:
        raise Refusal("the npu backend cannot keep an 8-bit KV cache in NZ; turn kv_nz off")
    if not format.site.is_latent and format.key_bytes != format.value_bytes:
        sizes = f"{format.key_bytes} and {format.value_bytes} bytes"
        raise Refusal(f"the npu backend needs cached keys and values of one size, not {sizes}")


def scales_keys_by_channel(format: CacheFormat) -> bool:
    """Whether the lanes of a key's rotated part differ in scale or zero point. It waits for the device."""
    rotated = format.keys if format.site.key_size else format.values
    tensors = [tensor for tensor in (rotated.scale, rotated.zero_point) if tensor is not None and not tensor.is_meta]
    return any(bool((tensor != tensor[:, :1]).any()) for tensor in tensors)


def _encode(x: Tensor, encoding: CacheEncoding, width: int) -> Tensor:
    """[..., heads, size] -> int8 [..., heads, width]: the values, and in the last bytes any scale of their own."""
    values, scales = encoding.encode(x)
    entries = values.contiguous().view(torch.int8)
    if padding := width - entries.shape[-1] - SCALE_BYTES * encoding.by_token:
        entries = F.pad(entries, (0, padding))
    return entries if scales is None else torch.cat([entries, scales[..., None].contiguous().view(torch.int8)], dim=-1)


def _decode(entries: Tensor, encoding: CacheEncoding, size: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `_encode`. It works in place, as the result may be a whole context."""
    values = entries[..., : size * encoding.dtype.itemsize]
    if encoding.dtype.itemsize > 1:
        return values.contiguous().view(encoding.dtype).to(dtype)
    scale = entries[..., -SCALE_BYTES:].contiguous().view(torch.float32) if encoding.scale is None else encoding.scale
    out = values.to(dtype, memory_format=torch.contiguous_format)
    return (out if encoding.zero_point is None else out.sub_(encoding.zero_point)).mul_(scale)


@frozen(eq=False, kw_only=True)
class EncodedCache(KVCache):
    """A cache in a `CacheFormat`. An entry is written whole, as the device would copy a strided cache to update it."""

    format: CacheFormat
    """The sizes and encodings."""
    stored: NpuCache
    """The entries, as int8."""
    antiquant: dict[str, Any] | None
    """The arguments with which fused attention restores the entries as it reads them, if it can."""

    @property
    def heads(self) -> int:
        """The number of KV heads."""
        return self.stored.heads

    @property
    def block_size(self) -> int:
        """The number of tokens in a block."""
        return self.stored.block_size

    @property
    def key_size(self) -> int:
        """The size of one head's key, with its rope part."""
        site = self.format.site
        return site.key_size + site.value_size * site.is_latent

    @property
    def value_size(self) -> int:
        """The size of one head's value."""
        return self.format.site.value_size

    @property
    def dtype(self) -> torch.dtype:
        """The model's type."""
        return self.format.site.dtype

    @property
    def _key_entries(self) -> Tensor:
        return self.stored.keys if self.stored.rope is None else self.stored.rope

    def _decode_keys(self, entries: Tensor) -> Tensor:
        return _decode(entries, self.format.keys, self.format.site.key_size, self.dtype)

    def _decode_values(self, entries: Tensor) -> Tensor:
        return _decode(entries, self.format.values, self.value_size, self.dtype)

    def gather(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """See `KVCache.gather`."""
        site, places = self.format.site, tuple(torch.broadcast_tensors(blocks * self.stored.stride, offsets))
        values = self._decode_values(self.stored.values[places])
        if not site.key_size:
            return values, values
        keys = self._decode_keys(self._key_entries[places])
        return torch.cat([values, keys], dim=-1) if site.is_latent else keys, values

    def scatter(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """See `KVCache.scatter`."""
        self.write(blocks * self.stored.stride * self.block_size + offsets, keys, values)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """Rounds and stores tokens, in slots that are numbered as `stored.slots` returns them."""
        if values is None:
            values, keys = keys.tensor_split([self.value_size], dim=2)
        parts = [_encode(values, self.format.values, self.stored.value_size)]
        if self.format.site.key_size:
            parts.append(_encode(keys, self.format.keys, self._key_entries.shape[3]))
        if self.format.site.is_latent:
            self.stored.write(slots, torch.cat(parts, dim=2), None)
        else:
            self.stored.write(slots, parts[1], parts[0])

    def widened(self, blocks: Tensor) -> NpuCache:
        """A temporary cache in the model's type, whose block `i` is a copy of this one's `blocks[i]`."""
        site, blocks = self.format.site, self.stored.table(blocks)
        values = self._decode_values(self.stored.values.index_select(0, blocks))
        keys = self._decode_keys(self._key_entries.index_select(0, blocks)) if site.key_size else None
        return NpuCache(values, values, keys) if site.is_latent or keys is None else NpuCache(keys, values)


def _antiquant(format: CacheFormat, stored: NpuCache) -> dict[str, Any] | None:
    """Fused attention takes a scale for each channel. Scales by token would have to lie outside the pages."""
    site, parts = format.site, {"key": format.keys, "value": format.values}
    if site.is_latent or not stored.value_size == site.key_size == site.value_size:
        return None
    arguments, has_offsets = {}, any(part.zero_point is not None for part in parts.values())
    for name, part in parts.items():
        if part.scale is None:
            return None
        arguments[f"{name}_antiquant_scale"] = part.scale
        if has_offsets:  # the operator adds its offsets, and takes both or neither
            zero_point = torch.zeros_like(part.scale) if part.zero_point is None else part.zero_point
            arguments[f"{name}_antiquant_offset"] = -zero_point
    return {name: tensor.to(site.dtype)[None, :, None].contiguous() for name, tensor in arguments.items()}


def lay_out(pages: Tensor, format: CacheFormat, rope_pages: Tensor | None) -> EncodedCache:
    """Views the memory of uint8 `pages` in Ascend's layout."""
    if format.site.is_latent and format.site.key_size and rope_pages is None:
        raise Refusal("the npu backend cannot keep an 8-bit latent cache beside recurrent layers")
    width = pages.shape[3] if format.site.is_latent else pages.shape[3] // 2
    rope = None if rope_pages is None else rope_pages.view(torch.int8)
    stored = caches.lay_out(pages.view(torch.int8), width, width, rope, nz=False)
    return EncodedCache(stored.keys, stored.values, format=format, stored=stored, antiquant=_antiquant(format, stored))
