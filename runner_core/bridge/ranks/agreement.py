"""Checking at start-up that all ranks have the same settings."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from attrs import asdict
from vllm.config import VllmConfig

from runner_core.bridge.config.traits import select
from runner_core.bridge.ranks.groups import world
from runner_core.selection import Selection
from runner_strategies import Refusal


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def _settings(selection: Selection) -> dict[str, Any]:
    engine = selection.engine
    settings = {
        **selection.profile.as_data(),
        **{name: getattr(engine, name) for name in ("max_requests", "max_tokens", "max_model_len", "max_drafts")},
        "layout": asdict(engine.layout),
        "the backend": selection.backend_name,
        "the graph mode": selection.graph_mode,
        "the list of plugins": list(selection.plugins),
        **{f"the version of {name}": version(name) for name in ("runner-core", "vllm")},
    }
    return dict(_flattened(settings))


def select_together(config: VllmConfig) -> Selection:
    """Selects the plugins, and refuses on every rank if any rank refuses or has other settings.

    Ranks with different settings would enter different collectives, and wait for each other forever.
    """
    try:
        selection = select(config)
    except Refusal as refusal:
        world().gather_objects(str(refusal))
        raise
    everyone: list[Any] = world().gather_objects(_settings(selection))  # a rank that refuses sends its message
    for rank, settings in enumerate(everyone):
        if isinstance(settings, str):
            raise Refusal(f"on rank {rank}, {settings}")
        if key := next((key for key in everyone[0] | settings if everyone[0].get(key) != settings.get(key)), None):
            first, other = (repr(each[key]) if key in each else "not set" for each in (everyone[0], settings))
            raise Refusal(
                f"the ranks disagree: {key} is {first} on rank 0 and {other} on rank {rank}; "
                "give all the same profile, flags and installation"
            )
    return selection
