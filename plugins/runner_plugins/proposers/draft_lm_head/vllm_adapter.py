"""Rounds the drafter's output layer. The target keeps its own, so only the drafts can change."""

from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from runner_plugins.formats.online import NVFP4_GROUP, WIDE_FLOATS, round_to_8_bits, round_to_nvfp4
from runner_plugins.layers.dense.vllm_adapter import VocabularyMethod
from runner_plugins.layers.modules import BackendLinear
from runner_strategies import DraftModule, Loader, Plugin, Refusal

OUTPUT_LAYERS = "lm_head", "head"  # DeepSeek's prediction layers each have the second


def _rounded_copy(kind: str, layer: Any) -> nn.Module:
    matrix = getattr(layer, "weight", None)
    if matrix is None or matrix.dtype not in WIDE_FLOATS:
        raise Refusal("the output layer is quantised already; drop draft_lm_head_quantization")
    if kind == "nvfp4" and matrix.shape[1] % NVFP4_GROUP:
        raise Refusal(f"draft_lm_head_quantization = nvfp4 needs a hidden size that {NVFP4_GROUP} divides")
    rounded = copy(layer)  # it keeps the layer's share of the vocabulary
    rounded._parameters = dict(layer._parameters)
    weight = round_to_nvfp4(matrix.data) if kind == "nvfp4" else round_to_8_bits(matrix.data, torch.float8_e4m3fn)
    rounded.draft_weight, rounded.weight = weight, nn.Parameter(weight.values[0], requires_grad=False)
    result: nn.Module = rounded
    return result


def adapt_draft(draft: DraftModule, config: Any, **_: Any) -> DraftModule:
    if kind := config.speculative_config.draft_lm_head_quantization:
        copy_of = cache(partial(_rounded_copy, kind))
        for module in list(draft.module.modules()):
            for name in OUTPUT_LAYERS:
                if isinstance(layer := getattr(module, name, None), VocabParallelEmbedding):
                    setattr(module, name, copy_of(layer))
    return draft


def convert_layer(plugin: Plugin, layer: Any, loader: Loader, **_: Any) -> nn.Module | None:
    if (weight := vars(layer).pop("draft_weight", None)) is None:
        return None
    layer.weight.data = layer.weight.new_empty(0)
    layer.quant_method = VocabularyMethod(BackendLinear(plugin.backend, loader.prepare(weight), None))
    converted: nn.Module = layer
    return converted
