"""vLLM's `SpeculatorConfig` for each third party's proposer. vLLM looks one up here as an attribute, by its name."""

from functools import cache
from types import SimpleNamespace
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, get_method_config_class

from runner_core import registry
from runner_core.bridge.class_paths import WORKER
from runner_strategies import Refusal


def __getattr__(name: str) -> type[SpeculatorConfig]:
    if name not in registry.installed():
        raise AttributeError(name)
    return _config_class(name)


@cache
def _config_class(name: str) -> type[SpeculatorConfig]:
    base = SpeculatorConfig
    if method := getattr(registry.load(name, "proposer"), "vllm_method", None):
        asking: Any = SimpleNamespace(method=method, custom_method=None, target_model_config=None)
        try:
            base = get_method_config_class(asking)
        except ValueError as error:
            raise Refusal(f"plugin '{name}' has vllm_method = {method!r}, which vLLM does not know") from error
    # vLLM insists on a class for its own runner to construct. Ours never does.
    return type(name, (base,), {"speculator_class": WORKER, "__module__": __name__})
