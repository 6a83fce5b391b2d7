"""What every plugin declares about itself."""

from typing import Any, ClassVar

from runner_strategies.backend import Backend
from runner_strategies.component import Component
from runner_strategies.engine import EngineTraits
from runner_strategies.ranks import ContextAxis, Ranks


class Plugin(Component):
    """Hook implementations for one behaviour. The constructor raises `Refusal` for what it cannot do."""

    host_params: ClassVar[bool] = False  # graph updates only: capture launches with host-side lengths
    axis: ClassVar[ContextAxis | None] = None  # context parallelism only: the flag that it serves
    ranks = Ranks()  # set by the runner once the process groups exist, before the model loads

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options)
        self.engine = engine
        self.backend = backend

    def scratch_bytes(self) -> int:
        """Memory it will take beyond the model's pass over a full batch; the KV cache gets what is left."""
        return 0

    def stats(self) -> dict[str, int]:
        """Figures for `runner_stats`."""
        return {}
