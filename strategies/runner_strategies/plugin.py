"""What every plugin declares about itself."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from attrs import frozen

from runner_strategies.engine import EngineTraits
from runner_strategies.ranks import ContextAxis, Ranks

if TYPE_CHECKING:
    from runner_strategies.backend import Backend

CONTRACT = 1  # the version of the hooks and records; it rises only when a plugin would have to change

Role = Literal["backend", "classify", "attention", "context_parallel", "proposer", "graph_update"]


@frozen
class NoOptions:
    pass


class Component:
    """Anything that a profile can name. Its entry point in `runner_core.plugins` gives the name."""

    role: ClassVar[Role]
    contract: ClassVar[int] = 1  # the version that it was written for; one that does not say is from the first
    Options: ClassVar[type[Any]] = NoOptions  # an attrs class, and the schema of [plugins.NAME]
    vllm_adapter: ClassVar[str | None] = None  # a module that only the worker imports

    def __init__(self, options: Any) -> None:
        self.options = options


class Plugin(Component):
    """Hook implementations for one behaviour. The constructor raises `Refusal` for what it cannot do."""

    host_params: ClassVar[bool] = False  # graph updates only: capture launches with host-side lengths
    axis: ClassVar[ContextAxis | None] = None  # context parallelism only: the flag that it serves
    ranks = Ranks()  # set by the runner once the process groups exist, before the model loads

    def __init__(self, options: Any, engine: EngineTraits, backend: "Backend") -> None:
        super().__init__(options)
        self.engine = engine
        self.backend = backend

    def scratch_bytes(self) -> int:
        """Memory it will take beyond the model's pass over a full batch; the KV cache gets what is left."""
        return 0

    def stats(self) -> dict[str, int]:
        """Figures for `runner_stats`."""
        return {}
