"""Whether one of our platforms steps in. vLLM asks this in every process, so it imports next to nothing."""

import os
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec


def platform_path(backend: str) -> str:
    """The name under which vLLM finds the platform for a backend."""
    return f"runner_core.bridge.platforms.{'host.HostPlatform' if backend == 'cpu' else f'devices.{backend}'}"


def _canonical(name: str) -> str:
    """As in a profile. The registry's own function would import torch."""
    return name.strip().lower().replace("-", "_")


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
    """Advice for a user who named our worker, but whose vLLM is on another platform."""
    if others := other_platforms():
        return (
            f"the platform plugin '{others[0]}' is installed too. For runner-core, set "
            "VLLM_PLUGINS=runner_core,runner_core_proposers; for the other, drop --worker-cls and RUNNER_PLATFORM"
        )
    return "set RUNNER_PLATFORM to the backend's name, such as cpu or npu, or choose another backend"


def platform_plugin() -> str | None:
    """Ours is active on request, or where vLLM would have no platform. So a run that worked before is unchanged."""
    if forced := os.environ.get("RUNNER_PLATFORM"):
        if _canonical(forced) not in {_canonical(entry.name) for entry in entry_points(group="runner_core.plugins")}:
            raise ValueError(f"RUNNER_PLATFORM={forced!r} is not known; name an installed backend, such as cpu or npu")
        # vllm-ascend's platform is always active, and vLLM allows only one.
        return None if "ascend" in other_platforms() else platform_path(_canonical(forced))
    from vllm.platforms import builtin_platform_plugins

    if other_platforms() or any(map(_answers, builtin_platform_plugins.values())):
        return None
    return platform_path("npu" if find_spec("torch_npu") else "cpu")
