"""Tiny seeded checkpoints of each family, made with transformers."""

import json
import tempfile
from copy import deepcopy
from functools import cache
from itertools import product
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 211
FOLDER = tempfile.TemporaryDirectory(prefix="checkpoints")

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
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
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
V3 = {**DEEPSEEK, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
TOP_K = 16
# With few heads, many index scores are exactly 0, and which of those are selected is anyone's choice.
SPARSE = {**V3, "index_topk": TOP_K, "index_n_heads": 24, "index_head_dim": 16}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
    "original_max_position_embeddings": 64,
}
GPT_OSS_ROPE = {"rope_type": "yarn", "rope_theta": 1000.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
FAMILIES = {
    "deepseek_v2": ("deepseek_v2", {**DEEPSEEK, "topk_method": "group_limited_greedy", "n_shared_experts": 2}),
    "deepseek_v2_lite": (
        "deepseek_v2",
        {**DEEPSEEK, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_parameters": YARN},
    ),
    "deepseek_v3": ("deepseek_v3", V3),
    "deepseek_v3_yarn": ("deepseek_v3", {**V3, "rope_parameters": YARN}),
    "deepseek_v32": ("deepseek_v32", SPARSE),
    "glm_dsa": (
        "glm_moe_dsa",
        {**SPARSE, "num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2, "indexer_rope_interleave": True},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "head_dim": 16,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            **{key: DEEPSEEK[key] for key in ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")},
            "first_k_dense_replace": 0,
            "num_key_value_heads": 1,
            "head_dim": 16,
        },
    ),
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
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 24,
            "rope_parameters": {**GPT_OSS_ROPE, "factor": 8.0, "original_max_position_embeddings": 64},
        },
    ),
}


def random_model(family, seed=0, **changes):
    model_type, settings = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **deepcopy({**BASE, **settings, **changes}))
    return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32), seed)


def config_class(model_type):
    """transformers' own. For some families, vLLM puts another into transformers' table."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def randomize(model, seed=0):
    """Weights are large enough for attention to be sharp; no norm is 1 and no bias is 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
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


def rename_tensors(folder, old, new):
    path = Path(folder) / "model.safetensors"
    save_file({name.replace(old, new): tensor.clone() for name, tensor in load_file(path).items()}, path)


def save(model):
    folder = new_folder()
    model.save_pretrained(folder)
    return str(folder)


@cache
def tiny(family, seed=0, **changes):
    return save(random_model(family, seed, **changes))


def with_tokenizer(checkpoint):
    """Adds a tokenizer of ASCII characters and a few pairs of letters, with a chat template."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    characters = byte_level.pre_tokenize_str("".join(map(chr, range(128))))[0][0]
    words = ["<pad>", "<s>", "</s>", *characters, *map("".join, product("abcdefghi", repeat=2))][:VOCAB]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **specials).save_pretrained(checkpoint)
    return checkpoint
