"""Gives the decoder's linear layers room for adapters, and answers vLLM's calls that load and unload them."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.request import LoRARequest
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.models.interfaces import supports_lora
from vllm.model_executor.utils import get_packed_modules_mapping

from runner_plugins.lora import LoRA
from runner_plugins.lora.layers import AdaptedLayer, Shard, allocate_slots
from runner_plugins.lora.vllm_adapter.files import read_adapter
from runner_strategies import Loader, Refusal, WorkerAccess, WorkerExtension


def _whole_widths(layer: Any) -> list[int]:
    """The outputs of each part in the checkpoint. vLLM counts a KV head once for each rank that has a copy."""
    if isinstance(layer, QKVParallelLinear):
        kv_heads = layer.total_num_kv_heads
        return [layer.total_num_heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size]
    return list(getattr(layer, "output_sizes", None) or [layer.output_size])


def _adapted(layer: Any, plugin: LoRA, like: Tensor) -> AdaptedLayer:
    place = layer.tp_rank, layer.tp_size
    inputs = layer.input_size_per_partition if isinstance(layer, RowParallelLinear) else layer.input_size
    widths = zip(_whole_widths(layer), layer.output_partition_sizes, strict=True)
    parts = [Shard.of(whole, size, *place) for whole, size in widths]
    return AdaptedLayer(plugin.backend, Shard.of(layer.input_size, inputs, *place), parts, like, plugin.token_slots)


def adapt_target(plugin: LoRA, target: nn.Module, config: Any, **_: Any) -> None:
    if (settings := config.lora_config) is None:
        raise Refusal("the lora plugin needs --enable-lora")
    if not bool(supports_lora(target)):
        raise Refusal(f"vLLM's {type(target).__name__} does not say where the tensors of a LoRA adapter belong")
    plugin.make_room(settings.max_loras, settings.max_cpu_loras)
    like = torch.empty(settings.max_loras, settings.max_lora_rank, dtype=settings.lora_dtype, device="meta")
    towers = tuple(f"{name}." for name in getattr(target, "_tower_model_names", ()))
    fused = get_packed_modules_mapping(target)
    for name, layer in target.named_modules():
        is_in_decoder = any(map(str.isdecimal, name.split("."))) and not name.startswith(towers)
        if (
            isinstance(layer, LinearBase)
            and is_in_decoder
            and is_in_target_modules(name, settings.target_modules, fused)
        ):
            plugin.layers[name] = adapted = _adapted(layer, plugin, like)
            vars(layer)["adapters"] = adapted.adapters
    # The memory plan counts a model's buffers with its weights, as memory that is taken already.
    target.register_buffer("lora_slots", allocate_slots(plugin.layers.values(), plugin.backend), persistent=False)


class AdaptedMethod(UnquantizedLinearMethod):
    """Adds the adapters' term to what another method computes. On several ranks, that is before their sum."""

    def __init__(self, inner: Any, plugin: LoRA) -> None:
        self.inner = inner
        self._plugin = plugin

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self.inner.apply(layer, x, bias)
        rows, tokens, tensor = x.reshape(-1, x.shape[-1]), self._plugin.pass_tokens, self._plugin.ranks.tensor
        if len(rows) not in (tokens, -(-tokens // tensor.size)):
            raise Refusal(f"{layer.prefix} does not get one row for each token; leave it out of --lora-target-modules")
        first = 0 if len(rows) == tokens else tensor.rank * len(rows)  # under sequence parallelism
        layer.adapters.add_to(out.view(len(rows), -1), rows, layer.adapters.slots[first : first + len(rows)])
        return out


def convert_layer(plugin: LoRA, layer: Any, loader: Loader, **_: Any) -> nn.Module | None:
    """Lets the other plugins convert the layer first."""
    if (adapters := vars(layer).pop("adapters", None)) is None:
        return None
    converted: Any = loader.convert(layer)
    converted.adapters, converted.quant_method = adapters, AdaptedMethod(converted.quant_method, plugin)
    result: nn.Module = converted
    return result


class Calls(WorkerExtension):
    def __init__(self, plugin: LoRA, model: nn.Module, config: Any) -> None:
        self._plugin, self._store, self._model, self._config = plugin, plugin.store, model, config

    def before_step(self, scheduled: Any) -> None:
        for new in scheduled.scheduled_new_reqs:
            if new.lora_request is None:
                continue
            try:
                self.add_lora(new.lora_request)
            except Refusal as refusal:
                self._plugin.fail_request(new.req_id, str(refusal))
            else:
                self._store.arriving[new.req_id] = self._store.use(new.lora_request.lora_int_id)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        if lora_request.lora_int_id in self._store.loaded and not lora_request.load_inplace:
            return True
        adapter, problem = None, None
        try:
            adapter = read_adapter(lora_request, self._plugin.layers, self._model, self._config.lora_config)
        except Exception as error:
            problem = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        if (problem := self._plugin.ranks.first_problem(problem)) or adapter is None:
            raise Refusal(f"the LoRA adapter '{lora_request.lora_name}' cannot be used: {problem}")
        self._store.add(adapter)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._store.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        if lora_id not in self._store.loaded:
            raise Refusal(f"no LoRA adapter with the id {lora_id} is loaded")
        self._store.pinned.add(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self._store.loaded)


def extend_worker(plugin: LoRA, worker: WorkerAccess, config: Any, **_: Any) -> WorkerExtension:
    return Calls(plugin, worker.get_model(), config)
