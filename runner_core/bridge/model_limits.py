"""Kinds of model and checkpoint that are refused at start-up."""

from pathlib import Path

from vllm.config import ModelConfig


def unsupported_model(model: ModelConfig) -> dict[str, object]:
    """The name of each kind, and whether this model is of it."""
    return {
        f"the encoder-decoder model {model.architecture}": model.is_encoder_decoder,
        f"the multimodal model {model.architecture}": model.is_multimodal_model or model.uses_mrope,
        f"pooling with {model.architecture}": model.runner_type == "pooling",
        f"the Mamba-style model {model.architecture}": model.is_hybrid or model.is_attention_free,
        f"the diffusion model {model.architecture}": model.is_diffusion,
        f"{model.quantization} quantisation": model.quantization not in (None, "fp8", "compressed-tensors"),
        "quantising while loading (--quantization-config)": model.quantization_config,
        "ModelSlim checkpoints": any(Path(model.model).glob("quant_model_description*.json")),
    }
