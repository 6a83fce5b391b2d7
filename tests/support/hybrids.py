"""Tiny checkpoints with recurrent layers, written by transformers."""

from copy import deepcopy
from functools import cache

import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import BASE, config_class, randomize, save

LINEAR, FULL = "linear_attention", "full_attention"
# Keys and values differ in size, so that a transposed state would show.
DELTA = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_next": ("qwen3_next", {**DELTA, **SHARED}),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA, **SHARED}),
    "olmo_hybrid": ("olmo_hybrid", {key: value for key, value in DELTA.items() if key != "head_dim"}),
    "kimi_linear": (
        "kimi_linear",
        {
            **EXPERTS,
            "num_hidden_layers": 4,
            "num_key_value_heads": 4,
            "kv_lora_rank": 24,
            "qk_nope_head_dim": 12,
            "qk_rope_head_dim": 8,
            "v_head_dim": 10,
            "layer_types": [LINEAR, FULL, LINEAR, FULL],
            "linear_num_heads": 4,
            "linear_head_dim": 8,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR, FULL, "moe", LINEAR],
            "head_dim": 32,
            "mamba_num_heads": 8,
            "mamba_head_dim": 8,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 6,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **MAMBA,
            "num_hidden_layers": 4,
            "layer_types": [LINEAR, FULL, LINEAR, FULL],
            "num_local_experts": 6,
            "shared_intermediate_size": 32,
            "time_step_limit": (0.8, 1.5),
        },
    ),
    "falcon_h1": (
        "falcon_h1",
        {**MAMBA, "mamba_d_ssm": 128, "head_dim": 16, "ssm_multipliers": [0.9, 0.8, 1.2, 1.1, 0.7]},
    ),
    "mamba2": ("mamba2", {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 4, "layer_types": ["conv", FULL, "conv", FULL], "block_auto_adjust_ff_dim": False},
    ),
}
LACKED_KEYS = {
    "nemotron_h": ("num_hidden_layers",),
    "mamba2": ("num_attention_heads", "num_key_value_heads", "intermediate_size", "max_position_embeddings"),
}


def hybrid_model(family, seed=0, **changes):
    model_type, settings = HYBRIDS[family]
    base = {key: value for key, value in BASE.items() if key not in LACKED_KEYS.get(family, ())}
    config = config_class(model_type)(**deepcopy({**base, **settings, **changes}))
    model = randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32), seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that forget at once to heads that remember the whole text
            tensor.copy_(torch.linspace(-6, 1, tensor.numel()).view_as(tensor))
        elif name.endswith("dt_bias"):
            tensor.copy_(torch.linspace(-1, 0.5, tensor.numel()))
    return model


@cache
def tiny_hybrid(family, seed=0, **changes):
    """Give lists as tuples."""
    lists = {key: list(value) for key, value in changes.items() if isinstance(value, tuple)}
    return save(hybrid_model(family, seed, **changes | lists))
