"""Changes to a loaded model, where vLLM's own class for it computes something else than transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import extract_layer_index

from runner_core.bridge.model.multimodal import language_model


def correct(model: nn.Module, config: Any) -> None:
    _set_windows(model, config)
    _tie_head(language_model(model), config)
    for layer in model.modules():
        if type(layer).__name__ == "Gemma3nSelfDecoder":
            layer.forward = partial(_with_layer_embeddings, layer, layer.forward)
        elif getattr(layer, "dual_stream", None):  # a stream cannot stay forked from one piece of a graph to the next
            layer.dual_stream = None  # type: ignore[assignment]


def _set_windows(model: nn.Module, config: Any) -> None:
    """Sets each sliding layer's window from the config. vLLM's Qwen3 sets none, and its Cohere adds one token."""
    layer_types = getattr(config, "layer_types", None) or ()
    if "sliding_attention" not in layer_types or not getattr(config, "sliding_window", None):
        return
    for layer in model.modules():
        if isinstance(layer, Attention) and layer_types[extract_layer_index(layer.layer_name)] == "sliding_attention":
            layer.sliding_window = config.sliding_window


def _tie_head(model: Any, config: Any) -> None:
    """Ties `lm_head` to the embedding where vLLM's class ignored `tie_word_embeddings` and left the head unloaded."""
    head = getattr(model, "lm_head", None)
    embedding = getattr(getattr(model, "model", None), "embed_tokens", None)
    is_tied = getattr(config, "tie_word_embeddings", False) and isinstance(embedding, VocabParallelEmbedding)
    if is_tied and head is not None and getattr(head, "missing_tensors", None) == ["weight"]:
        head.missing_tensors.clear()
        model.lm_head = head.tie_weights(embedding)


def _with_layer_embeddings(decoder: Any, forward: Callable[..., Any], input_ids: Tensor, **rest: Any) -> Any:
    """Gemma 3n has an embedding for each layer, which vLLM looks up only in its multimodal class."""
    embeddings = decoder.get_per_layer_input_embeddings(input_ids).unflatten(1, (decoder.config.num_hidden_layers, -1))
    return forward(input_ids, **{**rest, "per_layer_inputs": embeddings})
