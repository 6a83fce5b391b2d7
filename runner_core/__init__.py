"""A small model runner for vLLM whose decisions are plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner_core.bridge.class_paths import SCHEDULER as SCHEDULER
from runner_core.bridge.class_paths import WORKER as WORKER

if TYPE_CHECKING:
    from runner_core.bridge.config.arguments import engine_args
    from runner_core.bridge.worker import Worker
    from runner_core.conformance import check

__all__ = ["Worker", "check", "engine_args"]

_IN_THE_BRIDGE = {"Worker": "worker", "engine_args": "config.arguments"}


def __getattr__(name: str) -> Any:
    """Imports on first use, since vLLM is slow to import and most of this package runs without it."""
    if name == "check":
        return import_module("runner_core.conformance").check
    if name not in _IN_THE_BRIDGE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("runner_core.versions").import_bridge(_IN_THE_BRIDGE[name]), name)
