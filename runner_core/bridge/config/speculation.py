"""vLLM's speculative configuration."""

from collections.abc import Iterator
from copy import copy

from attrs import evolve
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from runner_core import registry
from runner_core.bridge.config.features import Feature, Features
from runner_core.bridge.config.model_limits import format_features

logger = init_logger("vllm.runner_core")

# Start-up refuses each of these unless a plugin supports it.
PLUGIN_FIELDS = (
    *("parallel_drafting", "draft_lm_head_quantization", "dspark_draft_topk", "xpress_topc"),
    *("enable_adaptive_verification", "prefill_context_kv_only", "attention_backend", "speculator_options"),
)


def method_of(spec: SpeculativeConfig | None) -> str | None:
    """The proposer's name. vLLM moves a third party's to `custom_method`."""
    return None if spec is None else str(spec.custom_method or spec.method)


def has_draft_model(spec: SpeculativeConfig) -> bool:
    return spec.draft_model_config not in (None, spec.target_model_config)


def is_on_one_rank(config: VllmConfig) -> bool:
    """Whether the drafter is whole on each tensor-parallel rank. vLLM allows only that or the target's own split."""
    spec = config.speculative_config
    return bool(spec and spec.draft_tensor_parallel_size == 1 and config.parallel_config.tensor_parallel_size > 1)


def tokens_by_batch_size(spec: SpeculativeConfig, max_requests: int) -> list[int]:
    """The scheduler's own reading of `num_speculative_tokens_per_batch_size`."""
    ranges = spec.num_speculative_tokens_per_batch_size
    return build_dynamic_sd_schedule_lookup(ranges, max_requests, spec.num_speculative_tokens) if ranges else []


def speculation_features(spec: SpeculativeConfig | None) -> Features:
    if spec is None:
        return
    fields = {name: getattr(spec, name) for name in PLUGIN_FIELDS} | {
        f"rejection_sample_method={spec.rejection_sample_method}": spec.rejection_sample_method != "standard",
        f"kv_cache_dtype={spec.kv_cache_dtype}": spec.kv_cache_dtype not in (None, "auto"),
    }
    for name, value in fields.items():
        yield Feature(f"speculative_config.{name}", f"{name} in --speculative-config", value)
    if has_draft_model(spec):
        for feature in format_features(spec.draft_model_config):
            yield evolve(feature, description=f"{feature.description} for the drafter {spec.model}")


def too_many_drafts(spec: SpeculativeConfig | None) -> Iterator[str]:
    if spec is not None and (name := method_of(spec)) in registry.installed():
        most = getattr(registry.load(name, "proposer"), "max_drafts", spec.num_speculative_tokens)
        if spec.num_speculative_tokens > most:
            yield f"the {name} proposer does not support more than {most} tokens in --speculative-config"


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
