"""A vLLM platform for machines on which the official package finds none."""

import platform
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from runner_core.bridge.class_paths import SERVER_GUARD, WORKER

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class HostPlatform(Platform):
    """vLLM is still being imported when this class is made, so its methods import what they need."""

    _enum = PlatformEnum.OOT
    runner_backend = "cpu"  # what `backend = "auto"` means here; only our platforms have this attribute
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "GPU"  # vLLM places ranks only on what Ray calls accelerators, so a node declares one for each

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's are for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return platform.machine()

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL's connector would pin the process to what this returns."""
        return []

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        """The plugin for it refuses a backend that cannot release memory."""
        return True

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "runner_core.bridge.platforms.pending_attention.PendingAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "runner_core.bridge.ranks.communicator.ReplayableCommunicator"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from runner_core.bridge.model.formats import register_formats

        register_formats()  # vLLM checks a checkpoint's format against its own kernels before any worker exists
        if parser is None:
            return
        if parser.get_default("middleware") == []:  # the parser of a server
            parser.set_defaults(middleware=[SERVER_GUARD])
        if cls.device_type == "cpu":
            # On a CPU nothing overlaps, and async scheduling would only delay each step's tokens by one step.
            parser.set_defaults(async_scheduling=False)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from runner_core.bridge.config.given_flags import note_given_flags
        from runner_core.bridge.config.model_defaults import undo_kernel_choices
        from runner_core.bridge.config.speculation import restore_target_length

        undo_kernel_choices(vllm_config)
        note_given_flags(vllm_config)
        if vllm_config.parallel_config.worker_cls in ("auto", WORKER):
            restore_target_length(vllm_config)
        if not vllm_config.compilation_config.mode:  # not set; any other is refused later
            vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from runner_core.bridge.config.formats import settle_formats
        from runner_core.bridge.config.given_flags import note
        from runner_core.bridge.config.layout import LOCAL_REPLICAS
        from runner_core.bridge.config.limits import refuse_unsupported
        from runner_core.bridge.scheduler.choice import use_our_scheduler

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = WORKER
        if vllm_config.parallel_config.worker_cls == WORKER and vllm_config.model_config is not None:
            settle_formats(vllm_config)
            refuse_unsupported(vllm_config)
            if (replicas := vllm_config.parallel_config.data_parallel_size_local) > 1:
                note(vllm_config, LOCAL_REPLICAS, replicas)
            use_our_scheduler(vllm_config)
            if vllm_config.model_config.is_mm_prefix_lm and vllm_config.scheduler_config.is_multimodal_model:
                # An image's tokens attend to each other, so they need one pass. vLLM's CUDA platform does the same.
                vllm_config.scheduler_config.disable_chunked_mm_input = True

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from runner_core.bridge.step.requests import validate

        validate(params)
