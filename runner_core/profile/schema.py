"""What a profile may say. A key that is left out is None, and gets its default at start-up."""

from typing import Any, Literal

from attrs import Attribute, asdict, field, frozen, validators

from runner_strategies import GraphMode, Packing

VERSION = 1
MAX_GRAPHS = 256
MAX_GRAPH_SIZE = 65536


def _check_version(_: object, __: "Attribute[int]", version: int) -> None:
    if version != VERSION:
        raise ValueError(f"version {version} is not known; this release reads version {VERSION}")


def _check_sizes(_: object, attribute: "Attribute[Any]", sizes: tuple[int, ...] | None) -> None:
    if sizes is not None and not (0 < len(sizes) <= MAX_GRAPHS and all(0 < size <= MAX_GRAPH_SIZE for size in sizes)):
        raise ValueError(f"'{attribute.name}' must hold 1 to {MAX_GRAPHS} numbers between 1 and {MAX_GRAPH_SIZE}")


class Name(str):
    """A plugin's name, which is read without regard to letter case or hyphens."""


@frozen
class Strategies:
    classify: tuple[Name, ...] | None = None
    attention: tuple[Name, ...] | None = None
    context_parallel: tuple[Name, ...] | None = None
    proposer: Name | None = None
    graph_update: Name | None = None
    features: tuple[Name, ...] | None = None
    dispatch: Name | None = None


@frozen
class GraphOptions:
    mode: GraphMode | None = None
    sizes: tuple[int, ...] | None = field(default=None, validator=_check_sizes)
    token_sizes: tuple[int, ...] | None = field(default=None, validator=_check_sizes)
    verify: int | None = field(default=None, validator=validators.optional(validators.ge(0)))


@frozen
class WeightOptions:
    packing: Packing | None = None
    quantize: Name | None = None
    activations: Literal["auto", "checkpoint", "none"] | None = None


@frozen
class ExpertOptions:
    shared: Literal["tensor_parallel", "data_parallel"] | None = None


@frozen
class Disaggregation:
    role: Literal["prefill", "decode"] | None = None


@frozen
class Profile:
    version: int = field(default=VERSION, validator=_check_version)
    backend: Name | None = None
    strategies: Strategies = Strategies()
    graph: GraphOptions = GraphOptions()
    weights: WeightOptions = WeightOptions()
    experts: ExpertOptions = ExpertOptions()
    disaggregation: Disaggregation = Disaggregation()
    plugins: dict[Name, dict[str, Any]] = field(factory=dict)  # checked against each plugin's Options

    def as_data(self) -> dict[str, Any]:
        """Plain data that `load_profile` reads back."""
        return asdict(self, filter=lambda _, value: value is not None)
