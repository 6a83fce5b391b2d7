"""A tiny model of any family that transformers has, and variants of it that each change one key of its config."""

import re
from copy import deepcopy
from dataclasses import fields
from functools import cache
from itertools import cycle, islice

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import ModelRegistry

from support.checkpoints import BASE, DEEPSEEK, LLAMA3_ROPE, SPARSE, YARN, config_class, edit_config, randomize, save

WINDOW = 16
TRAINED = 32  # the length from which a rope is stretched, or attention is scaled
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
    **dict.fromkeys(["shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["first_dense_intermediate_size", "ffn_hidden_size"], 80),
    "moe_topk": 2,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim", "swa_head_dim"], 16),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size", "mamba_head_dim"], 16),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_mamba_heads"], 8),
    **dict.fromkeys(["linear_num_value_heads", "linear_num_heads", "swa_num_attention_heads"], 4),
    **dict.fromkeys(["linear_num_key_heads", "swa_num_key_value_heads", "n_groups", "o_groups"], 2),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "sliding_window_size"], WINDOW),
    **dict.fromkeys(["o_lora_rank", "hc_lowrank", "laurel_rank", "adapter_rank", "router_hidden_size"], 16),
    **dict.fromkeys(["floor_scale", "rel_extent"], TRAINED),
    "mamba_d_ssm": 128,
    "zero_expert_num": 4,
    "block_multiple_of": 16,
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
# What SIZES cannot say for all families.
OWN_SIZES = {
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.9, 0.0] * 2,
    },
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
    "mimo_v2_flash": {"head_dim": 24, "v_head_dim": 16},
    "nemotron_h": {"sliding_window": None},
    "dots3_note_text": {
        "head_dim": 8,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 32,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 16,
    },
    "falcon": {"ffn_hidden_size": 256},
    "qwen4_exp_text": {
        "ngram_vocab_size_base": 256,
        "split_ngram_parts": 2,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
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
MULTIPLIERS = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 6.0}  # Granite 3.1's
# The families that run on classes of vLLM's own.
OWN_CLASSES = [
    *("afmoe", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "ernie4_5_moe"),
    *("exaone4", "exaone_moe", "falcon", "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "glm4_moe_lite"),
    *("glm_moe_dsa", "gpt2", "granite", "granitemoe", "granitemoeshared", "hy_v3", "hyperclovax", "llama"),
    *("minimax_m2", "ministral3", "mistral", "mixtral", "nemotron", "opt", "phimoe", "qwen2", "qwen3", "qwen3_moe"),
    *("bloom", "falcon_h1", "gemma3n_text", "gpt_oss", "granitemoehybrid", "kimi_linear", "laguna", "lfm2"),
    *("lfm2_moe", "lfm3", "llama4_text", "mamba2", "mimo_v2_flash", "minicpm3", "minicpm5_moe", "nemotron_h"),
    *("olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "zamba2"),
]
NO_EFFECT = re.compile(
    r"drop|initializer|rescale_prenorm|_id$|^output_|loss|use_cache|return_dict|^is_enc|jitter|_std$|cross_att"
)


@cache
def families():
    """By model type, vLLM's name for each text architecture that both libraries have."""
    in_vllm = {name.lower(): name for name in ModelRegistry.get_supported_archs()}
    found = {}
    for model_type, class_name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()):
        kind = config_class(model_type)
        names = kind.__name__.removesuffix("Config") + "ForCausalLM", class_name
        name = next((in_vllm[name.lower()] for name in names if name.lower() in in_vllm), None)
        if name and kind.model_type == model_type and "text_config" not in kind.sub_configs:
            found[model_type] = name
    return found


def tiny_config(model_type, **changes):
    kind = config_class(model_type)
    own = {field.name for field in fields(kind)}
    named = {kind.attribute_map.get(key, key): value for key, value in SIZES.items()}
    sizes = {key: value for key, value in named.items() if key in own}
    if "kv_lora_rank" in own:
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = DEEPSEEK["num_key_value_heads"]
    return kind(**deepcopy({**sizes, **OWN_SIZES.get(model_type, {}), **PUBLISHED.get(model_type, {}), **changes}))


def every_kind_of_layer(model_type):
    """The changes with which a tiny model has each kind of layer that one of the default size has."""
    tiny, changes = tiny_config(model_type), {}
    full = tiny if "layer_types" in OWN_SIZES.get(model_type, {}) else type(tiny)()
    for key in ("layer_types", "mlp_layer_types", "indexer_types"):
        kinds, own = list(dict.fromkeys(vars(full).get(key) or ())), vars(tiny).get(key) or ()
        if set(kinds) - set(own):
            changes[key] = list(islice(cycle(kinds), len(own)))
    return changes


def stretched_rope(config):
    """The change that stretches every rope from TRAINED positions: in the family's own way, or else with YaRN."""

    def stretched(rope):
        rope = {key: value for key, value in rope.items() if key != "type"}
        lengths = {"factor": BASE["max_position_embeddings"] / TRAINED, "original_max_position_embeddings": TRAINED}
        if rope.get("rope_type", "default") == "default":
            return {**rope, **lengths, "rope_type": "yarn"}
        return {**rope, **lengths} if "original_max_position_embeddings" in rope else rope

    if not (rope := vars(config).get("rope_parameters")):
        return {}
    if config.model_type in ("phi3", "phimoe"):  # they take only longrope, and a cache can follow one set of factors
        same = {"short_factor": LONGROPE["long_factor"], "short_mscale": 1.2, "long_mscale": 1.2}
        own = {**LONGROPE, **same, "original_max_position_embeddings": TRAINED}
        return {"rope_parameters": own, "original_max_position_embeddings": TRAINED}
    by_layer = {kind: stretched(own) for kind, own in rope.items() if isinstance(own, dict)}
    return {"rope_parameters": {**rope, **by_layer} if by_layer else stretched(rope)}


def tiny_model(model_type, **changes):
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = sum(tensor.numel() for tensor in AutoModelForCausalLM.from_config(config).parameters())
    assert size < 20e6, f"SIZES lacks a key of {model_type}"
    return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32))


def tiny_checkpoint(model_type, **changes):
    return checkpoint_of(tiny_model(model_type, **changes))


def checkpoint_of(model):
    """Names the architecture as published checkpoints do, where transformers spells it otherwise."""
    folder = save(model)
    if name := families().get(model.config.model_type):
        edit_config(folder, architectures=[name])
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
