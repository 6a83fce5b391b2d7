"""Host memory and host graphs."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_backends.host.memory import host_memory
from runner_graph import HostGraphPool, call_on_host, unrecorded, update_tasks
from runner_graph.arena import Arena
from runner_graph.host import recording
from runner_graph.pages import (
    LARGEST_REUSED,
    map_pages,
    prefer_huge_pages,
    release_freed_memory,
    release_pages,
    reuse_freed_memory,
)
from runner_strategies import Backend, DeviceMemory, GraphPool, Lengths

LARGE = 1 << 20  # bytes


class HostBackend(Backend):
    """A complete backend for the host's processor, without kernels. A subclass only adds those that it has."""

    device = torch.device("cpu")
    reads_on_host: ClassVar[bool] = True
    can_release: ClassVar[bool] = True
    _ranks_on_machine = 1

    def share_machine(self, ranks: int) -> None:
        """Each rank plans with an equal share of the machine's memory."""
        self._ranks_on_machine = ranks
        reuse_freed_memory()

    def memory(self) -> DeviceMemory:
        """The least that the machine, the process's cgroups and its ulimits allow."""
        return host_memory(self._ranks_on_machine)

    def graph_pool(self) -> GraphPool:
        """A pool without a linker. A backend with native launches makes a `HostGraphPool` with its own."""
        return HostGraphPool()

    def allocate(self, size: int) -> Tensor:
        """Fresh pages, which take no memory until they are touched."""
        return torch.frombuffer(map_pages(size), dtype=torch.int8)

    def release(self, tensor: Tensor) -> None:
        """The pages go back to the system, and their mapping stays."""
        release_pages(tensor)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """The array's own memory, without a copy."""
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """The tensor itself, without a copy."""
        return lambda: tensor

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """malloc maps a very large tensor afresh each time, so that gets huge pages, which fault less often."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.nbytes >= LARGEST_REUSED:
            prefer_huge_pages(tensor)
        return tensor

    def empty_logits(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Logits have an arena of their own. In malloc's heap, each would leave a hole too small for the next."""
        if recording() or not LARGE <= prod(shape) * dtype.itemsize < LARGEST_REUSED:
            return self.empty(*shape, dtype=dtype)
        return self._logits_arena.empty_like(torch.empty(shape, dtype=dtype, device="meta"))

    def empty_weight(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory for `pack` to fill: aligned, and on huge pages."""
        like = torch.empty(shape, dtype=dtype, device="meta")
        if like.nbytes >= LARGE:  # malloc still holds the originals of the weights that were packed before
            release_freed_memory()
        return self._weights_arena.empty_like(like)

    def launch(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls the function now, or records it as one callback node."""
        call_on_host(function, *arguments)

    def lengths_for_launch(self, lengths: Lengths) -> Tensor:
        """Under `host_params`, a launch owns a frozen copy, which an update task refreshes. That mimics Ascend."""
        tasks = update_tasks()
        if tasks is None:
            return lengths.device
        with unrecorded():
            frozen = np.array(lengths.on_host())
            tasks.append(lambda: np.copyto(frozen, lengths.on_host()))
            return torch.from_numpy(frozen)

    @cached_property
    def _weights_arena(self) -> Arena:
        return Arena()

    @cached_property
    def _logits_arena(self) -> Arena:
        return Arena()
