"""Installed plugins, by name. Only those that are asked for are imported."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import attrs

from runner_core.profile.schema import Profile
from runner_core.profile.structure import canonical, structure, unknown
from runner_strategies import Proposer, Refusal
from runner_strategies.component import CONTRACT, Component

GROUP = "runner_core.plugins"
FORMAT_GROUP = "runner_core.formats"  # apart, so that vLLM can learn their names before any is imported
FILE_GROUP = "runner_core.format_files"


def installed() -> dict[str, list[EntryPoint]]:
    return _installed_on(tuple(sys.path))


@cache
def _installed_on(path: tuple[str, ...]) -> dict[str, list[EntryPoint]]:
    """Reading every distribution's metadata is slow, and a start-up asks many times."""
    found: dict[str, list[EntryPoint]] = {}
    everything = entry_points()
    for entry in (*everything.select(group=GROUP), *everything.select(group=FORMAT_GROUP)):
        found.setdefault(canonical(entry.name), []).append(entry)
    return found


def format_names() -> list[str]:
    """Each installed format's `quant_method`, spelt as in a checkpoint."""
    return [entry.name for entries in installed().values() for entry in entries if entry.group == FORMAT_GROUP]


def format_files() -> dict[str, str]:
    """The settings files by which formats are found, each with the format's `quant_method`."""
    names = {entry.value: entry.name for entries in installed().values() for entry in entries}
    return {entry.name: names[entry.value] for entry in entry_points(group=FILE_GROUP) if entry.value in names}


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
    plugin = plugin or load(name)
    options = structure(plugin.Options, tables.get(name, {}), f"plugins.{name}")
    if issubclass(plugin, Proposer) and getattr(options, "tokens", 0) > plugin.max_drafts:
        raise Refusal(f"in [plugins.{name}]: 'tokens' must be <= {plugin.max_drafts}: {options.tokens}")
    return options


def names_in(profile: Profile) -> Iterator[tuple[str, str]]:
    """Each backend and plugin that the profile chooses, with the role that it is chosen for."""
    backend = None if profile.backend == "auto" else profile.backend
    for key, value in {"backend": backend, **attrs.asdict(profile.strategies)}.items():
        names = [value] if isinstance(value, str) else list(value or ())
        for name in names:
            if names.count(name) > 1:
                raise Refusal(f"strategies.{key} lists '{name}' twice")
            yield name, "feature" if key == "features" else key


def check_plugins(profile: Profile) -> None:
    """Every name in a profile must be an installed plugin in its own role, with valid options."""
    for name, role in names_in(profile):
        load(name, role)
    if profile.weights.quantize:
        load(profile.weights.quantize, "format")
    for name in profile.plugins:
        options_for(name, profile)
