"""How an engine is spread over processes."""

from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

from attrs import frozen
from torch import Tensor
from torch.distributed import ProcessGroup, all_gather_object

_Value = TypeVar("_Value")

ContextAxis = Literal["prefill_context", "decode_context"]
"""The two kinds of context parallelism. Each names a field of `Layout` and of `Ranks`."""


@frozen(kw_only=True)
class Layout:
    """The number of ranks along each of vLLM's axes of parallelism."""

    tensor: int = 1
    """`--tensor-parallel-size`: ranks that each hold a slice of every layer."""
    pipeline: int = 1
    """`--pipeline-parallel-size`: stages that each hold some of the layers."""
    data: int = 1
    """The number of data-parallel replicas that share experts. They must run every pass together."""
    prefill_context: int = 1
    """`--prefill-context-parallel-size`: ranks that each compute a part of a batch's tokens."""
    decode_context: int = 1
    """`--decode-context-parallel-size`: ranks that each store a part of the KV cache.

    This axis adds no processes. It reuses the tensor and prefill-context ranks.
    """


class Communicator(Protocol):
    """A device's own collectives, which its graphs can record. They have the form of vLLM's."""

    def all_reduce(self, input_: Tensor) -> Tensor:
        """The sum of every rank's tensor."""

    def all_gather(self, input_: Tensor, dim: int) -> Tensor:
        """Every rank's tensor, joined along `dim`."""

    def reduce_scatter(self, input_: Tensor, dim: int) -> Tensor:
        """This rank's part, along `dim`, of the sum of every rank's tensor."""


class Transport(Protocol):
    """A backend's own way to move tensors between the ranks of one group. Its graphs can record it."""

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to the others so far."""

    def exchange(
        self, out: Tensor, x: Tensor, *, summed: bool = False, counts: tuple[Tensor, Tensor] | None = None
    ) -> Callable[[], None]:
        """Starts a collective on contiguous tensors, and returns the function that waits for it.

        `x` is [1, ...] to send the same to every rank, or [ranks, ...] to send each a part. `out` is [ranks, ...] and
        gets what each rank sent here. With `summed`, it is [1, ...] and gets their sum, and it may be `x`.

        With `counts`, both are [ranks, rows, ...], and only each part's first rows travel. It says how many go to each
        rank and how many come from each, in int64. The second may be the `out` of an exchange that was started earlier.
        """


@frozen(eq=False)
class Group:
    """The ranks along one axis, including this process. Pass it to the collectives in `runner_graph`."""

    rank: int = 0
    """This process's index in the group, from 0."""
    size: int = 1
    """The number of ranks in the group."""
    device: ProcessGroup | None = None
    """torch's process group for tensors on the device. It may be None if `size` is 1."""
    host: ProcessGroup | None = None
    """torch's process group for tensors on the host. It may be None if `size` is 1."""
    communicator: Communicator | None = None
    """On CUDA, vLLM's communicator. The collectives in `runner_graph` prefer it to `device`."""
    transport: Transport | None = None
    """What `Backend.connect` gave for this group. The collectives prefer it to all else."""

    @property
    def is_last(self) -> bool:
        """Whether this process is the group's last rank."""
        return self.rank == self.size - 1

    def gather_objects(self, own: _Value) -> list[_Value]:
        """One Python object from each rank, in rank order. All of them call it together, and never in a graph."""
        values = [own] * self.size
        if self.size > 1:
            all_gather_object(values, own, self.host)
        return values


@frozen(eq=False, kw_only=True)
class Ranks:
    """This process's group along each axis. An axis that is not in use has a group of size 1."""

    tensor: Group = Group()
    """The ranks that hold the slices of the same layers."""
    pipeline: Group = Group()
    """The pipeline stages, from the first layers to the last."""
    data: Group = Group()
    """The data-parallel replicas that share experts."""
    prefill_context: Group = Group()
    """The ranks that divide a batch's tokens between them."""
    decode_context: Group = Group()
    """The ranks that divide the KV cache between them, ordered by prefill-context rank and then by tensor rank."""
    experts: Group = Group()
    """All data, prefill-context and tensor ranks of this pipeline stage. Experts are spread over them."""

    def first_problem(self, own: str | None) -> str | None:
        """The first problem that any rank of this replica reports. All of them call it together, and get one answer."""
        for group in (self.tensor, self.prefill_context, self.pipeline):
            own = next(filter(None, group.gather_objects(own)), None)
        return own
