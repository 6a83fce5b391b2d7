"""Host memory that stays where it is, handed out as tensors and taken back when they die."""

import weakref
from bisect import insort

import numpy as np
import torch
from torch import Tensor

from runner_graph.pages import map_pages

ALIGNMENT = 64
CHUNK_BYTES = 64 << 20


class _Chunk:
    def __init__(self, size: int) -> None:
        self.pages = map_pages(size)
        self.bytes = torch.frombuffer(self.pages, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.peak = 0
        self._taken: list[tuple[int, int]] = []
        self._returned: list[tuple[int, int]] = []

    def take(self, size: int) -> Tensor | None:
        while self._returned:  # the collector may return a block at any time, so it only leaves a note
            self._taken.remove(self._returned.pop())
        start = 0
        for begin, end in self._taken:
            if begin - start >= size:
                break
            start = end
        if start + size > len(self.pages):
            return None
        insort(self._taken, (start, start + size))
        self.peak = max(self.peak, start + size)
        owner = np.frombuffer(self.pages, dtype=np.uint8, count=size, offset=start)
        weakref.finalize(owner, self._returned.append, (start, start + size)).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)


class Arena:
    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []

    @property
    def size(self) -> int:
        return sum(chunk.peak for chunk in self._chunks)

    def empty_like(self, like: Tensor) -> Tensor:
        """Memory for a tensor's shape, strides and type; `like` may be on the meta device."""
        if like.numel() == 0:
            return torch.empty(like.shape, dtype=like.dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        size = -(-span * like.element_size() // ALIGNMENT) * ALIGNMENT
        return self._take(size).view(like.dtype).as_strided(like.shape, like.stride())

    def _take(self, size: int) -> Tensor:
        for chunk in self._chunks:
            if (block := chunk.take(size)) is not None:
                return block
        self._chunks.append(_Chunk(max(size, CHUNK_BYTES)))
        return self._take(size)

    def _chunk_of(self, tensor: Tensor) -> _Chunk | None:
        address = tensor.data_ptr()
        return next((chunk for chunk in self._chunks if 0 <= address - chunk.address < len(chunk.pages)), None)

    def holds(self, tensor: Tensor) -> bool:
        return self._chunk_of(tensor) is not None

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        """The same memory without the claim on it. A tensor from elsewhere is returned as it is."""
        if tensor is None or (chunk := self._chunk_of(tensor)) is None:
            return tensor
        offset = (tensor.data_ptr() - chunk.address) // tensor.element_size()
        return chunk.bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
