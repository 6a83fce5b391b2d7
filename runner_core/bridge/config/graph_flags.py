"""Translates vLLM's flags for CUDA graphs into the profile's `[graph]` options."""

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
    "FULL_AND_PIECEWISE": "full_and_piecewise",
}
# The first two flags count tokens, and apply to both decode and prefill graphs.
SIZES, MAX_SIZE = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
PREFILL_SIZES, MAX_PREFILL = "prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"
DECODE_SIZES, MAX_REQUESTS = "decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"
MAX_DECODE = "max_decode_cudagraph_capture_tokens"
GRAPH_FLAGS = MODE, SIZES, MAX_SIZE, PREFILL_SIZES, MAX_PREFILL, DECODE_SIZES, MAX_REQUESTS, MAX_DECODE


def given_graph_flags(value_of: Callable[[str], Any]) -> dict[str, Any]:
    """Returns the graph flags that are set, as JSON-compatible values. `value_of` looks a flag up by name."""
    flags = {name: value for name in GRAPH_FLAGS if isinstance(value := value_of(name), int | list | tuple)}
    flags.pop(MODE, None)
    mode = value_of(MODE)
    name = mode.upper() if isinstance(mode, str) else getattr(mode, "name", None)
    return {**flags, MODE: name} if name in MODES else flags


def _sizes(listed: Iterable[int] | None, default: Iterable[int], limits: Iterable[int | None]) -> list[int] | None:
    """Returns the sizes to capture, up to the smallest limit, or None if neither sizes nor a limit are given.

    With only a limit, the sizes are the default ones below it, and the limit itself.
    """
    largest = min((limit for limit in limits if limit is not None), default=None)
    if largest is None:
        return None if listed is None else sorted(set(listed))
    return sorted({size for size in ((*default, largest) if listed is None else listed) if 0 < size <= largest})


def _options(flags: Mapping[str, Any], width: int) -> dict[str, Any]:
    """Returns the options that the flags imply. `width` is the most tokens that a decoding request has in a step."""
    tokens = flags.get(SIZES)
    requests = None if tokens is None else [-(-count // width) for count in tokens]
    token_limits = [flags[name] for name in (MAX_SIZE, MAX_DECODE) if name in flags]
    request_limits = [flags.get(MAX_REQUESTS), *(limit // width for limit in token_limits)]
    sizes = _sizes(flags.get(DECODE_SIZES, requests), DEFAULT_SIZES, request_limits)
    defaults = *DEFAULT_TOKEN_SIZES, *WIDE_TOKEN_SIZES
    token_sizes = _sizes(flags.get(PREFILL_SIZES, tokens), defaults, [flags.get(MAX_SIZE), flags.get(MAX_PREFILL)])
    mode = MODES.get(flags.get(MODE, ""))
    if token_sizes == []:
        mode = "none" if sizes == [] or mode == "none" else "full_decode_only"
    elif sizes == []:
        raise Refusal(f"{_named(flags)} would leave graphs for prefill but none for decoding")
    elif mode is None and flags.keys() & {PREFILL_SIZES, MAX_PREFILL}:
        mode = "full"
    return {"mode": mode, "sizes": tuple(sizes or ()), "token_sizes": tuple(token_sizes or ())}


def _named(flags: Mapping[str, Any]) -> str:
    return " and ".join(f"{name}={value}" for name, value in flags.items())


def with_graph_flags(options: GraphOptions, flags: Mapping[str, Any], max_drafts: int) -> GraphOptions:
    """Returns the profile's options with the flags applied. Raises `Refusal` where the two disagree."""
    changes = {key: value for key, value in _options(flags, 1 + max_drafts).items() if value}
    if (options.mode, changes.get("mode")) == ("full", "full_and_piecewise"):
        del changes["mode"]  # "full" also replays any batch, and has whole graphs for decoding
    for key, value in changes.items():
        if (in_profile := getattr(options, key)) is None:
            continue
        if key != "mode":
            in_profile = tuple(sorted(in_profile))
        if in_profile != value:
            raise Refusal(f"vLLM's {_named(flags)} and graph.{key} in the profile disagree; drop one of them")
    try:
        return evolve(options, **changes)
    except ValueError as error:
        raise Refusal(f"vLLM's {_named(flags)} cannot be followed: {error}") from error
