"""Calling into the `vllm_adapter` modules of plugins and backends."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from runner_core.blame import blamed
from runner_core.selection import Selection


def from_adapter(name: str, component: Any, attribute: str) -> Any:
    """What the adapter of the plugin called `name` defines as `attribute`, or None."""
    if component.vllm_adapter is None:
        return None
    return getattr(blamed(name, "its vllm_adapter", import_module, component.vllm_adapter), attribute, None)


def adapter_function(name: str, component: Any, function: str) -> Callable[..., Any] | None:
    """The same for a function, whose errors will name the plugin."""
    found = from_adapter(name, component, function)
    return found and partial(blamed, name, function, found)


def call_adapters(selection: Selection, function: str, **arguments: Any) -> None:
    """Calls this function in each adapter that has it, the backend's first."""
    for name, component in {selection.backend_name: selection.backend, **selection.plugins}.items():
        if found := adapter_function(name, component, function):
            found(backend=selection.backend, plugin=component, **arguments)
