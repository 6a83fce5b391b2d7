"""What the user set, noted before vLLM fills in its own choices, after which nobody can tell the two apart."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from runner_core.bridge.config.graph_flags import GRAPH_FLAGS, given_graph_flags

if TYPE_CHECKING:
    from vllm.config import VllmConfig

GRAPHS, TUNING = "runner_graph_flags", "runner_kernel_flags"  # in additional_config

# These parts of the configuration are about vLLM's compiler and kernels. Each has the fields that are dealt with
# elsewhere, or that vLLM has set by then.
TUNING_PARTS = {
    "compilation_config": {"mode", "custom_ops", "use_breakable_cudagraph", "cudagraph_num_of_warmups", *GRAPH_FLAGS},
    "kernel_config": {"moe_backend", "linear_backend", "linear_backend_per_quant", "monokernel"},
    "attention_config": {"backend", "hisparse_config", "use_non_causal", "indexer_kv_dtype", "backend_per_kind"},
}


def noted(config: "VllmConfig", key: str, default: Any) -> Any:
    extra = config.additional_config
    return extra.get(key, default) if isinstance(extra, dict) else default


def note(config: "VllmConfig", key: str, value: Any) -> None:
    """In a copy, since the user may give the same dictionary to another engine. The first note stands."""
    if isinstance(config.additional_config, dict):
        config.additional_config = {key: value, **config.additional_config}


def _tuning(config: "VllmConfig") -> Iterator[str]:
    for part, elsewhere in TUNING_PARTS.items():
        given = getattr(config, part)
        unset = type(given)()
        for field in fields(given):
            if field.init and field.name not in elsewhere and getattr(given, field.name) != getattr(unset, field.name):
                yield f"--{part.replace('_', '-')}.{field.name}"


def note_given_flags(config: "VllmConfig") -> None:
    note(config, GRAPHS, given_graph_flags(lambda name: getattr(config.compilation_config, name)))
    note(config, TUNING, list(_tuning(config)))


def graph_flags_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From an engine's arguments, for a platform that is not ours and so does not show us the configuration in time."""
    nested = arguments.get("compilation_config")
    merged = {**(nested if isinstance(nested, Mapping) else getattr(nested, "__dict__", {}))}
    merged.update((name, value) for name, value in arguments.items() if value is not None)
    return given_graph_flags(merged.get)
