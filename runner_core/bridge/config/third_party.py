"""Makes other distributions' proposers known to vLLM, whose scheduler must set room aside for their drafts."""

from contextlib import suppress
from importlib.metadata import entry_points


def register_proposers() -> None:
    """Registers each third party's plugin by name, without importing it. The worker checks the role."""
    names = [entry.name for entry in entry_points(group="runner_core.plugins") if not _is_ours(entry.module)]
    if not names:
        return
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    for name in names:
        with suppress(ValueError):  # the name of one of vLLM's own methods, which its scheduler knows
            register_speculative_method(
                name.lower().replace("-", "_"), "runner_core.bridge.config.speculation.HookConfig"
            )


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("runner_plugins", "runner_backends")
