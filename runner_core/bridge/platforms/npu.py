"""Our platform on an Ascend machine."""

from typing import TYPE_CHECKING, Any

import torch

from runner_core.bridge.platforms.host import HostPlatform

try:
    import torch_npu
except ImportError as error:
    raise ImportError(f"the npu platform needs the npu extra and CANN: {error}") from error

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BLOCK_SIZE = 128  # the one size that all of Ascend's attention operators take


class NpuPlatform(HostPlatform):
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    ray_device_key = "NPU"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return str(torch_npu.npu.get_device_name(device_id))

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return int(torch_npu.npu.get_device_properties(device_id).total_memory)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def set_device(cls, device: torch.device | Any) -> None:
        torch_npu.npu.set_device(device)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        if not (cache := vllm_config.cache_config).user_specified_block_size:
            cache.block_size, cache.user_specified_block_size = BLOCK_SIZE, True  # or vLLM would choose again
