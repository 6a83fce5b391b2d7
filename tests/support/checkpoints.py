"""Tiny seeded checkpoints of each family, made with transformers."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 211
FOLDER = tempfile.TemporaryDirectory(prefix="checkpoints")

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama_mqa": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "num_key_value_heads": 4},
    ),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": ("gpt2", {}),
}


def random_model(family, seed=0, **changes):
    """Weights are large enough for attention to be sharp; no norm is 1 and no bias is 0."""
    model_type, settings = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **{**BASE, **settings, **changes})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
        else:
            tensor.add_(noise * (0.02 if "correction" in name else 0.2))
    return model.eval()


def new_folder():
    return Path(tempfile.mkdtemp(dir=FOLDER.name))


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def save(model):
    folder = new_folder()
    model.save_pretrained(folder)
    return str(folder)


@cache
def tiny(family, seed=0, **changes):
    return save(random_model(family, seed, **changes))
