"""What plugins and backends have in common."""

from typing import Any, ClassVar, Literal

from attrs import frozen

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
