"""The text model inside a multimodal checkpoint.

With `--language-model-only`, or limits of zero, vLLM's class puts a placeholder where each tower would be.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.model_executor.models.utils import StageMissingLayer, WeightsMapper


def language_model(model: Any) -> Any:
    """Returns the module that has the decoder as `model`, and its `lm_head`. In a text model, that is the model."""
    inner = getattr(model, "language_model", None) if supports_multimodal(model) else None
    return inner if hasattr(inner, "lm_head") else model


def share_tying(model: ModelConfig) -> None:
    """transformers reads `tie_word_embeddings` from the outer config, and some of vLLM's classes from the text's."""
    if hasattr(model.hf_config, "tie_word_embeddings"):
        model.hf_text_config.tie_word_embeddings = model.hf_config.tie_word_embeddings


def outside_towers(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Returns those of a checkpoint's tensors that do not belong to a tower which was left out."""
    towers = tuple(f"{name}." for name, layer in model.named_modules() if isinstance(layer, StageMissingLayer))
    if not towers:
        return list(names)
    mapper = getattr(model, "hf_to_vllm_mapper", None) or WeightsMapper()
    return [name for name in names if not any(own.startswith(towers) for own in mapper.apply_list([name]))]
