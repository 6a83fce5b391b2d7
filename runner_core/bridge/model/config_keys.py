"""The keys of config.json that vLLM's model classes read differently from transformers.

We take transformers as correct. The tables come from comparing the two on every family that both have, with one key
changed at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from vllm.config import ModelConfig

# By model type, the keys that vLLM's class ignores or rejects. The class is correct only for the value given here.
ASSUMED: dict[str, dict[str, Any]] = {
    "afmoe": {"attention_bias": False},
    "apertus": {"dtype": torch.bfloat16},  # the dtype of its activation's parameters
    "cohere": {"attention_bias": False, "tie_word_embeddings": True},
    "cohere2": {"attention_bias": False, "tie_word_embeddings": True},
    "cohere2_moe": {"attention_bias": False, "tie_word_embeddings": True},
    "deepseek_v3": {"rope_interleave": True},
    "ernie4_5_moe": {"use_bias": False},
    "falcon": {"activation": "gelu"},
    "gemma2": {"tie_word_embeddings": True},
    "gemma3n_text": {"rms_norm_eps": 1e-6},
    "glm4_moe_lite": {"rope_interleave": True},
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    "gpt_oss": {"rms_norm_eps": 1e-5, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    "granitemoe": {"attention_bias": False},
    "granitemoeshared": {"attention_bias": False},
    "hy_v3": {"attention_bias": False, "mlp_bias": False},
    "mimo_v2_flash": {"routed_scaling_factor": 1.0},
    "nemotron_h": {"mlp_hidden_act": "relu2"},
    "qwen3": {"attention_bias": False},
    "qwen3_moe": {"attention_bias": False},
}
# By model type, a key that vLLM's class needs. Published checkpoints have it, but transformers does not write it.
NEEDED = {
    "afmoe": "score_func",
    "glm4_moe": "head_dim",
    "hy_v3": "first_k_dense_replace",
    "minimax_m2": "rotary_dim",
}
# Both libraries apply `partial_rotary_factor` in these families. In most others, only vLLM does.
PARTIAL_ROPE = (
    *("glm4", "glm4_moe", "glm4_moe_lite", "laguna", "mimo_v2_flash", "minimax_m2", "nemotron"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
)
# By model type, the one kind of rope that vLLM's class computes, and the rope's settings that it drops.
ONLY_ROPE = {"gpt_oss": "yarn", "mimo_v2_flash": "default"}
IGNORED_IN_ROPE = {"gpt_oss": ("attention_factor", "mscale", "mscale_all_dim"), "minicpm3": ("mscale_all_dim",)}
# vLLM's classes for these families look the activation up by name. The others hard-code their usual one.
ANY_ACTIVATION = ("nemotron",)
# vLLM's classes for these call its GPU kernels directly, so transformers' code runs them.
WITH_OWN_KERNELS = ("beam", "flint")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation")
SIGMOID_ROUTED = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite")
LATENT = ("deepseek_v2", *SIGMOID_ROUTED)


def is_from_transformers(config: Any) -> bool:
    """Whether transformers defines this config's class.

    If not, the family comes from vLLM or from remote code, and there is no reference to compare vLLM's class with.
    """
    return config.model_type in CONFIG_MAPPING and type(config) is CONFIG_MAPPING[config.model_type]


def needs_transformers_code(model: ModelConfig) -> bool:
    """Whether the flags or the family ask for it, whatever the other keys say."""
    return model.using_transformers_backend() or model.hf_config.model_type in WITH_OWN_KERNELS


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Returns the rope parameters: one dictionary for the whole model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [per_type for per_type in settings.values() if isinstance(per_type, dict)] or [settings]


def _ignored_in_latent_rope(rope: dict[str, Any]) -> Iterator[str]:
    """Yields the rope settings that are lost because vLLM treats any scaled rope in an MLA model as DeepSeek's YaRN."""
    if not (kind := rope.get("rope_type", "default")).startswith(("default", "yarn", "deepseek")):
        yield f"rope_type={kind}"
    if rope.get("attention_factor") not in (None, 1):
        yield f"attention_factor={rope['attention_factor']}"
    if not rope.get("truncate", True):
        yield "truncate=False"


def ignored_keys(config: Any) -> Iterator[str]:
    """Yields a description of each setting in this config that vLLM's own class would get wrong."""
    family = config.model_type
    assumed = ASSUMED.get(family, {})
    if family not in ANY_ACTIVATION:
        assumed = assumed | {key: usual for key in ACTIVATION_KEYS if (usual := getattr(type(config), key, None))}
    for key, value in assumed.items():
        if (found := getattr(config, key, value)) != value:
            yield f"{key}={found}"
    if family in NEEDED and not hasattr(config, NEEDED[family]):
        yield f"no {NEEDED[family]}"
    for rope in rope_settings(config):
        is_honoured = family in PARTIAL_ROPE or rope.get("rope_type") == "proportional"
        if (factor := rope.get("partial_rotary_factor", 1)) != 1 and not is_honoured:
            yield f"partial_rotary_factor={factor}"
        yield from (f"{key}={rope[key]}" for key in IGNORED_IN_ROPE.get(family, ()) if rope.get(key))
        if (kind := rope.get("rope_type", "default")) != ONLY_ROPE.get(family, kind):
            yield f"rope_type={kind}"
        elif kind == "longrope" and family.startswith("lfm"):  # vLLM's rope of this kind rejects their heads' shape
            yield "rope_type=longrope"
        elif family in LATENT:
            yield from _ignored_in_latent_rope(rope)
        elif rope.get("rope_type") == "longrope":  # vLLM derives both of these from the lengths
            stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
            derived = {"factor": stretch, "attention_factor": None}
            yield from (f"{key}={rope[key]}" for key in derived if rope.get(key) not in (None, derived[key]))
    if family == "gpt_oss" and any((kind == "full_attention") != n % 2 for n, kind in enumerate(config.layer_types)):
        yield "layer_types that do not alternate, starting with a sliding one"
    if family == "llama4_text":
        step = config.interleave_moe_layer_step
        if config.moe_layers != list(range(step - 1, config.num_hidden_layers, step or 1)):
            yield f"moe_layers={config.moe_layers}"
        kinds = zip(config.layer_types, config.no_rope_layers, strict=False)
        if any((kind == "chunked_attention") != bool(has_rope) for kind, has_rope in kinds):
            yield "layer_types whose chunked layers are not those with rope"
    # In vLLM such a model has rope in every layer, and in transformers in none.
    if family in ("exaone4", "exaone_moe") and config.sliding_window and "sliding_attention" not in config.layer_types:
        yield "a sliding_window that none of its layer_types uses"


def _mimo_keys(config: Any) -> dict[str, Any]:
    """Published checkpoints have these, and transformers writes others."""
    full, sliding = (config.rope_parameters[kind] for kind in ("full_attention", "sliding_attention"))
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "rope_theta": full["rope_theta"],
        "partial_rotary_factor": full["partial_rotary_factor"],
        "swa_rope_theta": sliding["rope_theta"],
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "sliding_window_size": config.sliding_window,
        "add_swa_attention_sink_bias": True,
    }


def keys_for_vllm(config: Any) -> dict[str, Any]:
    """Returns the config keys to override so that vLLM's own class computes what transformers does."""
    family, rope = config.model_type, rope_settings(config)[0]
    if family in ("llama", "qwen2"):  # vLLM's Llama class also reads keys of other families
        bias = family == "llama" and config.attention_bias
        keys = {"attention_bias": bias, "qkv_bias": bias or family == "qwen2", "bias": False, "logit_scale": 1.0}
        return keys | ({"layer_types": None} if family == "llama" else {"mlp_bias": False})
    if family == "ministral3" and (beta := rope.get("llama_4_scaling_beta")):
        length = rope["original_max_position_embeddings"]
        return {"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": length}}
    if family == "deepseek_v2" and config.topk_method == "greedy":
        return {"n_group": 1, "topk_group": 1}
    if family == "gpt2":  # the key only asks for attention scores in float32, which ours always are
        return {"reorder_and_upcast_attn": False}
    if family == "cohere2_moe" and config.expert_selection_fn == "softmax":  # the softmax is over the top k only
        return {"norm_topk_prob": True}
    if family == "mimo_v2_flash":
        return {key: getattr(config, key, value) for key, value in _mimo_keys(config).items()}
    if family in SIGMOID_ROUTED:
        implied: dict[str, Any] = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        if family == "glm_moe_dsa":
            implied["indexer_rope_interleave"] = True
        if layer_types := getattr(config, "mlp_layer_types", None):
            implied["first_k_dense_replace"] = layer_types.count("dense")
        return {key: getattr(config, key, value) for key, value in implied.items()}
    return {}
