"""Installed plugins, by name. Only those that are asked for are imported."""

import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import attrs

from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical, structure, unknown
from runner_strategies import Refusal
from runner_strategies.component import CONTRACT, Component

GROUP = "runner_core.plugins"


def installed() -> dict[str, list[EntryPoint]]:
    return _installed_on(tuple(sys.path))


@cache
def _installed_on(path: tuple[str, ...]) -> dict[str, list[EntryPoint]]:
    """Reading every distribution's metadata is slow, and a start-up asks many times."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        found.setdefault(canonical(entry.name), []).append(entry)
    return found


def load(name: str, role: str | None = None) -> Any:
    """The plugin's class."""
    available = installed()
    if name not in available:
        raise unknown("plugin", name, available)
    targets = sorted({entry.value for entry in available[name]})
    if len(targets) > 1:
        raise Refusal(f"two installed plugins are named '{name}': {' and '.join(targets)}; uninstall one")
    try:
        plugin = available[name][0].load()
    except Exception as error:
        raise Refusal(f"plugin '{name}' is installed but does not import: {error!r}") from error
    return checked(name, plugin, role)


def checked(name: str, plugin: Any, role: str | None = None) -> Any:
    if not (isinstance(plugin, type) and issubclass(plugin, Component) and hasattr(plugin, "role")):
        raise Refusal(f"plugin '{name}' ({plugin!r}) is not a Plugin or Backend class with a role")
    if plugin.contract != CONTRACT:
        older = "runner-core" if plugin.contract > CONTRACT else "the plugin"
        raise Refusal(
            f"plugin '{name}' was written for version {plugin.contract} of the plugin contract, and this runner-core "
            f"has version {CONTRACT}; upgrade {older}"
        )
    if role is not None and plugin.role != role:
        raise Refusal(f"plugin '{name}' has the role {plugin.role}, and cannot serve as {role}")
    return plugin


def options_for(name: str, profile: Profile, plugin: Any = None) -> Any:
    tables: dict[Any, dict[str, Any]] = profile.plugins
    return structure((plugin or load(name)).Options, tables.get(name, {}), f"plugins.{name}")


def check_plugins(profile: Profile) -> None:
    """Every name in a profile must be an installed plugin in its own role, with valid options."""
    backend = None if profile.backend == "auto" else profile.backend
    for role, value in {"backend": backend, **attrs.asdict(profile.strategies)}.items():
        names = [value] if isinstance(value, str) else list(value or ())
        for name in names:
            load(name, role)
            if names.count(name) > 1:
                raise Refusal(f"strategies.{role} lists '{name}' twice")
    for name in profile.plugins:
        options_for(name, profile)
