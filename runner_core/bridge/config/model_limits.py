"""Kinds of model and checkpoint that the core cannot run without a plugin."""

from typing import Any

from vllm.config import ModelConfig

from runner_core import registry
from runner_core.bridge.config.features import Feature, Features
from runner_core.bridge.model.config_keys import rope_settings
from runner_core.profile.structure import canonical
from runner_core.versions import installed_vllm

# By model type, what vLLM's class computes with kernels of its own, and transformers' code cannot do through vLLM.
OWN_LAYERS = {
    "ergo": "experts that normalise their outputs",
    "hy_v4": "hyper-connections and gated sparse attention",
    "inkling_text": "relative position biases and convolutions inside attention",
    "longcat_flash": "experts that pass their input through",
    "qwen4_exp_text": "hyper-connections, n-gram embeddings and block-sparse attention",
    "zaya": "convolutions inside attention",
}


def model_features(model: ModelConfig) -> Features:
    name = model.architecture
    yield Feature("encoder_decoder", f"the encoder-decoder model {name}", model.is_encoder_decoder)
    media = f"images, audio or video for the multimodal model {name}; pass --language-model-only to serve its text"
    yield Feature("multimodal", media, model.supports_multimodal_inputs)
    yield Feature("pooling", f"pooling with {name}", model.runner_type == "pooling")
    # vLLM looks for the layers' types in the outer config only.
    attends_only = set(getattr(model.hf_text_config, "layer_types", None) or ()) == {"full_attention"}
    is_recurrent = (model.is_hybrid and not attends_only) or model.is_attention_free
    yield Feature("recurrent_layers", f"the Mamba-style model {name}", is_recurrent)
    yield Feature("diffusion", f"the diffusion model {name}", model.is_diffusion)
    yield Feature("deepseek_v4", f"DeepSeek V4 ({name})", name.startswith("DeepseekV4"))
    family = model.hf_text_config.model_type
    yield Feature(f"model_type={family}", f"{name}, which has {OWN_LAYERS.get(family)}", family in OWN_LAYERS)
    has_only_gpu_classes = family == "kimi_linear" and installed_vllm() == "0.35"
    yield Feature(f"model_type={family}", f"{name} with vLLM 0.35; install 0.36", has_only_gpu_classes)
    yield from format_features(model)
    yield from _attention_features(model.hf_text_config, model.max_model_len)
    yield from _length_dependent_rope(model.hf_text_config, model.max_model_len)


def format_plugin(model: ModelConfig) -> Any:
    """The class of the plugin that reads the model's weights, or None if they need none or none is installed."""
    method = model.quantization
    return registry.load(canonical(method), "format") if method and method in registry.format_names() else None


def format_features(model: ModelConfig) -> Features:
    """These apply to a drafter too."""
    method, is_known = model.quantization, model.quantization in (None, *registry.format_names())
    yield Feature(f"quantization={method}", f"{method} quantisation", not is_known)
    asks = model.quantization_config and is_known
    yield Feature("online_quantization", "quantising while loading (--quantization-config)", asks)


def _attention_features(config: Any, length: int) -> Features:
    """transformers does these with a mask, and vLLM's backend for it drops every mask."""
    chunk = getattr(config, "attention_chunk_size", None) or length
    is_latent = getattr(config, "kv_lora_rank", None)  # a `HeadSite` describes its chunks, and a `LatentSite` cannot
    chunked = is_latent and "chunked_attention" in (getattr(config, "layer_types", None) or ())
    advice = f"lower --max-model-len to {chunk}"
    yield Feature(
        "chunked_attention", f"chunked attention beyond attention_chunk_size; {advice}", chunked and length > chunk
    )
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    yield Feature("bidirectional_attention", "use_bidirectional_attention", bidirectional)
    yield Feature("bidirectional_attention", "is_causal=False", getattr(config, "is_causal", True) is False)


def _length_dependent_rope(config: Any, length: int) -> Features:
    """Beyond the trained length, transformers rotates every token again as a text grows. Cached keys cannot do so."""
    for rope in rope_settings(config):
        kind = rope.get("rope_type")
        if kind == "dynamic" and "alpha" not in rope:
            trained = config.max_position_embeddings
        elif kind == "longrope" and rope["short_factor"] != rope["long_factor"]:
            trained = rope["original_max_position_embeddings"]
        else:
            continue
        description = f"rope_type={kind} beyond the trained length; lower --max-model-len to {trained}"
        yield Feature(f"rope_type={kind}", description, length > trained)
