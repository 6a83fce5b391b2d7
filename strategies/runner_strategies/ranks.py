"""How an engine is spread over processes."""

from typing import Literal

from attrs import frozen
from torch.distributed import ProcessGroup

ContextAxis = Literal["prefill_context", "decode_context"]


@frozen(kw_only=True)
class Layout:
    """The number of ranks along each of vLLM's axes. Decode context reuses tensor and prefill-context ranks."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1  # replicas that share experts, and so step together
    prefill_context: int = 1
    decode_context: int = 1


@frozen(eq=False)
class Group:
    """The ranks along one axis. `runner_graph` has the collectives."""

    rank: int = 0
    size: int = 1
    device: ProcessGroup | None = None
    host: ProcessGroup | None = None

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1


@frozen(eq=False, kw_only=True)
class Ranks:
    """This process's groups."""

    tensor: Group = Group()
    pipeline: Group = Group()
    data: Group = Group()
    prefill_context: Group = Group()
    decode_context: Group = Group()  # ordered by prefill-context rank, then by tensor rank
    experts: Group = Group()  # data x prefill context x tensor
