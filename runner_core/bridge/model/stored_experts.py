"""The parameters of a layer's quantised experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.utils import set_weight_attrs

from runner_core.bridge.model.stored_matrix import StoredMatrix
from runner_core.bridge.model.stored_shapes import whole_shape
from runner_core.bridge.model.stored_weights import StoredMethod, converted, strategy_of
from runner_strategies import Refusal, WeightScheme

PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
UNGATED_PROJECTIONS = {"w1": "up", "w2": "down"}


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
        parts = (inner, inner) if layer.moe_config.is_act_and_mul else (inner,)
        gate_up = StoredMatrix(scheme=scheme, parts=parts, inputs=hidden_size, prefix="w13_")
        share = layer.moe_config.tp_rank, ranks
        down = StoredMatrix(scheme=scheme, parts=(hidden_size,), inputs=inner, input_share=share, prefix="w2_")
        self.matrices, self._load = {"w13_weight": gate_up, "w2_weight": down}, extra["weight_loader"]
        for matrix in (gate_up, down):
            for name in scheme.tensors:
                data = torch.empty(num_experts, *matrix.shape_of(name), dtype=matrix.held(name).dtype)
                layer.register_parameter(matrix.prefix + name, parameter := nn.Parameter(data, requires_grad=False))
                load = partial(self._fill, layer, matrix, name)
                set_weight_attrs(parameter, {"weight_loader": load, "quant_method": strategy_of(matrix.held(name))})
            self._add_placeholders(layer, matrix, self._fill)
            if layer.moe_config.has_bias:
                bias = nn.Parameter(torch.empty(num_experts, sum(matrix.parts), dtype=params_dtype), False)
                layer.register_parameter(matrix.prefix + "bias", bias)
                set_weight_attrs(bias, {"weight_loader": partial(self._fill_bias, layer, matrix)})

    def _fill(
        self,
        layer: Any,
        matrix: StoredMatrix,
        source: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if layer.expert_map is not None and layer.expert_map[expert_id] < 0:
            return False
        shape = whole_shape(layer, shard_id)
        for name, tensor in converted(matrix.scheme, source, loaded_weight, shape).items():
            tensor = matrix.fitted(name, tensor, shape)
            # vLLM chooses how to divide a tensor by its name. Under this one, it follows the parameter's strategy.
            self._load(self._destination(layer, matrix, name, tensor), tensor, "scale", shard_id, expert_id)
            self._loaded.add((matrix.prefix + name, shard_id, expert_id))
        return True

    def _fill_bias(self, layer: Any, matrix: StoredMatrix, *arguments: Any, **keywords: Any) -> Any:
        return self._load(*arguments, **keywords)

    def _local_experts(self, layer: Any) -> list[int]:
        if layer.expert_map is None:
            return list(range(layer.moe_config.num_experts))
        return [expert for expert, index in enumerate(layer.expert_map.tolist()) if index >= 0]

    def missing(self, layer: nn.Module) -> Iterator[str]:
        experts = self._local_experts(layer)
        for part, projection in (PROJECTIONS if self.moe.is_act_and_mul else UNGATED_PROJECTIONS).items():
            prefix = "w2_" if part == "w2" else "w13_"
            for name in self._scheme.tensors:
                if absent := [expert for expert in experts if (prefix + name, part, expert) not in self._loaded]:
                    yield f"{name} (of expert {absent[0]}'s {projection} projection)"

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels would read it."""


class GptOssExperts(StoredExperts):
    """gpt-oss's class cuts out a rank's share of all experts itself, in whole groups of inputs.

    The last ranks may get fewer groups than the others. They are padded with zeros.
    """

    def __init__(self, scheme: WeightScheme, layer: RoutedExperts) -> None:
        if scheme.converters:
            raise Refusal("vLLM's class for gpt-oss loads its experts in MXFP4 or in 16 bits, and cannot convert them")
        super().__init__(scheme, layer)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        group = max(tensor.inputs or 1 for tensor in self._scheme.tensors.values())
        return hidden_size, -(-intermediate_size_per_partition // group) * group

    def _unpadded(self, layer: Any, matrix: StoredMatrix) -> StoredMatrix:
        config = layer.moe_config
        padded = config.intermediate_size_per_partition
        width = min(max(config.intermediate_size - config.tp_rank * padded, 0), padded)
        return evolve(matrix, inputs=width) if matrix.prefix == "w2_" else evolve(matrix, parts=(width, width))

    def _fill(self, layer: Any, matrix: StoredMatrix, source: str, param: Tensor, share: Tensor, **_: Any) -> bool:  # type: ignore[override]
        if share.dtype != param.dtype:
            raise ValueError(f"it has the type {share.dtype}, and should have {param.dtype}")
        _copy_padded(param, share, self._unpadded(layer, matrix).shape_of(source))
        experts = self._local_experts(layer)
        self._loaded |= {(matrix.prefix + source, part, expert) for part in PROJECTIONS for expert in experts}
        return True

    def _fill_bias(self, layer: Any, matrix: StoredMatrix, *arguments: Any, **keywords: Any) -> Any:
        param, share = arguments
        _copy_padded(param, share, (sum(self._unpadded(layer, matrix).parts),))


def _copy_padded(parameter: Tensor, share: Tensor, shape: tuple[int, ...]) -> None:
    if list(share.shape) != (expected := [len(parameter), *shape]):
        raise ValueError(f"this rank's share of it has the shape {list(share.shape)}, and should have {expected}")
    parameter.data.zero_()[tuple(map(slice, expected))] = share


def experts_method(scheme: WeightScheme, layer: RoutedExperts) -> StoredExperts:
    return (GptOssExperts if type(layer).__name__ == "GptOssRoutedExperts" else StoredExperts)(scheme, layer)
