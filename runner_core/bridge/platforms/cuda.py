"""Beside vLLM's own CUDA platform we have no hook on the configuration, so the worker adjusts its own copy."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.distributed import parallel_state
from vllm.platforms import current_platform

from runner_core.bridge.config.model_defaults import undo_kernel_choices
from runner_core.bridge.platforms.pending_attention import choose_pending_attention
from runner_core.bridge.scheduler.choice import settle_scheduler_from_worker

FLASH_MLA_BLOCK_SIZE = 64


def adopt(config: VllmConfig) -> None:
    """Does what our own platforms do while the configuration is made. Elsewhere it does nothing."""
    if not current_platform.is_cuda():
        return
    settle_scheduler_from_worker(config)
    undo_kernel_choices(config)
    compilation = config.compilation_config
    compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
    compilation.custom_ops, compilation.ir_enable_torch_wrap = ["all"], False
    if config.kernel_config.moe_backend == "auto":  # others rearrange the experts' weights as they load
        config.kernel_config.moe_backend = "triton"
    if config.parallel_config._all2all_backend_auto_one_sided:  # vLLM's choice, not the user's
        config.parallel_config.all2all_backend = "allgather_reducescatter"
    parallel_state.set_custom_all_reduce(not config.parallel_config.disable_custom_all_reduce)
    if config.model_config.use_mla and not (cache := config.cache_config).user_specified_block_size:
        cache.block_size = FLASH_MLA_BLOCK_SIZE
        cache.user_specified_block_size = True  # or vLLM would choose again

    choose_pending_attention(config)
