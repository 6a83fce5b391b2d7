"""The worker, as plugins' extensions see it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from runner_core.bridge.adapters import adapter_function
from runner_core.bridge.model.loading import Models
from runner_core.bridge.model.reloading import Reloader
from runner_core.peak_bytes import peak_bytes
from runner_core.selection import Selection
from runner_strategies import WorkerExtension


def _as_bytes(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The storages of these tensors, each once."""
    by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}
    by_address.pop(0, None)  # a placeholder on the meta device
    return [tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in by_address.values()]


class Access:
    """All of `runner_strategies.WorkerAccess`."""

    peak_bytes = staticmethod(peak_bytes)

    def __init__(self, config: VllmConfig, selection: Selection, models: Models) -> None:
        self.reloader = Reloader(config, selection, models)
        self.pages: list[Tensor] = []  # the worker sets them, once it has a cache
        self._models = models

    def get_model(self) -> nn.Module:
        module: nn.Module = self._models.target.module
        return module

    def weight_memory(self) -> list[Tensor]:
        modules = [model.module for model in (self._models.target, self._models.draft) if model]
        parameters = [parameter.data for module in modules for parameter in module.parameters()]
        return _as_bytes([*parameters, *(tensor for weight in self._models.own_weights for tensor in weight.tensors)])

    def cache_memory(self) -> list[Tensor]:
        return _as_bytes(self.pages)

    def replace_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.reloader.replace(tensors)


def extend_worker(config: VllmConfig, selection: Selection, access: Access) -> list[WorkerExtension]:
    makers = [(plugin, adapter_function(name, plugin, "extend_worker")) for name, plugin in selection.plugins.items()]
    made = (make(plugin=plugin, worker=access, config=config) for plugin, make in makers if make)
    return [extension for extension in made if extension is not None]
