"""Kinds of model and checkpoint that are refused at start-up."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig

from runner_core.bridge.model.config_keys import rope_settings

FORMATS = (None, "fp8", "compressed-tensors")


def unsupported_model(model: ModelConfig) -> dict[str, object]:
    """The name of each kind, and whether this model is of it."""
    return {
        f"the encoder-decoder model {model.architecture}": model.is_encoder_decoder,
        f"the multimodal model {model.architecture}": model.is_multimodal_model or model.uses_mrope,
        f"pooling with {model.architecture}": model.runner_type == "pooling",
        f"the Mamba-style model {model.architecture}": model.is_hybrid or model.is_attention_free,
        f"the diffusion model {model.architecture}": model.is_diffusion,
        f"DeepSeek V4 ({model.architecture})": model.architecture.startswith("DeepseekV4"),
        **unsupported_format(model),
        **_unsupported_attention(model.hf_text_config, model.max_model_len),
        **_length_dependent_rope(model.hf_text_config, model.max_model_len),
    }


def unsupported_format(model: ModelConfig) -> dict[str, object]:
    """These hold for a drafter too."""
    return {
        f"{model.quantization} quantisation": model.quantization not in FORMATS,
        "quantising while loading (--quantization-config)": model.quantization_config and model.quantization in FORMATS,
        "ModelSlim checkpoints": any(Path(model.model).glob("quant_model_description*.json")),
    }


def _unsupported_attention(config: Any, length: int) -> dict[str, object]:
    """transformers does these with a mask, and vLLM's backend for it drops every mask."""
    chunk = getattr(config, "attention_chunk_size", None) or length
    chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return {
        f"chunked attention beyond attention_chunk_size; lower --max-model-len to {chunk}": chunked and length > chunk,
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
        "is_causal=False": getattr(config, "is_causal", True) is False,
    }


def _length_dependent_rope(config: Any, length: int) -> dict[str, object]:
    """Beyond the trained length, transformers rotates every token anew as a text grows. Cached keys cannot follow."""
    found: dict[str, object] = {}
    for rope in rope_settings(config):
        kind = rope.get("rope_type")
        if kind == "dynamic" and "alpha" not in rope:
            trained = config.max_position_embeddings
        elif kind == "longrope" and rope["short_factor"] != rope["long_factor"]:
            trained = rope["original_max_position_embeddings"]
        else:
            continue
        found[f"rope_type={kind} beyond the trained length; lower --max-model-len to {trained}"] = length > trained
    return found
