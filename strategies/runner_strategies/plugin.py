"""What every plugin declares about itself."""

from typing import Any, ClassVar

from runner_strategies.backend import Backend
from runner_strategies.component import Component
from runner_strategies.engine import EngineTraits
from runner_strategies.ranks import ContextAxis, Ranks


class Plugin(Component):
    """The hook implementations for one behaviour. The constructor raises `Refusal` for what it cannot do."""

    host_params: ClassVar[bool] = False
    """For a graph update: whether launches are captured with lengths from the host."""
    axis: ClassVar[ContextAxis | None] = None
    """For context parallelism: which of vLLM's two flags it serves."""
    engine: EngineTraits
    """The model, the limits of a step, and the parallel layout."""
    backend: Backend
    """The device and its operations."""
    ranks: Ranks = Ranks()
    """This process's groups. The runner sets them after the constructor and before the model loads."""
    failed_requests: dict[str, str]
    """Where `fail_request` leaves its causes. The runner sets it after the constructor."""

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options)
        self.engine = engine
        self.backend = backend

    def fail_request(self, request_id: str, cause: str) -> None:
        """Ends one request with this error once the present step is over, and takes its blocks out of the prefix cache.

        The step still computes it. The call counts on the rank that answers the engine: the last stage's first.
        """
        self.failed_requests.setdefault(request_id, cause)

    def scratch_bytes(self) -> int:
        """The memory it will take beyond the model's pass over a full batch. The KV cache gets what is left."""
        return 0

    def stats(self) -> dict[str, int]:
        """Figures for `runner_stats` and `/metrics`, by name."""
        return {}
