"""Parameters for the tensors that a format's `WeightScheme` describes.

Each of the checkpoint's tensors is converted and checked here. vLLM's loaders then take this rank's share of it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import BlockQuantScaleParameter, ChannelQuantScaleParameter, ModelWeightParameter
from vllm.model_executor.utils import set_weight_attrs

from runner_core.bridge.model.stored_matrix import Shape, StoredMatrix
from runner_core.bridge.model.stored_shapes import outputs_by_part, parts_in, shard_id_in, whole_shape
from runner_core.bridge.model.unused_tensors import mark_used
from runner_strategies import StoredTensor, WeightScheme

# By what one element covers, in vLLM's words: the class of a linear layer's parameter, and the axes that ranks divide.
PARAMETERS: dict[str, tuple[type, dict[str, int]]] = {
    "channel": (ChannelQuantScaleParameter, {"output_dim": 0}),
    "group": (ModelWeightParameter, {"output_dim": 0, "input_dim": 1}),
    "block": (BlockQuantScaleParameter, {"output_dim": 0, "input_dim": 1}),
}


def strategy_of(tensor: StoredTensor) -> str:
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
                empty = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)
                layer.register_parameter(matrix.prefix + name, empty)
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
            if strategy_of(tensor := matrix.held(name)) == "block":
                layer.weight_block_size = [tensor.outputs, tensor.inputs]
            kind, axes = PARAMETERS[strategy_of(tensor)]
            data = torch.empty(matrix.shape_of(name), dtype=tensor.dtype)
            load = partial(self._fill, layer, matrix, name)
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
