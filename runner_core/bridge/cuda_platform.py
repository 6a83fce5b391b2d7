"""Beside vLLM's own CUDA platform we have no hook on the configuration, so the worker adjusts its own copy."""

from importlib import import_module

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from runner_core.bridge import quantization
from runner_core.bridge.attention import PendingAttentionBackend
from runner_core.bridge.platform import needed_scheduler
from runner_strategies import Refusal

# vLLM's CUDA classes for these do not go through the latent attention wrapper.
GENERIC_MODELS = {
    "DeepseekV32ForCausalLM": ("deepseek_v2", "DeepseekV3ForCausalLM"),
    "GlmMoeDsaForCausalLM": ("deepseek_v2", "GlmMoeDsaForCausalLM"),
    "DeepseekV32MTPModel": ("deepseek_mtp", "DeepSeekMTP"),
}


def adopt(config: VllmConfig) -> None:
    """Does what our own platforms do while the configuration is made. Elsewhere it does nothing."""
    if not current_platform.is_cuda():
        return
    if (scheduler := needed_scheduler(config)) and not config.scheduler_config.scheduler_cls:
        raise Refusal(f"on vLLM's CUDA platform, these flags also need --scheduler-cls {scheduler}")
    compilation = config.compilation_config
    compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
    compilation.custom_ops, compilation.ir_enable_torch_wrap = ["all"], False
    config.kernel_config.moe_backend = "triton"  # others rearrange the experts' weights as they load
    if config.parallel_config._all2all_backend_auto_one_sided:  # vLLM's choice, not the user's
        config.parallel_config.all2all_backend = "allgather_reducescatter"
    parallel_state.set_custom_all_reduce(False)

    if config.attention_config.backend in (None, AttentionBackendEnum.CUSTOM):  # another is refused
        register_backend(AttentionBackendEnum.CUSTOM)(PendingAttentionBackend)
        config.attention_config.backend = AttentionBackendEnum.CUSTOM
    for architecture, (module, name) in GENERIC_MODELS.items():
        ModelRegistry.register_model(architecture, getattr(import_module(f"vllm.model_executor.models.{module}"), name))
    quantization.register()
    config.quant_config = VllmConfig.get_quantization_config(config.model_config, config.load_config)
