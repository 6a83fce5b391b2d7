"""Checks the installed vLLM's version. This module does not import vLLM, as an untested version may fail to."""

import warnings
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

TESTED_VLLM = "0.35", "0.36"


def installed_vllm() -> str:
    """Returns the installed vLLM's major and minor version, such as "0.36"."""
    return ".".join(version("vllm").split(".")[:2])


def untested_vllm() -> str | None:
    """Returns a message for the user if vLLM is missing or untested, and otherwise None."""
    advice = f"runner-core is tested with vLLM {' and '.join(TESTED_VLLM)} only; install 'vllm=={TESTED_VLLM[-1]}.*'"
    try:
        return None if installed_vllm() in TESTED_VLLM else f"vLLM {version('vllm')} is installed. {advice}"
    except PackageNotFoundError:
        return f"vLLM is not installed. {advice}"


@cache
def import_bridge(module: str) -> ModuleType:
    """Imports a module of the bridge. With an untested vLLM it warns, and explains an import that fails."""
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
