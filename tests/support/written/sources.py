"""The seeded float models from which the fixtures were quantised."""

from functools import cache

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from support.checkpoints import edit_config, random_model, randomize, save

# Two ranks can share any of these widths without cutting a group of 32.
DENSE = {"intermediate_size": 128, "head_dim": 16}
EXPERTS = {**DENSE, "moe_intermediate_size": 64, "num_experts": 4}
LATENT = {
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 16,
}
SOURCES = {
    "deepseek_mtp": ("deepseek_v3", torch.bfloat16, {**LATENT, "num_hidden_layers": 3}),
    "qwen3": ("qwen3", torch.bfloat16, DENSE),
    "qwen3_biased": ("qwen3", torch.float16, {**DENSE, "attention_bias": True}),
    # vLLM gives an Eagle3 head the inputs of layers 2, n / 2 and n - 3, which must differ.
    "qwen3_deep": ("qwen3", torch.bfloat16, {**DENSE, "num_hidden_layers": 8, "intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", torch.float16, EXPERTS),
    "llama": ("llama", torch.float16, DENSE),
    # A quantised lm_head packs its rows, and 211 of them do not fill whole words.
    "llama_padded": ("llama", torch.float16, {**DENSE, "vocab_size": 256}),
    "llama_bfloat16": ("llama", torch.bfloat16, DENSE),
}
SOURCE_BY_PREFIX = {
    "modelslim_deepseek": "deepseek_mtp",
    "modelslim_qwen3_mixed": "qwen3_biased",
    "modelslim_qwen3_quarot": "qwen3_deep",
    "modelslim_qwen3_moe": "qwen3_moe",
    "modelslim_qwen3": "qwen3",
    "awq_qwen3_moe": "qwen3_moe",
    "awq_llama": "llama",
    "gptq_qwen3_moe": "qwen3_moe",
    "gptq_llama_dynamic": "llama_padded",
    "gptq_llama": "llama",
    "compressed_llama": "llama_bfloat16",
}


def _declare_last_layer_mtp(folder, config):
    width, layers = config.hidden_size, config.num_hidden_layers - 1
    norms = {name: nn.RMSNorm(width) for name in ("enorm", "hnorm")}
    shared_head = nn.ModuleDict({"norm": nn.RMSNorm(width)})
    own = nn.ModuleDict({**norms, "eh_proj": nn.Linear(2 * width, width, bias=False), "shared_head": shared_head})
    tensors = load_file(path := f"{folder}/model.safetensors")
    added = randomize(own, seed=1).state_dict()
    added["shared_head.head.weight"] = tensors["lm_head.weight"]
    added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors |= {f"model.layers.{layers}.{name}": value.to(torch.bfloat16, copy=True) for name, value in added.items()}
    save_file(tensors, path, metadata={"format": "pt"})
    edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1)


@cache
def seeded(kind):
    """The folder of one of SOURCES."""
    family, dtype, changes = SOURCES[kind]
    model = random_model(family, **changes).to(dtype)
    folder = save(model)
    if kind == "deepseek_mtp":
        _declare_last_layer_mtp(folder, model.config)
    return folder


def source(name):
    """The folder of the float model from which a fixture was quantised."""
    return seeded(next(kind for prefix, kind in SOURCE_BY_PREFIX.items() if name.startswith(prefix)))
