"""A small model runner for vLLM whose decisions are plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner_core.bridge.arguments import engine_args
    from runner_core.bridge.worker import Worker

__all__ = ["Worker", "engine_args"]

WORKER = "runner_core.Worker"
SCHEDULER = "runner_core.bridge.scheduler.make_scheduler"
_HOMES = {"Worker": "runner_core.bridge.worker", "engine_args": "runner_core.bridge.arguments"}


def __getattr__(name: str) -> Any:
    """Imports on first use, since vLLM is slow to import and most of this package runs without it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
