"""KV caches in 8 bits: how a layer's entries are stored, and the cache that reads and writes them."""

from collections.abc import Mapping

import torch
from attrs import field, frozen
from torch import Tensor

from runner_strategies.operands import KVCache
from runner_strategies.rounding import SMALLEST_SCALE

SCALE_BYTES = 4
ALIGNMENT = 4  # bytes, of each part of an entry


@frozen(eq=False)
class CacheEncoding:
    """How one part of a cache's entries is stored. A stored value stands for `(value - zero_point) * scale`."""

    dtype: torch.dtype
    """`torch.int8` or `torch.float8_e4m3fn`; or the model's type, for a part that is stored as it is."""
    scale: Tensor | None = None
    """[heads, size] in float32, the same for all tokens. Without it, 8-bit values get a scale by token and head."""
    zero_point: Tensor | None = None
    """Like `scale`, and only with one."""

    @property
    def by_token(self) -> bool:
        """Whether the cache holds a float32 scale for each token and head: the largest magnitude over the type's."""
        return self.dtype.itemsize == 1 and self.scale is None

    def value_bytes(self, size: int) -> int:
        """What `size` values take in an entry, with their padding and without their scale."""
        return -(-size * self.dtype.itemsize // ALIGNMENT) * ALIGNMENT

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """[..., heads, size] -> the values to store, and their [..., heads] scales if it is `by_token`."""
        if self.dtype.itemsize > 1:
            return x.to(self.dtype), None
        limits = torch.finfo(self.dtype) if self.dtype.is_floating_point else torch.iinfo(self.dtype)
        x, scale = x.float(), self.scale
        if scale is None:
            scale = (x.abs().amax(-1, keepdim=True) / limits.max).clamp(min=SMALLEST_SCALE)
        scaled = (x / scale if self.zero_point is None else x / scale + self.zero_point).clamp(limits.min, limits.max)
        values = (scaled if self.dtype.is_floating_point else scaled.round()).to(self.dtype)
        return values, scale[..., 0] if self.by_token else None

    def decode(self, values: Tensor, token_scales: Tensor | None) -> Tensor:
        """The inverse of `encode`, in float32."""
        x = values.float() if self.zero_point is None else values.float() - self.zero_point
        scale = self.scale if token_scales is None else token_scales[..., None]
        return x if scale is None else x * scale


@frozen(eq=False, kw_only=True)
class CacheSite:
    """A layer's cache on this rank, as the `cache_format` hook sees it. Its entries have two parts."""

    name: str
    """The name of the cache."""
    dtype: torch.dtype
    """The model's type."""
    asked: str
    """What `--kv-cache-dtype` asks of this layer, such as `auto` or `fp8`."""
    heads: range
    """Which of the layer's KV heads this rank holds."""
    all_heads: int
    """How many KV heads the layer has on all ranks."""
    key_size: int
    """The size of the keys' part. In a latent cache that is the rope key, and in an indexer's it is 0."""
    value_size: int
    """The size of the values' part. In a latent cache that is the latent, and in an indexer's it is the index key."""
    is_latent: bool = False
    """Whether a key is the values' part followed by the keys' part. That holds for an indexer too."""
    tensors: Mapping[str, Tensor] = field(factory=dict)
    """The format's side tensors for the attention module, by their names within it, such as `k_scale`."""


@frozen(eq=False)
class CacheFormat:
    """How a layer's cache is stored, if not in the model's type."""

    site: CacheSite
    """The sizes of the two parts."""
    keys: CacheEncoding
    """Of the keys' part."""
    values: CacheEncoding
    """Of the values' part."""

    @property
    def key_bytes(self) -> int:
        """What the keys' part of one head takes for a token, with its scale."""
        if not self.site.key_size:
            return 0
        return self.keys.value_bytes(self.site.key_size) + SCALE_BYTES * self.keys.by_token

    @property
    def value_bytes(self) -> int:
        """The same for the values' part."""
        return self.values.value_bytes(self.site.value_size) + SCALE_BYTES * self.values.by_token


@frozen(eq=False)
class CachePart:
    """The keys' part or the values' part of a `QuantizedCache`. Its tensors may have any strides."""

    encoding: CacheEncoding
    """What the stored values mean."""
    data: Tensor
    """[blocks, heads, block size, size], in the encoding's type."""
    token_scales: Tensor | None
    """[blocks, heads, block size] in float32, if the encoding is `by_token`."""

    @classmethod
    def within(cls, entries: Tensor, encoding: CacheEncoding, size: int) -> "CachePart":
        """Lays it out in uint8 [blocks, heads, block size, bytes]: each token's values, and then its scale."""
        end = encoding.value_bytes(size)
        scales = entries[..., end : end + SCALE_BYTES].view(torch.float32)[..., 0] if encoding.by_token else None
        return cls(encoding, entries[..., :end].view(encoding.dtype)[..., :size], scales)

    def _indexable(self) -> Tensor:
        """Not every device can index FP8."""
        return self.data.view(torch.int8) if self.data.itemsize == 1 else self.data

    def read(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        """[...] -> [..., heads, size] in float32."""
        scales = None if self.token_scales is None else self.token_scales[blocks, :, offsets]
        return self.encoding.decode(self._indexable()[blocks, :, offsets].view(self.data.dtype), scales)

    def write(self, blocks: Tensor, offsets: Tensor, x: Tensor) -> None:
        """Rounds and stores [T, heads, size]."""
        (values, scales), data = self.encoding.encode(x), self._indexable()
        data[blocks, :, offsets] = values.view(data.dtype)
        if self.token_scales is not None and scales is not None:
            self.token_scales[blocks, :, offsets] = scales


@frozen(eq=False, kw_only=True)
class QuantizedCache(KVCache):
    """A cache in a `CacheFormat`. `keys` and `values` hold stored values, which mean nothing without their parts."""

    format: CacheFormat
    """The sizes and encodings."""
    key_part: CachePart | None
    """None in an indexer's cache."""
    value_part: CachePart
    """In a latent cache, this is also the leading part of each key."""

    @classmethod
    def within(cls, format: CacheFormat, pages: Tensor, key_pages: Tensor | None = None) -> "QuantizedCache":
        """Lays it out in uint8 [blocks, heads, block size, bytes]: the values' part, and then the keys' part.

        With `key_pages`, the keys' part lies there instead.
        """
        site = format.site
        key_entries = pages[..., format.value_bytes :] if key_pages is None else key_pages
        values = CachePart.within(pages, format.values, site.value_size)
        keys = CachePart.within(key_entries, format.keys, site.key_size) if site.key_size else None
        return cls((keys or values).data, values.data, format=format, key_part=keys, value_part=values)

    @property
    def key_size(self) -> int:
        """The size of one head's key."""
        site = self.format.site
        return site.key_size + (site.value_size if site.is_latent else 0)

    @property
    def dtype(self) -> torch.dtype:
        """The model's type."""
        return self.format.site.dtype

    def gather(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """See `KVCache.gather`."""
        values = self.value_part.read(blocks, offsets).to(self.dtype)
        if self.key_part is None:
            return values, values
        keys = self.key_part.read(blocks, offsets).to(self.dtype)
        return (torch.cat([values, keys], dim=-1) if self.format.site.is_latent else keys), values

    def scatter(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """See `KVCache.scatter`."""
        if values is None:
            values, keys = keys.tensor_split([self.value_size], dim=-1)
        self.value_part.write(blocks, offsets, values)
        if self.key_part is not None:
            self.key_part.write(blocks, offsets, keys)
