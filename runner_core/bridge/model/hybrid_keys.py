"""Keys that vLLM's classes for recurrent models need. Published checkpoints have them, and transformers' do not."""

from typing import Any

from runner_strategies import Refusal


def hybrid_keys(config: Any) -> dict[str, Any]:
    """Returns the config keys to override so that vLLM's own class computes what transformers does."""
    if config.model_type == "kimi_linear":
        unpadded = {"min_moe_intermediate_per_partition": 0}  # only vLLM's own kernels need narrow experts padded
        return unpadded | (_kimi_keys(config) if getattr(config, "linear_attn_config", {}) is None else {})
    if config.model_type == "lfm2":
        return {"conv_dim": config.hidden_size, "block_dim": config.hidden_size}
    if config.model_type == "mamba2":
        return {"intermediate_size": config.expand * config.hidden_size}
    return {}


def _kimi_keys(config: Any) -> dict[str, Any]:
    dense = config.mlp_layer_types.count("dense")
    if "dense" in config.mlp_layer_types[dense:]:
        raise Refusal("vLLM's class for Kimi Linear needs the dense layers of mlp_layer_types to come first")

    def numbers_of(kind: str) -> list[int]:
        return [number for number, own in enumerate(config.layer_types, 1) if own == kind]

    linear = {
        "kda_layers": numbers_of("linear_attention"),
        "full_attn_layers": numbers_of("full_attention"),
        "num_heads": config.linear_num_heads,
        "head_dim": config.linear_head_dim,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
    }
    return {"linear_attn_config": linear, "mla_use_nope": True, "first_k_dense_replace": dense}
