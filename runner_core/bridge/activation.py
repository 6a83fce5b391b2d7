"""Whether our platform steps in. vLLM asks this in every process, so it imports next to nothing."""

import os
from collections.abc import Callable
from importlib.metadata import entry_points

HOST_PLATFORM = "runner_core.bridge.platform.HostPlatform"


def _answers(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM, too, takes a probe that fails for a device that is absent
        return False


def platform_plugin() -> str | None:
    """Only where vLLM would otherwise have no platform, so that a run which worked before is unchanged."""
    if forced := os.environ.get("RUNNER_PLATFORM"):
        if forced != "cpu":
            raise ValueError(f"RUNNER_PLATFORM={forced!r} is not known; the only platform is 'cpu'")
        return HOST_PLATFORM
    from vllm.platforms import builtin_platform_plugins

    others = [entry for entry in entry_points(group="vllm.platform_plugins") if entry.module != __name__]
    return None if others or any(map(_answers, builtin_platform_plugins.values())) else HOST_PLATFORM
