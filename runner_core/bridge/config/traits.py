"""vLLM's configuration, reduced to what the core and the plugins may know."""

import torch
from attrs import evolve
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from runner_core import registry
from runner_core.bridge.class_paths import SCHEDULER
from runner_core.bridge.config.connectors import KV_ROLES
from runner_core.bridge.config.formats import settle_formats
from runner_core.bridge.config.given_flags import GRAPHS, noted
from runner_core.bridge.config.graph_flags import with_graph_flags
from runner_core.bridge.config.invariance import refuse_variance
from runner_core.bridge.config.layout import layout_of
from runner_core.bridge.config.limits import features_asked_for, platform_backend, refuse_unsupported
from runner_core.bridge.config.speculation import has_draft_model, method_of, tokens_by_batch_size
from runner_core.bridge.model.config_keys import needs_transformers_code
from runner_core.bridge.platforms.activation import how_to_choose
from runner_core.profile.reading import load_profile
from runner_core.sampling.options import SamplerSettings, ThinkingMarkers
from runner_core.selection import Selection
from runner_strategies import EngineTraits, ModelTraits, Refusal, Speculation


def _model(config: ModelConfig) -> ModelTraits:
    has_latents = bool(getattr(config.hf_text_config, "kv_lora_rank", None))
    return ModelTraits(
        name=config.model,
        architecture=config.architectures[0],
        dtype=config.dtype,  # type: ignore[arg-type]
        vocab_size=config.get_vocab_size(),
        hidden_size=config.get_hidden_size(),
        config=config.hf_text_config.to_dict(),
        quant_method=config.quantization if config.quantization in registry.format_names() else None,
        expands_latents=has_latents and (needs_transformers_code(config) or not config.use_mla),
        has_experts=config.is_moe,
    )


def _draft_model(config: ModelConfig) -> ModelTraits:
    """vLLM drops the dtype that `speculators` saves. A proposer needs it to know whether float16 would overflow."""
    traits = _model(config)
    if traits.dtype != torch.float16 or traits.config.get("dtype"):
        return traits
    saved = get_hf_file_to_dict("config.json", config.model, config.revision) or {}
    return evolve(traits, config={**traits.config, "dtype": saved.get("dtype") or saved.get("torch_dtype")})


def _speculation(config: VllmConfig) -> Speculation | None:
    if (spec := config.speculative_config) is None:
        return None
    return Speculation(
        method=str(method_of(spec)),
        tokens=spec.num_speculative_tokens,
        model=_draft_model(spec.draft_model_config) if has_draft_model(spec) else None,
        settings=vars(spec),
        greedy_drafts=spec.draft_sample_method == "greedy",
        enforce_eager=bool(spec.enforce_eager),
        tokens_by_batch_size=tokens_by_batch_size(spec, config.scheduler_config.max_num_seqs),
    )


def _transfer_role(config: VllmConfig) -> str | None:
    """The connector's role, if the engine also has our scheduler for prefill and decode servers."""
    transfer = config.kv_transfer_config
    return transfer.kv_role if transfer and config.scheduler_config.scheduler_cls == SCHEDULER else None


def select(config: VllmConfig) -> Selection:
    """Chooses the plugins, or refuses, from the configuration alone."""
    settle_formats(config)
    refuse_unsupported(config)
    return choose_plugins(config)


def choose_plugins(config: VllmConfig) -> Selection:
    engine = EngineTraits(
        model=_model(config.model_config),
        max_requests=config.scheduler_config.max_num_seqs,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        max_model_len=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        speculation=_speculation(config),
        layout=layout_of(config),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        decode_only=_transfer_role(config) == KV_ROLES["decode"],
        features=tuple(feature.name for feature in features_asked_for(config)),
        generates=config.model_config.runner_type != "pooling",
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )
    profile, eager = load_profile(noted(config, "runner_profile", None)), config.model_config.enforce_eager
    if (role := profile.disaggregation.role) and _transfer_role(config) not in (KV_ROLES[role], "kv_both"):
        raise Refusal(
            f'the profile\'s disaggregation.role = "{role}" needs --scheduler-cls {SCHEDULER} and a '
            f"--kv-transfer-config with kv_role {KV_ROLES[role]}; runner-core serve and engine_args set both"
        )
    device = current_platform.device_type
    # As in vLLM, --enforce-eager overrides the other flags for graphs.
    graph = with_graph_flags(profile.graph, {} if eager else noted(config, GRAPHS, {}), engine.max_drafts)
    mode_reason = "named in the profile" if profile.graph.mode else "--compilation-config"
    profile = evolve(profile, graph=graph)
    selection = Selection(
        profile, engine, enforce_eager=eager, platform_backend=platform_backend(), mode_reason=mode_reason
    )
    if selection.backend.device.type != device:
        raise Refusal(f"the {selection.backend_name} backend cannot run on the {device} platform: {how_to_choose()}")
    refuse_variance(config, selection)
    return selection


def sampler_settings(config: VllmConfig) -> SamplerSettings:
    model, reasoning, thinking = config.model_config, config.reasoning_config, None
    if reasoning and reasoning.reasoning_start_token_ids and (end := reasoning.reasoning_end_token_ids):
        thinking = ThinkingMarkers(
            reasoning.reasoning_start_token_ids, reasoning.natural_reasoning_end_token_ids or end, end
        )
    return SamplerSettings(
        seed=model.seed + config.parallel_config.data_parallel_index,  # or replicas would give the same answers
        report_processed=model.logprobs_mode.startswith("processed"),
        report_logits=model.logprobs_mode.endswith("logits"),
        count_nans=envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        masked_ids=model.masked_token_ids or (),
        thinking=thinking,
    )
