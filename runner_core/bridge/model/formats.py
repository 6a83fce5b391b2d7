"""Presenting format plugins to vLLM as quantisation configs. A plugin is imported when a checkpoint needs it."""

import os
from collections.abc import Iterable
from copy import deepcopy
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from runner_core import registry
from runner_core.blame import blamed
from runner_core.bridge.adapters import from_adapter
from runner_core.bridge.model.stored_experts import experts_method
from runner_core.bridge.model.stored_weights import StoredLinear
from runner_core.profile.structure import canonical
from runner_strategies import WeightScheme, common_scheme, stored_names


class ReadByPlugin:
    """Goes in front of a `QuantizationConfig`, and replaces all that it says about vLLM's own kernels."""

    format_name: ClassVar[str]

    @classmethod
    def plugin(cls) -> Any:
        return _plugin(cls.format_name)

    @classmethod
    def get_name(cls) -> Any:
        return cls.format_name

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """vLLM asks this only if config.json names no format. `settle_formats` replaces the config that results."""
        return [f"{os.sep}config.json"]

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """vLLM's would drop GPTQ's order of the inputs unseen."""
        return WeightsMapper()

    def before_loading(self, model: nn.Module) -> None:
        """An adapter's config may define `add_parameters`, for tensors that its checkpoints add to a model."""
        if add := getattr(self, "add_parameters", None):
            blamed(canonical(self.format_name), "add_parameters", add, model)

    def checked_scheme(self: Any, layer: nn.Module, prefix: str) -> WeightScheme | None:
        name = prefix.removeprefix("draft_model.")  # which keeps a second model's layers apart from the target's
        scheme: WeightScheme | None = blamed(canonical(self.format_name), "scheme", self.scheme_of, layer, name)
        return scheme

    def is_never_quantized(self, layer: nn.Module, prefix: str) -> bool:
        """vLLM builds some layers without a format. It also joins the indexer's `wk` to one of those."""
        return getattr(layer, "quant_config", None) is None or prefix.endswith("indexer.wk")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return (scheme := self.checked_scheme(layer, prefix)) and experts_method(scheme, layer)
        if isinstance(layer, VocabParallelEmbedding):
            asks = self.plugin().quantizes_tables
            return StoredLinear(scheme) if asks and (scheme := self.checked_scheme(layer, prefix)) else None
        if not isinstance(layer, LinearBase):
            return None
        scheme = None if self.is_never_quantized(layer, prefix) else self.checked_scheme(layer, prefix)
        return UnquantizedLinearMethod() if scheme is None else StoredLinear(scheme)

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

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        plugin, is_experts = _plugin(self.format_name), isinstance(layer, RoutedExperts)
        names = stored_names(prefix, self.packed_modules_mapping, is_experts=is_experts)
        return common_scheme({name: plugin.scheme(self.settings, name) for name in names})


class _NotImportedYet(ReadByPlugin, _Settings):
    """What is registered with vLLM, which looks at every registered config for any quantised checkpoint."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        if "quant_method" not in config:  # all of config.json, which names no format
            return cls({})
        return _config_class(cls.format_name).from_config(deepcopy(config))  # vLLM's configs edit their settings


def _plugin(name: str) -> Any:
    return registry.load(canonical(name), "format")


@cache
def _config_class(name: str) -> type[QuantizationConfig]:
    base = from_adapter(canonical(name), _plugin(name), "FormatConfig") or _Settings
    return type(base.__name__, (ReadByPlugin, base), {"format_name": name})


def _blank_config(name: str) -> QuantizationConfig:
    return object.__new__(_config_class(name))


def register_formats(names: Iterable[str] | None = None) -> None:
    """Registers these formats with vLLM, or all that are installed. Ours replace vLLM's of the same name."""
    for name in registry.format_names() if names is None else names:
        register_quantization_config(name)(type("FormatPlugin", (_NotImportedYet,), {"format_name": name}))
