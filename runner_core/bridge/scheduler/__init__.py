"""Our additions to vLLM's scheduler."""

from importlib import import_module
from typing import Any


def make_scheduler(*arguments: Any, **keywords: Any) -> Any:
    """The scheduler of prefill and decode servers. It is imported late, as vLLM's scheduler is slow to import."""
    return import_module("runner_core.bridge.scheduler.handback").make_scheduler(*arguments, **keywords)
