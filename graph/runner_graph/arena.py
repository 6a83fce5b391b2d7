"""An allocator for host memory at fixed addresses. A block is free again once its tensors are collected."""

import weakref
from bisect import insort

import numpy as np
import torch
from torch import Tensor

from runner_graph.pages import map_pages

ALIGNMENT = 64
CHUNK_BYTES = 64 << 20


class _Chunk:
    """One mapping of pages, divided into blocks. A block is a (start, end) pair of byte offsets."""

    def __init__(self, size: int) -> None:
        self.pages = map_pages(size)
        self.bytes = torch.frombuffer(self.pages, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.peak = 0
        self._in_use: list[tuple[int, int]] = []
        self._freed: list[tuple[int, int]] = []

    def allocate(self, size: int) -> Tensor | None:
        """Returns `size` bytes from the first gap that is large enough, or None if there is none."""
        # The garbage collector may run in the middle of this method. So a finalizer only appends to `_freed`, and
        # `_in_use` is changed here alone.
        while self._freed:
            self._in_use.remove(self._freed.pop())
        start = 0
        for begin, end in self._in_use:
            if begin - start >= size:
                break
            start = end
        if start + size > len(self.pages):
            return None
        insort(self._in_use, (start, start + size))
        self.peak = max(self.peak, start + size)
        owner = np.frombuffer(self.pages, dtype=np.uint8, count=size, offset=start)
        weakref.finalize(owner, self._freed.append, (start, start + size)).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)


class Arena:
    """Allocates host tensors from large chunks that stay mapped, so a graph can keep their addresses."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []

    @property
    def size(self) -> int:
        """The bytes in use at the peak, summed over the chunks."""
        return sum(chunk.peak for chunk in self._chunks)

    def empty_like(self, like: Tensor) -> Tensor:
        """Returns an uninitialised tensor with the shape, strides and dtype of `like`, which may be a meta tensor."""
        if like.numel() == 0:
            return torch.empty(like.shape, dtype=like.dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        size = -(-span * like.element_size() // ALIGNMENT) * ALIGNMENT
        return self._allocate(size).view(like.dtype).as_strided(like.shape, like.stride())

    def _allocate(self, size: int) -> Tensor:
        for chunk in self._chunks:
            if (block := chunk.allocate(size)) is not None:
                return block
        self._chunks.append(_Chunk(max(size, CHUNK_BYTES)))
        return self._allocate(size)

    def _chunk_of(self, tensor: Tensor) -> _Chunk | None:
        address = tensor.data_ptr()
        return next((chunk for chunk in self._chunks if 0 <= address - chunk.address < len(chunk.pages)), None)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory belongs to this arena."""
        return self._chunk_of(tensor) is not None

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        """Returns a view of the same memory that does not keep it allocated.

        A tensor from outside the arena is returned unchanged.
        """
        if tensor is None or (chunk := self._chunk_of(tensor)) is None:
            return tensor
        offset = (tensor.data_ptr() - chunk.address) // tensor.element_size()
        return chunk.bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
