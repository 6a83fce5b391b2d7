"""A device's runtime: its memory, its graphs, and copies to and from it. It is all that a backend must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.lengths import Lengths
from runner_strategies.pending import Pending
from runner_strategies.ranks import Group, Transport


class DeviceGraph(Protocol):
    """Launches that were recorded with their addresses and by-value arguments."""

    @property
    def callbacks(self) -> int:
        """The number of nodes that run Python when replayed."""

    def replay(self) -> None:
        """Runs the launches again, on the same memory."""


class GraphPool(Protocol):
    """Memory shared by graphs that never run at the same time."""

    @property
    def size(self) -> int:
        """Bytes in use at the peak."""

    def record(self) -> AbstractContextManager[DeviceGraph]:
        """Records the work of a `with` block without doing it. Tensors that are made there come from this pool."""

    def weak(self, tensor: Tensor | None) -> Tensor | None:
        """A view of the same memory that does not stop later captures from reusing it."""


@frozen
class DeviceMemory:
    """A device's memory, in bytes."""

    total: int
    """All that this rank could have."""
    free: int
    """What it can still allocate."""
    modest_kv: int | None = None
    """The default size of the KV cache, on a device that other programs share. None takes most of what is free."""


class Runtime(ABC):
    """The part of a `Backend` that manages the device."""

    device: torch.device
    """Where its tensors are."""
    reads_on_host: ClassVar[bool] = False
    """Whether a function that is given to `launch` may read tensors' values in Python, even in a graph.

    If not, the portable defaults keep to static shapes.
    """
    shares_host_memory: ClassVar[bool] = False
    """Whether NumPy and the device may use each other's memory at any time. The runner then skips some copies."""
    can_release: ClassVar[bool] = False
    """Whether it has `release`, which sleep mode needs."""

    @abstractmethod
    def memory(self) -> DeviceMemory:
        """The device's memory at this moment."""

    @abstractmethod
    def graph_pool(self) -> GraphPool:
        """A new pool, in which one model's graphs are captured."""

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Long-lived zeroed bytes, as int8."""

    @abstractmethod
    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """The array on the device, without waiting. The caller must not change the array afterwards."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The returned function waits for the copy, and returns it."""

    def release(self, tensor: Tensor) -> None:
        """Gives a contiguous tensor's memory back to the system. It keeps its address, and may be written again."""
        raise NotImplementedError

    def share_machine(self, ranks: int) -> None:  # noqa: B027
        """Tells the backend how many ranks run on this machine, before anything is allocated."""

    def connect(self, group: Group, timeout_seconds: float) -> Transport | None:
        """Its own collectives for this group, or None to leave them to torch. All the group's ranks call it together.

        A collective must raise an error if a rank has ended, or does not answer within the timeout.
        """
        return None

    def start_beside(self, function: Callable[..., Tensor], *arguments: Tensor) -> Pending[Tensor]:
        """Starts `function(*arguments)` beside the work that follows, which must not change the arguments.

        An accelerator queues it on a second stream, so it must call no collective. Elsewhere it is deferred. In a
        graph, wait for it within the same piece.
        """
        return Pending(partial(function, *arguments), is_deferred=True)

    def versions(self) -> dict[str, str]:
        """The device's model and the versions of its software, by name, for the report of `runner-core check`."""
        return {}

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor for an operation's result."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_logits(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """`empty` for logits, which are large and have another size in each step."""
        return self.empty(*shape, dtype=dtype)

    def launch(self, function: Callable[..., object], *arguments: Any) -> None:
        """Runs plain torch that writes its results into its arguments. A host backend records it as one graph node.

        Pass tensors as arguments, alone or in attrs records. A closure would keep a graph's memory from being reused.
        """
        function(*arguments)

    def as_in_graphs(self) -> AbstractContextManager[None]:
        """Inside this block, eager plain torch gives the same bits as in a graph.

        A backend overrides it if its graphs replace torch's operations with its own kernels.
        """
        return nullcontext()

    def lengths_for_launch(self, lengths: Lengths) -> Tensor:
        """The tensor from which an attention launch reads these lengths."""
        return lengths.device
