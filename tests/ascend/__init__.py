"""An emulated Ascend device: the real operator schemas and shape rules, with CPU kernels and a stand-in runtime.

It cannot show the real kernels' numbers or speed, or HCCL. `install` changes the process for good.
"""

import functools

import torch
from torch.overrides import TorchFunctionMode

from ascend import operators, runtime, wheel
from ascend.torch_operators import DeviceRules
from runner_backends.npu import NpuBackend
from runner_core.runner import Runner
from runner_core.selection import Selection


class _NamingTheDeviceOpensIt(TorchFunctionMode):
    """The emulated device's tensors are the host's, so only a `device` argument tells the two apart."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        names_it = any(isinstance(value, torch.device) for value in (*args, *(kwargs or {}).values()))
        if names_it and isinstance(result, torch.Tensor) and not result.is_meta:
            runtime.Device.current.open()
        return result


def _under_the_rules(method):
    @functools.wraps(method)
    def checked(runner, *arguments, **keywords):
        if not isinstance(runner.selection.backend, NpuBackend):  # the conformance kit runs the reference too
            return method(runner, *arguments, **keywords)
        runtime.Device.current.open()
        with DeviceRules():
            return method(runner, *arguments, **keywords)

    return checked


def install():
    device = runtime.Device()
    wheel.define_operators(runtime.torch_npu_module(device))
    operators.implement(device)
    for name in ("execute", "sample", "dummy_run"):
        setattr(Runner, name, _under_the_rules(getattr(Runner, name)))
    select = Selection.__init__

    def select_watched(*arguments, **keywords):
        with _NamingTheDeviceOpensIt():
            select(*arguments, **keywords)

    Selection.__init__ = select_watched
    return device
