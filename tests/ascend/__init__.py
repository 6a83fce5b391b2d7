"""An emulated Ascend device: the real operator schemas and shape rules, with CPU kernels and a stand-in runtime.

It cannot show the real kernels' numbers or speed, NZ storage, or HCCL. `install` changes the process for good.
"""

from ascend import operators, runtime, wheel


def install():
    device = runtime.Device()
    wheel.define_operators(runtime.torch_npu_module(device))
    operators.implement(device)
    return device
