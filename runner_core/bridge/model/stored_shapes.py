"""The shape that a checkpoint's matrix must have. vLLM's loaders accept one that is too large, and pad experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from runner_core.bridge.model.stored_matrix import Shape

# A subclass may load its weights in a way of its own.
PLAIN_LAYERS = ReplicatedLinear, ColumnParallelLinear, MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear


def outputs_by_part(layer: Any) -> dict[Any, int]:
    """The outputs of each matrix that a layer joins, before ranks divide them, by vLLM's `shard_id`."""
    if isinstance(layer, RoutedExperts):
        width = layer.moe_config.intermediate_size
        return {"w1": width, "w3": width, "w2": layer.hidden_size}
    if isinstance(layer, QKVParallelLinear):
        keys, values = (layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size))
        return {"q": layer.total_num_heads * layer.head_size, "k": keys, "v": values}
    if isinstance(layer, MergedColumnParallelLinear):
        return dict(enumerate(layer.output_sizes))
    return {None: layer.org_vocab_size if isinstance(layer, VocabParallelEmbedding) else layer.output_size}


def parts_in(layer: nn.Module, shard_id: Any) -> tuple[Any, ...]:
    """The parts that one tensor fills. A checkpoint may have them fused already."""
    if shard_id is None:
        return tuple(outputs_by_part(layer))
    return shard_id if isinstance(shard_id, tuple) else (shard_id,)


def whole_shape(layer: Any, shard_id: Any) -> Shape:
    outputs = outputs_by_part(layer)
    if isinstance(layer, RoutedExperts):
        return outputs[shard_id], outputs["w1" if shard_id == "w2" else "w2"]
    inputs = layer.embedding_dim if isinstance(layer, VocabParallelEmbedding) else layer.input_size
    return sum(outputs[part] for part in parts_in(layer, shard_id)), inputs


def shard_id_in(layer: nn.Module, rest: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The `shard_id` among the arguments that follow the tensor in a call of a weight loader."""
    position = 1 if isinstance(layer, RoutedExperts) else 0  # the experts' loader takes the weight's name first
    return rest[position] if len(rest) > position else keywords.get("shard_id", keywords.get("loaded_shard_id"))


def _load_checked(
    layer: nn.Module, load: Callable[..., Any], param: Tensor, loaded_weight: Tensor, *rest: Any, **keywords: Any
) -> Any:
    shard_id = shard_id_in(layer, rest, keywords)
    if not loaded_weight.is_floating_point() or loaded_weight.itemsize == 1:
        raise ValueError(f"it has the type {loaded_weight.dtype}, but the layer is not described as quantised")
    # Mamba2 brings a loader that repeats a group for each rank, so its layer is wider than the checkpoint's.
    is_layers_own = getattr(load, "__self__", None) is layer
    if is_layers_own and loaded_weight.dim() == 2 and loaded_weight.shape != (shape := whole_shape(layer, shard_id)):
        raise ValueError(f"it has the shape {list(loaded_weight.shape)}, and should have {list(shape)}")
    return load(param, loaded_weight, *rest, **keywords)


def check_unquantized(layer: nn.Module) -> None:
    """Makes the loaders of a layer's unquantised weights check their shape and type."""
    if type(layer) not in (*PLAIN_LAYERS, RoutedExperts):
        return
    names = ("w13_weight", "w2_weight") if type(layer) is RoutedExperts else ("weight",)
    for name in names:
        parameter: Any = getattr(layer, name, None)
        if hasattr(parameter, "weight_loader"):
            parameter.weight_loader = partial(_load_checked, layer, parameter.weight_loader)
