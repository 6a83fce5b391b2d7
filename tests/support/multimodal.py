"""Tiny multimodal checkpoints, with their towers, made with transformers."""

import json
from functools import cache
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from support.checkpoints import VOCAB, edit_config, randomize, rename_tensors, save, with_tokenizer
from support.families import tiny_config

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_interleaved": True}
QWEN3_5_ROPE = {**MROPE, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
KIMI_PROCESSOR = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
}
# By model type: the text model's type, changes to its config, and the rest of the outer config.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"sliding_window_pattern": 2}, {"vision_config": TOWER, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {},
        {
            "vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
            "audio_config": {**TOWER, "output_proj_dims": 32},
        },
    ),
    "kimi_k25": ("deepseek_v3", {}, {"vision_config": TOWER, "projection_hidden_size": 32}),
    "mistral3": ("ministral3", {}, {"vision_config": {**TOWER, "model_type": "pixtral", "head_dim": 16}}),
    "qwen3_5": (
        "qwen3_5_text",
        {"layer_types": ["full_attention"] * 4, "rope_parameters": QWEN3_5_ROPE},
        {"vision_config": QWEN_TOWER},
    ),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"rope_parameters": {**MROPE, "mrope_section": [4, 2, 2]}},
        {"vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0]}},
    ),
    "smolvlm": ("llama", {}, {"vision_config": TOWER, "pad_token_id": 0}),
}


def multimodal_model(model_type, text=None, **changes):
    text_type, text_changes, outer = MULTIMODAL[model_type]
    text_config = tiny_config(text_type, **{**text_changes, **(text or {})})
    config = CONFIG_MAPPING[model_type](text_config=text_config.to_dict(), **{**outer, **changes})
    for key, value in vars(config).items():  # the ids of media must be in the vocabulary, and in no prompt
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= 3:
            setattr(config, key, 0)
    assert config.text_config.vocab_size == VOCAB
    return randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32))


def multimodal_checkpoint(model):
    folder = with_tokenizer(save(model))
    if model.config.model_type == "kimi_k25":
        edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])  # as published
        rename_tensors(folder, "language_model.model.blocks.", "language_model.model.layers.")
        rename_tensors(folder, "model.mm_projector.", "mm_projector.")
        rename_tensors(folder, "model.vision_tower.", "vision_tower.")
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": KIMI_PROCESSOR}))
    return folder


@cache
def tiny_multimodal(model_type):
    """The model, which is its own oracle, and its checkpoint."""
    model = multimodal_model(model_type)
    return model, multimodal_checkpoint(model)
