"""Makes other distributions' proposers and formats known to vLLM, in every process and without importing them."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import entry_points


def register_plugins() -> None:
    """Only names that vLLM does not know are registered, so a run on its own worker does not change."""
    installed = entry_points()
    if names := [entry.name for entry in installed.select(group="runner_core.plugins") if not _is_ours(entry.module)]:
        _register_proposers(names)
    if names := [entry.name for entry in installed.select(group="runner_core.formats") if not _is_ours(entry.module)]:
        register_formats_new_to_vllm(names)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("runner_plugins", "runner_backends")


def _register_proposers(names: list[str]) -> None:
    """vLLM's scheduler must reserve slots for their drafts. A plugin's role is checked if it is ever asked for."""
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    for name in (name.lower().replace("-", "_") for name in names):
        with suppress(ValueError):  # the name of one of vLLM's own methods, which its scheduler knows
            register_speculative_method(name, f"runner_core.bridge.config.speculator_configs.{name}")


def register_formats_new_to_vllm(names: Sequence[str | None]) -> None:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    from runner_core import registry
    from runner_core.bridge.model.formats import register_formats

    register_formats(name for name in registry.format_names() if name in names and name not in QUANTIZATION_METHODS)
