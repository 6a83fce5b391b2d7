"""Settings of vLLM's that a worker would have to act on, and ours does not.

One that would change results or promise something is refused. One that only tunes vLLM's own runner gets a warning.
"""

from typing import Any

from attrs import frozen
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from runner_core.bridge.config.features import Feature, Features
from runner_core.bridge.config.given_flags import TUNING, noted
from runner_core.notices import warn


@frozen
class Setting:
    flag: str
    path: str  # in VllmConfig; a field that this version of vLLM lacks counts as not set
    harmless: tuple[Any, ...] = ()  # values that count as not set, besides None, False, zero and empty ones

    def is_set(self, config: VllmConfig) -> bool:
        value: Any = config
        for name in self.path.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
        return bool(value) and value not in self.harmless


def _flag(path: str, *harmless: Any) -> Setting:
    """A setting whose flag is named after its field."""
    return Setting("--" + path.rpartition(".")[2].replace("_", "-"), path, harmless)


def _nested(path: str, *harmless: Any) -> Setting:
    """A setting without a flag of its own, which is given inside a JSON flag."""
    part, _, field = path.partition(".")
    return Setting(f"--{part.replace('_', '-')}.{field}", path, harmless)


# On CUDA, experts are computed by vLLM's Triton kernel.
EXPERT_KERNELS = ("auto", "triton") if current_platform.is_cuda() else ("auto",)
REFUSED = (
    _flag("model_config.use_fp64_gumbel"),
    _flag("model_config.checkpoint_prepare_on_startup"),
    _flag("model_config.sleep_mode_backend", "cumem"),
    _flag("model_config.sleep_preserve_parameter_names"),
    _flag("lora_config.enable_tower_connector_lora"),
    Setting("--enable-lora-embedding-modules", "lora_config.enable_embedding_modules"),
    _flag("kernel_config.moe_backend", *EXPERT_KERNELS),
    _flag("kernel_config.linear_backend", "auto"),
    _flag("kernel_config.monokernel"),
    _flag("parallel_config.enable_elastic_ep"),
    _flag("model_share_config"),
    _nested("kernel_config.linear_backend_per_quant"),
    _nested("attention_config.backend_per_kind"),
    _nested("attention_config.hisparse_config"),
    _nested("attention_config.use_non_causal"),
    _nested("attention_config.indexer_kv_dtype", "auto", "bf16"),
    Setting("--eplb-config.initial_placement", "parallel_config.eplb_config.initial_placement"),
    _nested("kv_transfer_config.enable_kv_checksum"),
    _nested("speculative_config.moe_backend", *EXPERT_KERNELS),
    _nested("speculative_config.draft_temperature_scale"),
)
WITHOUT_EFFECT = (
    _flag("optimization_level", 2),
    _flag("performance_mode", "balanced", "throughput"),  # `throughput` concerns only the scheduler
    _flag("cache_config.kv_sharing_fast_prefill"),
    _flag("lora_config.fully_sharded_loras"),
    _flag("lora_config.specialize_active_lora"),
    Setting("--lora-split-k-reduction", "lora_config.split_k_reduction", ("atomic",)),
    _flag("model_config.sleep_mode_offload_cudagraph"),
    _flag("model_config.enable_nccl_comm_suspend"),
    Setting("--mamba-backend", "mamba_config.backend.name", ("TRITON", "CPU")),
    Setting("--mamba-prefill-backend", "mamba_config.prefill_backend.name", ("TRITON",)),
    _flag("additional_config.gdn_prefill_backend"),
    _flag("additional_config.kda_prefill_backend"),
    _flag("additional_config.kda_decode_backend"),
    _flag("load_config.release_weight_page_cache"),
    Setting("--eplb-config.log_balancedness", "parallel_config.eplb_config.log_balancedness"),
    Setting("--eplb-config.enable_migration_batching", "parallel_config.eplb_config.enable_migration_batching"),
    _flag("parallel_config.dcp_comm_backend", "ag_rs"),
    _flag("parallel_config.dcp_q_replicate"),
    _flag("parallel_config.enable_batch_sharded_sampling"),
    _flag("parallel_config.enable_hc_sp"),
    _flag("observability_config.cudagraph_metrics"),
    _flag("observability_config.enable_layerwise_nvtx_tracing"),
    _flag("observability_config.jit_monitor_mode", "warn"),
    _flag("observability_config.jit_monitor_verbose"),
    _nested("speculative_config.use_local_argmax_reduction"),
)


def setting_features(config: VllmConfig) -> Features:
    yield from (Feature(setting.path, setting.flag, setting.is_set(config)) for setting in REFUSED)
    model = config.model_config  # on CUDA, sleep mode turns the allocator on, and is then refused under its own name
    asks_for_allocator = model.enable_cumem_allocator and not model.enable_sleep_mode
    yield Feature("model_config.enable_cumem_allocator", "--enable-cumem-allocator", asks_for_allocator)
    yield Feature("batch_invariance", "VLLM_BATCH_INVARIANT on this backend", envs.VLLM_BATCH_INVARIANT)


def warn_of_settings(config: VllmConfig) -> None:
    idle = [*(setting.flag for setting in WITHOUT_EFFECT if setting.is_set(config)), *noted(config, TUNING, ())]
    if config.parallel_config.decode_context_parallel_size == 1:  # vLLM sets these for some models in any case
        idle = [flag for flag in idle if not flag.startswith("--dcp")]
    if idle:
        warn(f"these tune vLLM's own runner, and have no effect on ours: {', '.join(idle)}")
