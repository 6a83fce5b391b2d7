"""vLLM's speculative configuration."""

from copy import copy

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from runner_core.bridge.class_paths import WORKER
from runner_core.bridge.config.model_limits import unsupported_format
from runner_strategies.speculation import MAX_DRAFTS

logger = init_logger("vllm.runner_core")

UNSUPPORTED_FIELDS = (
    *("parallel_drafting", "draft_lm_head_quantization", "num_speculative_tokens_per_batch_size", "enforce_eager"),
    *("enable_adaptive_verification", "prefill_context_kv_only", "attention_backend", "speculator_options"),
)


class HookConfig(SpeculatorConfig):
    """A proposer of which vLLM need know only that it drafts."""

    speculator_class = WORKER  # vLLM's own runner would construct it; ours never does


def unsupported_speculation(spec: SpeculativeConfig | None) -> dict[str, object]:
    if spec is None:
        return {}
    fields = {name: getattr(spec, name) for name in UNSUPPORTED_FIELDS} | {
        f"rejection_sample_method={spec.rejection_sample_method}": spec.rejection_sample_method != "standard",
        f"kv_cache_dtype={spec.kv_cache_dtype}": spec.kv_cache_dtype not in (None, "auto"),
        f"more than {MAX_DRAFTS} tokens": spec.num_speculative_tokens > MAX_DRAFTS,
    }
    has_model = spec.draft_model_config not in (None, spec.target_model_config)
    formats = unsupported_format(spec.draft_model_config) if has_model else {}
    return {
        **{f"{name} in --speculative-config": asked for name, asked in fields.items()},
        **{f"{name} for the drafter {spec.model}": asked for name, asked in formats.items()},
    }


def restore_target_length(config: VllmConfig) -> None:
    """vLLM shortens the context to its drafter's. Our drafter just stops at its own limit."""
    spec, model = config.speculative_config, config.model_config
    if spec is None or spec.speculator_config.max_model_len != model.max_model_len:
        return
    if (asked := spec.draft_model_config.spec_target_max_model_len or 0) > model.max_model_len:
        logger.info("Keeping max_model_len at %d; longer requests get no drafts.", asked)
        model.max_model_len = asked


def config_for_groups(config: VllmConfig) -> VllmConfig:
    """vLLM makes an expert group only for a target with experts, but a drafter with experts needs one too."""
    spec = config.speculative_config
    if spec is not None and spec.draft_model_config is not None and spec.draft_model_config.is_moe:
        config = copy(config)
        config.model_config = spec.draft_model_config
    return config
