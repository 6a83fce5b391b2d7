"""Pages of the KV cache in host memory, copied with the backend's own uploads and downloads."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from runner_strategies import Backend, Ints


class PageStore:
    """Room for `capacity` pages of a device's int8 [blocks, bytes] tensor. It takes memory as it fills."""

    def __init__(self, backend: Backend, pages: Tensor, capacity: int) -> None:
        self._backend = backend
        self._pages = pages
        self._stored = np.empty((capacity, pages.shape[1]), dtype=np.int8)

    def blocks_at(self, addresses: Ints) -> Ints:
        return (addresses - self._pages.data_ptr()) // self._pages.stride(0)

    def save(self, blocks: Ints, places: Ints) -> Callable[[], None]:
        """Queues the copy, so later work may overwrite the blocks. The returned function completes it."""
        download = self._backend.download(self._pages.index_select(0, self._backend.upload(blocks)))

        def complete() -> None:
            self._stored[places] = download().numpy()

        return complete

    def load(self, blocks: Ints, places: Ints) -> None:
        """Queues the copy, so later work finds the blocks filled."""
        self._pages.index_copy_(0, self._backend.upload(blocks), self._backend.upload(self._stored[places]))
