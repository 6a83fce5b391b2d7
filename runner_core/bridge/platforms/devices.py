"""A vLLM platform for each backend, made from its `platform`. vLLM looks one up here as an attribute, by its name."""

import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from runner_core import registry
from runner_core.bridge.platforms.host import HostPlatform
from runner_strategies import DevicePlatform, Refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class BackendPlatform(HostPlatform):
    description: ClassVar[DevicePlatform]
    kernel_block_size: ClassVar[int | None]  # if the backend takes only one

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        if cls.kernel_block_size and not (cache := vllm_config.cache_config).user_specified_block_size:
            cache.block_size = cls.kernel_block_size
            cache.user_specified_block_size = True  # or vLLM would choose again

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from runner_core.bridge.config.connectors import fit_connectors

        super().check_and_update_config(vllm_config)
        fit_connectors(vllm_config.kv_transfer_config, cls.description)


class AcceleratorPlatform(BackendPlatform):
    @classmethod
    def _runtime(cls) -> Any:
        return getattr(torch, cls.device_type)

    @classmethod
    def _is_open(cls) -> bool:
        """Whether this process has started the device's runtime. One that cannot tell counts as not started."""
        return bool(getattr(cls._runtime(), "is_initialized", lambda: False)())

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        if cls._is_open():  # a forked child could not use the device, and vLLM checks that only for CUDA and XPU
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return str(cls._runtime().get_device_name(device_id))

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        if not cls._is_open():  # vLLM asks in the front end, and takes an error to mean its default batch sizes
            raise NotImplementedError("asking for the device's memory would open the device")
        return int(cls._runtime().get_device_properties(device_id).total_memory)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        cls._runtime().set_device(device)


def __getattr__(name: str) -> type[BackendPlatform]:
    if name not in registry.installed():
        raise AttributeError(name)
    return _platform_class(name)


@cache
def _platform_class(name: str) -> type[BackendPlatform]:
    backend = registry.load(name, "backend")
    device: DevicePlatform | None = backend.platform
    if device is None:
        raise Refusal(f"the {name} backend runs on vLLM's own platform; unset RUNNER_PLATFORM")
    if device.module:
        try:
            import_module(device.module)
        except ImportError as error:
            raise ImportError(f"the {name} platform needs {device.needs or device.module}: {error}") from error
    attributes: dict[str, Any] = {
        "__module__": __name__,
        "runner_backend": name,
        "description": device,
        "kernel_block_size": backend.block_size,
        "device_name": device.device_type,
        "device_type": device.device_type,
        "dispatch_key": device.dispatch_key,
        "dist_backend": device.collectives,
        "ray_device_key": device.ray_resource,
    }
    if variable := device.visible_devices_variable:
        attributes["device_control_env_var"] = variable
        attributes["ray_noset_device_env_vars"] = [f"RAY_EXPERIMENTAL_NOSET_{variable}"]
    return type(name, (BackendPlatform if device.device_type == "cpu" else AcceleratorPlatform,), attributes)
