"""What plugins and backends have in common."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from attrs import frozen

from runner_strategies.engine import ModelTraits

CONTRACT = 1  # the version of the hooks and records; it rises only when a plugin would have to change

Role = Literal[
    "backend", "classify", "attention", "context_parallel", "dispatch", "proposer", "graph_update", "format", "feature"
]


@frozen
class NoOptions:
    """The `Options` of a component that has none."""


class Component:
    """Anything that a profile can name. Its entry point gives the name."""

    role: ClassVar[Role]
    """Which key of the profile may name it. Use `feature` for anything that has no role of its own."""
    contract: ClassVar[int] = 1
    """The version of the plugin contract that it was written for."""
    Options: ClassVar[type[Any]] = NoOptions
    """An attrs class: the schema of its `[plugins.NAME]` table."""
    vllm_adapter: ClassVar[str | None] = None
    """The name of a module with its code that touches vLLM. `VllmAdapter` lists what the module may define."""
    options: Any
    """An instance of `Options`, filled from the profile."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def supports(cls, feature: str) -> bool:
        """Whether it implements something that runner-core would otherwise refuse, such as `lora`.

        vLLM's front end asks this before any plugin is constructed, which is why it is a class method.
        """
        return False

    @classmethod
    def toy_options(cls, model: ModelTraits, folder: Path) -> dict[str, Any]:
        """Options under which the conformance kit runs it on the toy `model`. It may write weights into `folder`."""
        return {}
