"""Calling into the `vllm_adapter` modules of plugins and backends."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from runner_core.blame import blamed


def from_adapter(name: str, component: Any, attribute: str) -> Any:
    """What the adapter of the plugin called `name` defines as `attribute`, or None."""
    if component.vllm_adapter is None:
        return None
    return getattr(blamed(name, "its vllm_adapter", import_module, component.vllm_adapter), attribute, None)


def adapter_function(name: str, component: Any, function: str) -> Callable[..., Any] | None:
    """The same for a function, whose errors will name the plugin."""
    found = from_adapter(name, component, function)
    return found and partial(blamed, name, function, found)
