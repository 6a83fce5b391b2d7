"""Offering each layer of a loaded model to the plugins.

Only this model's own modules change; nothing in vLLM does. A layer that no plugin takes keeps its plain torch.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor, nn
from vllm.config import VllmConfig

from runner_core.blame import PluginError
from runner_core.bridge.adapters import adapter_function
from runner_core.bridge.model.cache_formats import CacheFormats
from runner_core.bridge.model.operands import VllmLoader
from runner_core.layer_owners import LayerOwners
from runner_core.selection import Selection
from runner_strategies import CacheFormat, CacheLayer, Dispatcher, ExpertSite, Pending, Refusal


def _decoder_layers(module: nn.Module) -> Iterator[tuple[int, nn.Module]]:
    """Each with its index. As in vLLM, that is the first number in a module's name."""
    for name, child in module.named_children():
        if name.isdecimal():
            yield int(name), child
        else:
            yield from _decoder_layers(child)


class LayerConverter(VllmLoader):
    """All of `runner_strategies.Loader`."""

    def __init__(self, selection: Selection, config: VllmConfig) -> None:
        super().__init__(selection)
        self._formats = CacheFormats(selection, config)
        self._plugins = selection.plugins
        self._all_hooks = selection.hooks
        self._config = config
        self._models_started = 0
        found = {name: adapter_function(name, plugin, "convert_layer") for name, plugin in self._plugins.items()}
        self._converters = {name: function for name, function in found.items() if function}
        self._converted: dict[nn.Module, nn.Module] = {}  # a drafter may share layers with its target

    def start_model(self, model: nn.Module, max_len: int) -> None:
        super().start_model(model, max_len)
        self._models_started += 1
        self._formats.start_model(model, is_draft=self._is_draft)

    @property
    def _is_draft(self) -> bool:
        """The target comes first, and then its drafter."""
        return self._models_started > 1

    def attach_attention(self, model: nn.Module, owners: LayerOwners) -> dict[str, Sequence[CacheLayer]]:
        """Lets each attention plugin take its layers, and returns those by plugin."""
        layers = {}
        for name in owners.names:
            if (attach := adapter_function(name, self._plugins[name], "attach")) is None:
                raise Refusal(f"the attention plugin '{name}' has no vllm_adapter with an attach function")
            part = model
            if owners.claims and name != owners.states:
                part = nn.ModuleList(layer for index, layer in _decoder_layers(model) if owners.of(index) == name)
            layers[name] = attach(plugin=self._plugins[name], model=part, loader=self, config=self._config)
            self._formats.refuse_unused(name, layers[name])
        return layers

    def cache_format(
        self, name: str, key_size: int, value_size: int, *, heads: int = 1, is_latent: bool = False
    ) -> CacheFormat | None:
        return self._formats.choose(name, key_size, value_size, heads, is_latent)

    def expert_slots(self, experts: int) -> int | None:
        return self._all_hooks.expert_slots(experts, is_draft=self._is_draft)

    def dispatcher(self, site: ExpertSite) -> Dispatcher | None:
        backend = self.backend

        def apply(x: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
            ids = slots if site.local_slots is None else backend.map_experts(slots, site.local_slots)
            return site.apply(backend, x, weights, ids)

        def local(x: Tensor, weights: Tensor, slots: Tensor) -> Pending[Tensor]:
            return Pending(partial(apply, x, weights, slots), is_deferred=True)

        chosen = self._all_hooks.dispatch_experts(site, local)
        if chosen is local and site.token_groups:
            raise Refusal(f"the experts of {site.name} are on several ranks; name a dispatch plugin in the profile")
        return None if chosen is local else chosen

    def convert(self, layer: nn.Module) -> nn.Module:
        if layer not in self._converted:
            if (result := self._first_answer(layer)) is None:
                self.convert_children(layer)
                result = layer
            self._converted[layer] = self._converted[result] = result
        return self._converted[layer]

    def convert_children(self, layer: nn.Module) -> None:
        for name, child in layer._modules.items():  # `named_children` would skip a child's second name
            if child is not None:
                layer._modules[name] = self.convert(child)

    def _first_answer(self, layer: nn.Module) -> nn.Module | None:
        given = {"name": self.names.get(layer, ""), "layer": layer, "loader": self, "config": self._config}
        for name, convert in self._converters.items():
            if isinstance(answer := convert(plugin=self._plugins[name], **given), nn.Module):
                return answer
            if answer is not None:
                problem = f"it must return a torch module or None, not {type(answer).__name__}"
                raise PluginError(name, "convert_layer", problem)
        return None
