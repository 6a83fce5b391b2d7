"""Leaving embeddings and output layers in the checkpoint's mapped file until they are rounded or packed.

Such a table can be half of a small model, and a copy of it would be held beside the result. Whatever still reads the
file at the end is copied, so a loaded model does not depend on its checkpoint.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from runner_core.bridge.model.stored_shapes import whole_shape
from runner_core.bridge.model.unused_tensors import mark_used

# The other values of `--load-format` may hand out a buffer that they fill again.
MAPPING_LOAD_FORMATS = "auto", "hf", "safetensors"


def _map_or_copy(layer: Any, copy: Callable[[Tensor, Tensor], None], param: Any, loaded_weight: Tensor) -> None:
    """vLLM's loader copies if the table needs padding or another type, and it reports a wrong shape."""
    shard = layer.shard_indices
    if loaded_weight.shape == whole_shape(layer, None) and loaded_weight.is_contiguous():
        rows = loaded_weight[shard.org_vocab_start_index : shard.org_vocab_end_index]
        if (rows.shape, rows.dtype, rows.device) == (param.shape, param.dtype, param.device):
            mark_used(rows)
            param.data, param.is_mapped = rows, True
            return
    copy(param, loaded_weight)


def _is_plain_table(layer: nn.Module) -> bool:
    """A subclass may load its weight in a way of its own."""
    is_table = type(layer) in (VocabParallelEmbedding, ParallelLMHead)
    return is_table and isinstance(layer.quant_method, UnquantizedEmbeddingMethod)


@contextmanager
def mapping_tables(model: nn.Module, load_format: str) -> Iterator[None]:
    """Within it, the model's unquantised tables take the checkpoint's tensors as they are, where those fit."""
    tables = filter(_is_plain_table, model.modules()) if load_format in MAPPING_LOAD_FORMATS else ()
    layers: dict[Any, nn.Module] = {layer.weight: layer for layer in tables}  # tied layers have one weight
    loaders = {parameter: parameter.weight_loader for parameter in layers}
    for parameter, layer in layers.items():
        parameter.weight_loader = partial(_map_or_copy, layer, loaders[parameter])
    yield
    for parameter, loader in loaders.items():
        parameter.weight_loader = loader


def is_mapped(parameter: Tensor) -> bool:
    return getattr(parameter, "is_mapped", False)


def copy_mapped_tables(module: nn.Module) -> None:
    """Gives each of the module's mapped tables memory of its own."""
    for parameter in filter(is_mapped, module.parameters()):
        parameter.data = parameter.data.clone()
        vars(parameter).pop("is_mapped")
