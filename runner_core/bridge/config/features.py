"""What a model or a flag may ask for that the core does not do. Each is refused unless a plugin supports it."""

from collections.abc import Iterator

from attrs import field, frozen


@frozen
class Feature:
    name: str  # what a plugin's `supports` is asked; these are public, and listed in docs/plugins.md
    description: str  # completes "runner-core does not support ..."
    is_asked_for: bool = field(converter=bool)


Features = Iterator[Feature]
