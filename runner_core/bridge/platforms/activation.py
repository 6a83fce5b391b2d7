"""Whether one of our platforms steps in. vLLM asks this in every process, so it imports next to nothing."""

import os
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec

PLATFORMS = {
    "cpu": "runner_core.bridge.platforms.host.HostPlatform",
    "npu": "runner_core.bridge.platforms.npu.NpuPlatform",
}


def _answers(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM, too, takes a probe that fails for a device that is absent
        return False


def other_platforms() -> list[str]:
    """The other vendors' plugins that vLLM will load."""
    allowed = os.environ.get("VLLM_PLUGINS")
    names = [entry.name for entry in entry_points(group="vllm.platform_plugins") if entry.module != __name__]
    return [name for name in names if allowed is None or name in allowed.split(",")]


def how_to_choose() -> str:
    """For a user who named our worker, and got another platform or two."""
    if others := other_platforms():
        return (
            f"the platform plugin '{others[0]}' is installed too. For runner-core, set "
            "VLLM_PLUGINS=runner_core,runner_core_proposers; for the other, drop --worker-cls and RUNNER_PLATFORM"
        )
    return "set RUNNER_PLATFORM=cpu or npu, or choose another backend"


def platform_plugin() -> str | None:
    """Only where vLLM would otherwise have no platform, so that a run which worked before is unchanged."""
    if forced := os.environ.get("RUNNER_PLATFORM"):
        if forced not in PLATFORMS:
            raise ValueError(f"RUNNER_PLATFORM={forced!r} is not known; the platforms are 'cpu' and 'npu'")
        return None if "ascend" in other_platforms() else PLATFORMS[forced]  # it is always active, and two may not be
    from vllm.platforms import builtin_platform_plugins

    if other_platforms() or any(map(_answers, builtin_platform_plugins.values())):
        return None
    return PLATFORMS["npu" if find_spec("torch_npu") else "cpu"]
