"""Which plugin provides a feature that the model or a flag asks for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runner_core import registry
from runner_core.blame import blamed
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_strategies import Refusal


def provider_of(
    feature: str, profile: Profile, in_use: Iterable[str | None], classes: Mapping[str, Any] | None = None
) -> str | None:
    """The first plugin that supports it among those already chosen, or else the one installed plugin that does.

    `in_use` names what was chosen outside the profile: the backend and the proposer. Other plugins are imported
    only in the second case, when start-up would otherwise be refused. `classes` has plugins that need not be installed.
    """
    chosen = [name for source in (profile, load_profile("default")) for name, _ in registry.names_in(source)]
    chosen += [name for name in in_use if name in registry.installed()]
    for name in chosen:
        if _supports(name, feature, (classes or {}).get(name)):
            return name
    found = installed_providers(feature, profile)
    # Whoever has installed a plugin for a feature wants it in place of ours.
    found = [name for name in found if not registry.load(name).__module__.startswith("runner_plugins.")] or found
    if len(found) > 1:
        raise Refusal(f"the plugins {' and '.join(map(repr, found))} each support {feature}; name one in the profile")
    return found[0] if found else None


def installed_providers(feature: str, profile: Profile) -> list[str]:
    """The plugins that support it, and may join without being named. This imports every installed plugin."""
    return [name for name in _can_be_added(profile) if _supports(name, feature)]


def _supports(name: str, feature: str, kind: Any = None) -> bool:
    return bool(blamed(name, "supports", (kind or registry.load(name)).supports, feature))


def _can_be_added(profile: Profile) -> Iterator[str]:
    """The installed plugins that may join without being named. A profile's attention and dispatch are final."""
    roles = ["feature", *(role for role in ("attention", "dispatch") if getattr(profile.strategies, role) is None)]
    for name in registry.installed():
        try:
            role = registry.load(name).role
        except Refusal:  # a broken plugin that nobody named; `runner-core plugins` reports it
            continue
        if role in roles:
            yield name
