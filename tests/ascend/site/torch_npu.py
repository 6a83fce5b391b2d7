"""With this folder and `tests` on PYTHONPATH, every process that imports torch_npu gets the emulated device.

vLLM then runs on our real npu platform, except for what needs tensors that are not the host's.
"""

import sys

import ascend
from runner_core.bridge.platforms.devices import AcceleratorPlatform


def _in_host_memory(platform):
    platform.device_type, platform.dispatch_key, platform.dist_backend = "cpu", "CPU", "gloo"
    platform.device_name = "meta"  # vLLM makes a `torch.device` of it, and our commands must not take it for the CPU
    platform.is_pin_memory_available = classmethod(lambda _: False)
    platform._runtime = classmethod(lambda _: sys.modules["torch_npu"].npu)


AcceleratorPlatform.__init_subclass__ = classmethod(_in_host_memory)
ascend.install()  # which also takes this module's place
