"""The versions of vLLM that this release was tested with. Imports no vLLM, as another may not import as we expect."""

import warnings
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

TESTED_VLLM = "0.35", "0.36"


def installed_vllm() -> str:
    """Its major and minor number."""
    return ".".join(version("vllm").split(".")[:2])


def untested_vllm() -> str | None:
    """What to tell the user, if anything."""
    advice = f"runner-core is tested with vLLM {' and '.join(TESTED_VLLM)} only; install 'vllm=={TESTED_VLLM[-1]}.*'"
    try:
        return None if installed_vllm() in TESTED_VLLM else f"vLLM {version('vllm')} is installed. {advice}"
    except PackageNotFoundError:
        return f"vLLM is not installed. {advice}"


@cache
def import_bridge(module: str) -> ModuleType:
    """Another vLLM gets a warning, and a plain error if the bridge does not fit it."""
    advice = untested_vllm()
    try:
        imported = import_module(f"runner_core.bridge.{module}")
    except (ImportError, AttributeError, TypeError) as error:
        if advice is None:
            raise
        raise RuntimeError(f"{advice} ({error})") from error
    if advice:
        warnings.warn(advice, stacklevel=3)
    return imported
