"""Presenting format plugins to vLLM as quantisation configs. A plugin is imported when a checkpoint needs it."""

from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from runner_core import registry
from runner_core.blame import blamed
from runner_core.bridge.adapters import from_adapter
from runner_core.bridge.model.stored_weights import StoredExperts, StoredLinear
from runner_core.profile.structure import canonical
from runner_strategies import Refusal, WeightScheme


class _ReadByPlugin:
    """Goes in front of a `QuantizationConfig`, and replaces all that it says about vLLM's own kernels."""

    format_name: ClassVar[str]

    @classmethod
    def get_name(cls) -> Any:
        return cls.format_name

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """vLLM asks this only if config.json names no format. It would then quantise with its CUDA kernels."""
        raise Refusal(f"runner-core does not support quantising while loading (--quantization {cls.format_name})")

    def get_quant_method(self: Any, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return None
        scheme = blamed(canonical(self.format_name), "scheme", self.scheme_of, layer, prefix)
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if scheme is None else StoredLinear(scheme)
        return scheme and StoredExperts(scheme, layer)

    def __reduce__(self) -> tuple[Any, ...]:
        """The class is made at run time, so a worker that unpickles the config makes it again by name."""
        return _blank_config, (self.format_name,), vars(self)


class _Settings(QuantizationConfig):
    """The config of a format that has no adapter. It keeps the checkpoint's settings, and asks the plugin."""

    format_name: ClassVar[str]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.settings = settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        return cls(config)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        """vLLM fuses layers such as `q_proj`, `k_proj` and `v_proj`, so their schemes must agree."""
        parent, dot, last = prefix.rpartition(".")
        if isinstance(layer, RoutedExperts):
            parts = [f"{prefix}.0.{name}_proj" for name in ("gate", "up", "down")]
        else:
            parts = [parent + dot + name for name in self.packed_modules_mapping.get(last, [last])]
        schemes: list[WeightScheme | None] = [_plugin(self.format_name).scheme(self.settings, name) for name in parts]
        tensors = [scheme and scheme.tensors for scheme in schemes]
        if any(other != tensors[0] for other in tensors):
            raise Refusal(f"{' and '.join(parts)} are loaded as one layer, but the checkpoint stores them differently")
        return schemes[0]


class _NotImportedYet(_ReadByPlugin, _Settings):
    """What is registered with vLLM, which looks at every registered config for any quantised checkpoint."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        return _config_class(cls.format_name).from_config(config)


def _plugin(name: str) -> Any:
    return registry.load(canonical(name), "format")


@cache
def _config_class(name: str) -> type[QuantizationConfig]:
    base = from_adapter(canonical(name), _plugin(name), "FormatConfig") or _Settings
    return type(base.__name__, (_ReadByPlugin, base), {"format_name": name})


def _blank_config(name: str) -> QuantizationConfig:
    return object.__new__(_config_class(name))


def register_formats(names: Iterable[str] | None = None) -> None:
    """Registers these formats with vLLM, or all that are installed. Ours replace vLLM's of the same name."""
    for name in registry.format_names() if names is None else names:
        register_quantization_config(name)(type("FormatPlugin", (_NotImportedYet,), {"format_name": name}))
