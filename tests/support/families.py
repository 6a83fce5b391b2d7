"""A tiny model of any family that transformers has, and variants of it that each change one key of its config."""

import re
from dataclasses import fields

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from support.checkpoints import BASE, DEEPSEEK, LLAMA3_ROPE, SPARSE, YARN, edit_config, randomize, save

WINDOW = 16
# A family gets those of these keys that its config has.
SIZES = {
    **BASE,
    **{key: SPARSE[key] for key in SPARSE if key.startswith("index_") or key.endswith(("_rank", "_head_dim"))},
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "n_group"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["ffn_dim", "intermediate_size_mlp", "prefix_dense_intermediate_size"], 80),
    **dict.fromkeys(["head_dim", "kv_channels", "global_head_dim"], 16),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "local_attention"], WINDOW),
    **dict.fromkeys(["topk_group", "first_k_dense_replace", "max_window_layers"], 1),
    "num_hidden_layers": 4,
    "word_embed_proj_dim": 64,
    "rotary_dim": 8,
    "vocab_size_per_layer_input": BASE["vocab_size"],
    "hidden_size_per_layer_input": 8,
    "n_shared_experts": 1,
    "expert_ffn_hidden_size": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0 + index / 4 for index in range(8)],
    "long_factor": [2.0 + index for index in range(8)],
    "original_max_position_embeddings": 128,
}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 2.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "yarn": {**YARN, "beta_fast": 8.0},
    "yarn_attention_factor": {**YARN, "attention_factor": 1.5},
    "llama3": LLAMA3_ROPE,
    "yarn_untruncated": {**YARN, "truncate": False},
    "longrope": LONGROPE,
    "partial": {"partial_rotary_factor": 0.5},
    "theta": {"rope_theta": 50.0},
}
# vLLM's own classes need these, which published checkpoints have and transformers' defaults do not.
PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "gemma4_text": {"num_experts": None, "global_head_dim": 32},
    "glm4_moe": {"head_dim": 16},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 32, "qk_norm": True, "route_norm": True},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
NO_EFFECT = re.compile(r"drop|initializer|_id$|^output_|loss|use_cache|return_dict|^is_enc|jitter|_std$|cross_att")


def tiny_config(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    own = {field.name for field in fields(kind)}
    named = {kind.attribute_map.get(key, key): value for key, value in SIZES.items()}
    sizes = {key: value for key, value in named.items() if key in own}
    if "kv_lora_rank" in own:
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = DEEPSEEK["num_key_value_heads"]
    return kind(**{**sizes, **PUBLISHED.get(model_type, {}), **changes})


def tiny_model(model_type, **changes):
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = sum(tensor.numel() for tensor in AutoModelForCausalLM.from_config(config).parameters())
    assert size < 20e6, f"SIZES lacks a key of {model_type}"
    return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32))


def tiny_checkpoint(model_type, **changes):
    folder = save(tiny_model(model_type, **changes))
    if model_type == "phimoe":
        edit_config(folder, architectures=["PhiMoEForCausalLM"])  # as published; transformers spells it otherwise
    return folder


def _other_value(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return 0.1 if "eps" in key else value * 0.5 or 0.5
    if isinstance(value, str) and "act" in key:
        return "relu" if "gelu" in value else "gelu"
    if key == "layer_types":
        return ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    if isinstance(value, int) and key not in SIZES and not re.search("size|dim|head|n_(embd|layer|pos)", key):
        return 2 if value == 1 else 1
    if value is None and "cap" in key:
        return 10.0  # under a much lower cap, the likeliest tokens tie
    return 0.5 if value is None and re.search("clip|scal|multiplier", key) else None


def variants(model_type):
    """The changes to the config, by a name for each."""
    config = tiny_config(model_type)
    values = {field.name: vars(config).get(field.name) for field in fields(config)}
    found = {
        key: {key: other}
        for key, value in values.items()
        if not NO_EFFECT.search(key) and key != "rope_scaling" and (other := _other_value(key, value)) is not None
    }
    if "layer_types" in found and "use_sliding_window" in found:
        found["layer_types"]["use_sliding_window"] = True
    if rope := values.get("rope_parameters"):
        rope = {key: value for key, value in rope.items() if key != "type"}  # an older name for rope_type
        for name, change in ROPES.items():
            by_layer = {kind: {**own, **change} for kind, own in rope.items() if isinstance(own, dict)}
            found[f"rope:{name}"] = {"rope_parameters": by_layer or {**rope, **change}}
    return found
