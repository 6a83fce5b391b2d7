"""vLLM's flags for CUDA graphs, as options for our graphs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from attrs import evolve

from runner_core.profile.schema import GraphOptions
from runner_graph.shapes import DEFAULT_SIZES, DEFAULT_TOKEN_SIZES, WIDE_TOKEN_SIZES
from runner_strategies import Refusal

MODE = "cudagraph_mode"
MODES = {
    "NONE": "none",
    "PIECEWISE": "piecewise",
    "FULL": "full",
    "FULL_DECODE_ONLY": "full_decode_only",
    "FULL_AND_PIECEWISE": "full",  # any batch is replayed, and decoding is whole
}
# The first two count tokens for both kinds of graph.
SIZES, MOST = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
PREFILL_SIZES, MOST_PREFILL = "prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"
DECODE_SIZES, MOST_REQUESTS = "decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"
MOST_DECODE = "max_decode_cudagraph_capture_tokens"
GRAPH_FLAGS = MODE, SIZES, MOST, PREFILL_SIZES, MOST_PREFILL, DECODE_SIZES, MOST_REQUESTS, MOST_DECODE


def given_graph_flags(value_of: Callable[[str], Any]) -> dict[str, Any]:
    """Those that are set, as plain data."""
    flags = {name: value for name in GRAPH_FLAGS if isinstance(value := value_of(name), int | list | tuple)}
    flags.pop(MODE, None)
    mode = value_of(MODE)
    name = mode.upper() if isinstance(mode, str) else getattr(mode, "name", None)
    return {**flags, MODE: name} if name in MODES else flags


def _sizes(listed: Iterable[int] | None, default: Iterable[int], limits: Iterable[int | None]) -> list[int] | None:
    most = min((limit for limit in limits if limit is not None), default=None)
    if most is None:
        return None if listed is None else sorted(set(listed))
    return sorted({size for size in ((*default, most) if listed is None else listed) if 0 < size <= most})


def _options(flags: Mapping[str, Any], width: int) -> dict[str, Any]:
    """`width` is the most tokens that a decoding request has in a step."""
    tokens = flags.get(SIZES)
    requests = None if tokens is None else [-(-count // width) for count in tokens]
    most_requests = [flags.get(MOST_REQUESTS), *(flags[name] // width for name in (MOST, MOST_DECODE) if name in flags)]
    sizes = _sizes(flags.get(DECODE_SIZES, requests), DEFAULT_SIZES, most_requests)
    defaults = *DEFAULT_TOKEN_SIZES, *WIDE_TOKEN_SIZES
    token_sizes = _sizes(flags.get(PREFILL_SIZES, tokens), defaults, [flags.get(MOST), flags.get(MOST_PREFILL)])
    mode = MODES.get(flags.get(MODE, ""))
    if token_sizes == []:
        mode = "none" if sizes == [] or mode == "none" else "full_decode_only"
    elif sizes == []:
        raise Refusal(f"{_named(flags)} would leave graphs for prefill but none for decoding")
    elif mode is None and flags.keys() & {PREFILL_SIZES, MOST_PREFILL}:
        mode = "full"
    return {"mode": mode, "sizes": tuple(sizes or ()), "token_sizes": tuple(token_sizes or ())}


def _named(flags: Mapping[str, Any]) -> str:
    return " and ".join(f"{name}={value}" for name, value in flags.items())


def with_graph_flags(options: GraphOptions, flags: Mapping[str, Any], max_drafts: int) -> GraphOptions:
    changes = {key: value for key, value in _options(flags, 1 + max_drafts).items() if value}
    for key, value in changes.items():
        if (own := getattr(options, key)) is not None and (own if key == "mode" else tuple(sorted(own))) != value:
            raise Refusal(f"vLLM's {_named(flags)} and graph.{key} in the profile disagree; drop one of them")
    try:
        return evolve(options, **changes)
    except ValueError as error:
        raise Refusal(f"vLLM's {_named(flags)} cannot be followed: {error}") from error
