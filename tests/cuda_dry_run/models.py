"""The published configurations, with fewer layers: one of each kind launches what all of them would."""

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
DEEPSEEK_V32 |= {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
AWQ = {
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN3_5_9B = QWEN3_8B | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "vocab_size": 248320}
QWEN3_5_9B |= {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
QWEN3_5_9B |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "mamba_ssm_dtype": "float32"}
QWEN3_5_9B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
NEMOTRON_H_8B = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "max_position_embeddings": 8192,
}


def _without_format(config):
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _modelslim_description():
    """Static W8A8 attention and W8A8 MLPs. The experts are W4A8, except in the MTP layer."""
    kinds = {}
    for layer, experts in enumerate(["", "W4A8_DYNAMIC", "W8A8_DYNAMIC"]):
        for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"):
            kinds[f"model.layers.{layer}.self_attn.{name}.weight"] = "W8A8"
        mlps = {"mlp.shared_experts": "W8A8_DYNAMIC", "mlp.experts.0": experts} if experts else {"mlp": "W8A8_DYNAMIC"}
        for mlp, kind in mlps.items():
            kinds |= {f"model.layers.{layer}.{mlp}.{name}_proj.weight": kind for name in ("gate", "up", "down")}
    return {"version": "1.0.0", **kinds}


EIGHT_RANKS_WITH_MTP = {
    "tensor_parallel_size": 8,
    "enable_expert_parallel": True,
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
}

DFLASH_HEAD = QWEN3_8B | {
    "architectures": ["DFlashDraftModel"],
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [0, 1]},
}

# Each has a configuration and vLLM's flags.
DEPLOYMENTS = {
    "qwen3": (QWEN3_8B, {}),
    "deepseek_v3": (DEEPSEEK_V3, EIGHT_RANKS_WITH_MTP),
    "deepseek_v32": (DEEPSEEK_V32, EIGHT_RANKS_WITH_MTP),
    "qwen3_dflash": (QWEN3_8B, {"speculative_config": {"method": "dflash", "num_speculative_tokens": 15}}),
    "deepseek_v3_two_layers": (DEEPSEEK_V3 | {"num_nextn_predict_layers": 2}, EIGHT_RANKS_WITH_MTP),
    "deepseek_v32_shared_index": (DEEPSEEK_V32 | {"index_share_for_mtp_iteration": True}, EIGHT_RANKS_WITH_MTP),
    "qwen3_awq": (QWEN3_8B | AWQ, {}),
    "deepseek_modelslim": (_without_format(DEEPSEEK_V3), EIGHT_RANKS_WITH_MTP),
    "qwen3_5": (QWEN3_5_9B, {"speculative_config": EIGHT_RANKS_WITH_MTP["speculative_config"]}),
    "nemotron_h": (NEMOTRON_H_8B, {}),
    "gpt_oss": (GPT_OSS_20B, {}),
    "gpt_oss_16_bit": (_without_format(GPT_OSS_20B), {}),
}
OTHER_FILES = {
    "deepseek_modelslim": {"quant_model_description.json": _modelslim_description()},
    "qwen3_dflash": {"dflash/config.json": DFLASH_HEAD},  # where vLLM looks for a head that no flag names
}
