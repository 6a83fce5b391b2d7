"""Parameters for the tensors that a format's `WeightScheme` describes.

Each of the checkpoint's tensors is converted and checked here. vLLM's loaders then take this rank's share of it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import BlockQuantScaleParameter, ChannelQuantScaleParameter, ModelWeightParameter
from vllm.model_executor.utils import set_weight_attrs

from runner_core.bridge.model.stored_matrix import Shape, StoredMatrix
from runner_core.bridge.model.stored_shapes import outputs_by_part, parts_in, shard_id_in, whole_shape
from runner_core.bridge.model.unused_tensors import mark_used
from runner_strategies import Refusal, StoredTensor, WeightScheme

# By what one element covers, in vLLM's words: the class of a linear layer's parameter, and the axes that ranks divide.
PARAMETERS: dict[str, tuple[type, dict[str, int]]] = {
    "channel": (ChannelQuantScaleParameter, {"output_dim": 0}),
    "group": (ModelWeightParameter, {"output_dim": 0, "input_dim": 1}),
    "block": (BlockQuantScaleParameter, {"output_dim": 0, "input_dim": 1}),
}
PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}


def _strategy(tensor: StoredTensor) -> str:
    if tensor.outputs != 1:
        return "block"
    return "channel" if tensor.inputs is None else "group"


def converted(scheme: WeightScheme, name: str, tensor: Tensor, shape: Shape) -> Mapping[str, Tensor]:
    """The scheme's tensors that one of the checkpoint's fills."""
    if name in scheme.converters:
        return scheme.converters[name](tensor, shape)
    if name in scheme.ignored:
        mark_used(tensor)
        return {}
    return {name: tensor}


class StoredMethod:
    """It only holds parameters while they load. A plugin then converts the layer, and the backend computes."""

    matrices: dict[str, StoredMatrix]  # by the name that the weight has when it is not quantised
    _loaded: set[tuple[str, Any, int | None]]  # each parameter's name, with a part of it and an expert
    _load: Callable[..., Any]  # vLLM's loader

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise RuntimeError("no plugin converted a quantised layer")

    def missing(self, layer: nn.Module) -> Iterator[str]:
        """The tensors that the checkpoint lacked."""
        raise NotImplementedError

    def _add_placeholders(self, layer: nn.Module, matrix: StoredMatrix, load: Callable[..., Any]) -> None:
        """vLLM hands a tensor to the parameter of its name, so a tensor that fills none needs an empty one."""
        for name in dict.fromkeys([*matrix.scheme.converters, *matrix.scheme.ignored, *matrix.scheme.whole]):
            if name not in matrix.scheme.tensors:
                layer.register_parameter(matrix.prefix + name, empty := nn.Parameter(torch.empty(0), False))
                set_weight_attrs(empty, {"weight_loader": partial(load, layer, matrix, name)})

    def _destination(self, layer: nn.Module, matrix: StoredMatrix, name: str, tensor: Tensor) -> nn.Parameter:
        """The parameter for a tensor. It takes the tensor's type, if the scheme keeps that."""
        parameter = layer.get_parameter(key := matrix.prefix + name)
        if matrix.scheme.tensors[name].keeps_type and parameter.dtype != tensor.dtype:
            is_empty = not any(loaded == key for loaded, _, _ in self._loaded)
            parameter.data = parameter.data.to(tensor.dtype if is_empty else torch.float32)
        return parameter


@register_weight_loader_v2_supported_method
class StoredLinear(StoredMethod, LinearMethodBase):
    """For a linear layer, an embedding or an output layer."""

    def __init__(self, scheme: WeightScheme) -> None:
        self._scheme, self._loaded = scheme, set()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        ranks = input_size // input_size_per_partition
        matrix = StoredMatrix(
            scheme=self._scheme,
            parts=tuple(output_partition_sizes),
            inputs=input_size_per_partition,
            splits_outputs=sum(output_partition_sizes) != output_size,
            input_share=(layer.tp_rank if ranks > 1 else 0, ranks),
            pads_outputs=hasattr(layer, "org_vocab_size"),
        )
        self.matrices, self._load = {"weight": matrix}, extra["weight_loader"]
        layer.logical_widths, layer.orig_dtype, layer.weight_block_size = output_partition_sizes, params_dtype, None
        for name in self._scheme.tensors:
            if _strategy(tensor := matrix.held(name)) == "block":
                layer.weight_block_size = [tensor.outputs, tensor.inputs]
            kind, axes = PARAMETERS[_strategy(tensor)]
            data, load = (
                torch.empty(matrix.shape_of(name), dtype=tensor.dtype),
                partial(self._fill, layer, matrix, name),
            )
            layer.register_parameter(name, kind(data=data, weight_loader=load, **axes))
        self._add_placeholders(layer, matrix, self._fill)

    def _fill(
        self,
        layer: Any,
        matrix: StoredMatrix,
        source: str,
        param: Tensor,
        loaded_weight: Tensor,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        shard_id = shard_id_in(layer, rest, keywords)
        shape, filled = whole_shape(layer, shard_id), [source]
        if source in matrix.scheme.whole:
            if param.numel() and not torch.equal(param.data, loaded_weight.to(param)):
                raise ValueError("it differs from that of another layer which reads the same input")
            param.data = loaded_weight.to(param, copy=True)
        else:
            filled = list(tensors := converted(matrix.scheme, source, loaded_weight, shape))
            for name, tensor in tensors.items():
                tensor = matrix.fitted(name, tensor, shape)
                self._load(self._destination(layer, matrix, name, tensor), tensor, *rest, **keywords)
        self._loaded |= {(name, part, None) for name in filled for part in parts_in(layer, shard_id)}

    def missing(self, layer: nn.Module) -> Iterator[str]:
        parts = outputs_by_part(layer)
        for name in self.matrices["weight"].parameters:
            if absent := [part for part in parts if (name, part, None) not in self._loaded]:
                yield name if len(absent) == len(parts) else f"{name} (its part {absent[0]})"

    def add_bias(self, layer: nn.Module) -> None:
        """Gives a loaded layer the bias that its format has folded into other tensors."""
        if self._scheme.bias is None or getattr(layer, "bias", None) is not None:
            return
        if (bias := self._scheme.bias(self.matrices["weight"].tensors(dict(layer.named_parameters())))) is not None:
            layer.bias = nn.Parameter(bias, requires_grad=False)

    def embedding(self, *_: Any) -> Tensor:
        """vLLM asks that an embedding's method has this."""
        return self.apply()

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantised output layer has tensors of its own."""
        return layer


class StoredExperts(StoredMethod, FusedMoEMethodBase):
    def __init__(self, scheme: WeightScheme, layer: RoutedExperts) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self._scheme, self._loaded = scheme, set()

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        if self._scheme.whole:
            raise Refusal(
                f"the experts of {layer.layer_name} need {self._scheme.whole[0]}, which only a linear layer can have"
            )
        inner, ranks, scheme = intermediate_size_per_partition, layer.moe_config.tp_size, self._scheme
        gate_up = StoredMatrix(scheme=scheme, parts=(inner, inner), inputs=hidden_size, prefix="w13_")
        share = layer.moe_config.tp_rank, ranks
        down = StoredMatrix(scheme=scheme, parts=(hidden_size,), inputs=inner, input_share=share, prefix="w2_")
        self.matrices, self._load = {"w13_weight": gate_up, "w2_weight": down}, extra["weight_loader"]
        for matrix in (gate_up, down):
            for name in scheme.tensors:
                data = torch.empty(num_experts, *matrix.shape_of(name), dtype=matrix.held(name).dtype)
                layer.register_parameter(matrix.prefix + name, parameter := nn.Parameter(data, requires_grad=False))
                load = partial(self._fill, layer, matrix, name)
                set_weight_attrs(parameter, {"weight_loader": load, "quant_method": _strategy(matrix.held(name))})
            self._add_placeholders(layer, matrix, self._fill)
            if layer.moe_config.has_bias:
                bias = nn.Parameter(torch.empty(num_experts, sum(matrix.parts), dtype=params_dtype), False)
                layer.register_parameter(matrix.prefix + "bias", bias)
                set_weight_attrs(bias, {"weight_loader": self._load})

    def _fill(
        self,
        layer: Any,
        matrix: StoredMatrix,
        source: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if shard_id is None:
            return self._fill_all(layer, matrix, source, loaded_weight)
        if layer.expert_map is not None and layer.expert_map[expert_id] < 0:
            return False
        shape = whole_shape(layer, shard_id)
        for name, tensor in converted(matrix.scheme, source, loaded_weight, shape).items():
            tensor = matrix.fitted(name, tensor, shape)
            # vLLM chooses how to divide a tensor by its name. Under this one, it follows the parameter's strategy.
            self._load(self._destination(layer, matrix, name, tensor), tensor, "scale", shard_id, expert_id)
            self._loaded.add((matrix.prefix + name, shard_id, expert_id))
        return True

    def _fill_all(self, layer: Any, matrix: StoredMatrix, source: str, share: Tensor) -> bool:
        """gpt-oss's class cuts out this rank's share of all experts itself."""
        shape, experts = (sum(matrix.parts), matrix.inputs), self._local_experts(layer)
        if len(share) != len(experts):
            raise ValueError(f"it has {len(share)} experts for this rank, and should have {len(experts)}")
        for index, expert in enumerate(experts):
            for name, tensor in converted(matrix.scheme, source, share[index], shape).items():
                self._destination(layer, matrix, name, tensor).data[index] = matrix.fitted(name, tensor, shape)
                self._loaded |= {(matrix.prefix + name, part, expert) for part in PROJECTIONS}
        return True

    def _local_experts(self, layer: Any) -> list[int]:
        if layer.expert_map is None:
            return list(range(layer.moe_config.num_experts))
        return [expert for expert, index in enumerate(layer.expert_map.tolist()) if index >= 0]

    def missing(self, layer: nn.Module) -> Iterator[str]:
        experts = self._local_experts(layer)
        for part, projection in PROJECTIONS.items():
            prefix = "w2_" if part == "w2" else "w13_"
            for name in self._scheme.tensors:
                if absent := [expert for expert in experts if (prefix + name, part, expert) not in self._loaded]:
                    yield f"{name} (of expert {absent[0]}'s {projection} projection)"

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels would read it."""
