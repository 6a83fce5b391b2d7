"""Parameters for the tensors that a format's `WeightScheme` describes. vLLM's loaders fill and shard them."""

from collections.abc import Mapping
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import set_weight_attrs

from runner_strategies import Refusal, StoredTensor, Weight, WeightScheme

# By what one element covers, in vLLM's words: the class of a linear layer's parameter, and the axes that ranks divide.
PARAMETERS: dict[str, tuple[type, dict[str, int]]] = {
    "tensor": (PerTensorScaleParameter, {}),
    "channel": (ChannelQuantScaleParameter, {"output_dim": 0}),
    "group": (ModelWeightParameter, {"output_dim": 0, "input_dim": 1}),
    "block": (BlockQuantScaleParameter, {"output_dim": 0, "input_dim": 1}),
}


def _strategy(tensor: StoredTensor) -> str:
    if tensor.outputs is None:
        return "tensor"
    if tensor.outputs > 1:
        return "block"
    return "channel" if tensor.inputs is None else "group"


@frozen
class StoredMatrix:
    """This rank's part of one weight, which may join several of the checkpoint's along its outputs."""

    scheme: WeightScheme
    parts: tuple[int, ...]  # the outputs of each
    inputs: int
    prefix: str = ""  # of the parameters' names

    @property
    def parameters(self) -> dict[str, StoredTensor]:
        return {self.prefix + name: tensor for name, tensor in self.scheme.tensors.items()}

    def shape_of(self, tensor: StoredTensor) -> tuple[int, ...]:
        if tensor.outputs is None:
            return (len(self.parts),)
        if any(part % tensor.outputs for part in self.parts[:-1]):
            raise Refusal(
                f"scales in blocks of {tensor.outputs} do not divide a fused layer's outputs, {list(self.parts)}"
            )
        return -(-sum(self.parts) // tensor.outputs), -(-self.inputs // (tensor.inputs or self.inputs))

    def refuse_split_blocks(self, *, outputs: bool, inputs: bool) -> None:
        """The flags say which axes are divided between ranks. An element cannot belong to two ranks."""
        for name, tensor in self.parameters.items():
            for divided, size, block in (
                (outputs, self.parts[-1], tensor.outputs),
                (inputs, self.inputs, tensor.inputs),
            ):
                if divided and block and size % block:
                    raise Refusal(f"a rank's share of a layer is {size} wide, which splits {name}'s blocks of {block}")

    def read(self, parameters: Mapping[str, Tensor]) -> Weight:
        tensors = {}
        for name, stored in self.scheme.tensors.items():
            data = parameters[self.prefix + name].view(-1, *self.shape_of(stored))
            if stored.outputs is None:  # one element for each part becomes one for each output
                data = torch.cat([data[:, [index]].expand(-1, size) for index, size in enumerate(self.parts)], 1)
                data = data[..., None]
            tensors[name] = data
        return self.scheme.read(tensors)

    def accept_ignored(self, layer: nn.Module) -> None:
        for name in self.scheme.ignored:
            parameter = nn.Parameter(torch.zeros(1, dtype=torch.int32), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": lambda *_, **__: True})
            layer.register_parameter(self.prefix + name, parameter)


class StoredMethod:
    """It only holds parameters while they load. A plugin then converts the layer, and the backend computes."""

    matrices: dict[str, StoredMatrix]  # by the name that the weight has when it is not quantised

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise RuntimeError("no plugin converted a quantised layer")


@register_weight_loader_v2_supported_method
class StoredLinear(StoredMethod, LinearMethodBase):
    def __init__(self, scheme: WeightScheme) -> None:
        self._scheme = scheme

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
        matrix = StoredMatrix(self._scheme, tuple(output_partition_sizes), input_size_per_partition)
        matrix.refuse_split_blocks(outputs=sum(matrix.parts) != output_size, inputs=matrix.inputs != input_size)
        self.matrices = {"weight": matrix}
        layer.logical_widths, layer.orig_dtype, layer.weight_block_size = output_partition_sizes, params_dtype, None
        for name, tensor in matrix.parameters.items():
            if _strategy(tensor) == "block":
                layer.weight_block_size = [tensor.outputs, tensor.inputs]
            kind, axes = PARAMETERS[_strategy(tensor)]
            data = torch.empty(matrix.shape_of(tensor), dtype=tensor.dtype)
            layer.register_parameter(name, kind(data=data, weight_loader=extra["weight_loader"], **axes))
        matrix.accept_ignored(layer)


class StoredExperts(StoredMethod, FusedMoEMethodBase):
    def __init__(self, scheme: WeightScheme, layer: RoutedExperts) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self._scheme = scheme

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        *_: Any,
        **extra: Any,
    ) -> None:
        inner, is_divided = intermediate_size_per_partition, layer.moe_config.tp_size > 1
        gate_up = StoredMatrix(self._scheme, (inner, inner), hidden_size, "w13_")
        down = StoredMatrix(self._scheme, (hidden_size,), inner, "w2_")
        down.refuse_split_blocks(outputs=False, inputs=is_divided)
        self.matrices = {"w13_weight": gate_up, "w2_weight": down}
        for matrix in (gate_up, down):
            for name, tensor in matrix.parameters.items():
                data = torch.empty(num_experts, *matrix.shape_of(tensor), dtype=tensor.dtype)
                layer.register_parameter(name, parameter := nn.Parameter(data, requires_grad=False))
                set_weight_attrs(
                    parameter, {"weight_loader": extra["weight_loader"], "quant_method": _strategy(tensor)}
                )
            matrix.accept_ignored(layer)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels would read it."""
