"""Records which flags the user set.

vLLM later fills in its own choices, and those cannot be told from the user's. The record is kept in
`additional_config`, which reaches every worker.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from runner_core.bridge.config.graph_flags import GRAPH_FLAGS, given_graph_flags

if TYPE_CHECKING:
    from vllm.config import VllmConfig

GRAPHS, TUNING = "runner_graph_flags", "runner_kernel_flags"  # keys of `additional_config`

# These parts of the configuration tune vLLM's compiler and kernels, and have no effect here. Each lists the fields to
# skip, because we handle them elsewhere or vLLM has already set them.
TUNING_PARTS = {
    "compilation_config": {"mode", "custom_ops", "use_breakable_cudagraph", "cudagraph_num_of_warmups", *GRAPH_FLAGS},
    "kernel_config": {"moe_backend", "linear_backend", "linear_backend_per_quant", "monokernel"},
    "attention_config": {"backend", "hisparse_config", "use_non_causal", "indexer_kv_dtype", "backend_per_kind"},
}


def noted(config: "VllmConfig", key: str, default: Any) -> Any:
    """Returns the value that `note` stored under `key`, or `default`."""
    extra = config.additional_config
    return extra.get(key, default) if isinstance(extra, dict) else default


def note(config: "VllmConfig", key: str, value: Any) -> None:
    """Stores a value in `additional_config`, unless the key is there already.

    The dictionary is copied, because the user may pass the same one to another engine.
    """
    if isinstance(config.additional_config, dict):
        config.additional_config = {key: value, **config.additional_config}


def _tuning_flags(config: "VllmConfig") -> Iterator[str]:
    """Yields the names of the tuning flags that differ from their defaults."""
    for part, skipped in TUNING_PARTS.items():
        given = getattr(config, part)
        defaults = type(given)()
        for field in fields(given):
            if field.init and field.name not in skipped and getattr(given, field.name) != getattr(defaults, field.name):
                yield f"--{part.replace('_', '-')}.{field.name}"


def note_given_flags(config: "VllmConfig") -> None:
    """Records the graph flags and tuning flags. It must run before vLLM fills in its own choices."""
    note(config, GRAPHS, given_graph_flags(lambda name: getattr(config.compilation_config, name)))
    note(config, TUNING, list(_tuning_flags(config)))


def graph_flags_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the graph flags in an engine's keyword arguments.

    This is for vLLM's own CUDA platform, where we see the configuration only after vLLM has filled it in.
    """
    nested = arguments.get("compilation_config")
    merged = {**(nested if isinstance(nested, Mapping) else getattr(nested, "__dict__", {}))}
    merged.update((name, value) for name, value in arguments.items() if value is not None)
    return given_graph_flags(merged.get)
