"""The reference backend's operations in a form that a stream can run ahead of the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from runner_backends.accelerator import sampling
from runner_backends.reference import ReferenceBackend
from runner_strategies import DeviceMemory, Weight


def linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    values = weight.values
    if weight.scales is not None:
        values = torch.stack([weight.dequantized(matrix) for matrix in range(len(values))]).to(x.dtype)
    if len(values) > 1:
        out.copy_(torch.bmm(x.transpose(0, 1), values.mT).transpose(0, 1))
    elif out.dtype != x.dtype or bias is not None:
        product = F.linear(x, values[0].to(x.dtype))
        out.copy_(product if bias is None else product + bias)
    else:
        torch.mm(x[:, 0], values[0].to(x.dtype).T, out=out[:, 0])


class AcceleratorBackend(ReferenceBackend):
    """`kernels` replaces the reference's functions by name. Those that remain do not read values on the host."""

    runtime: Any  # torch.cuda or torch.npu
    free_tokens = 128

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.kernels: dict[str, Callable[..., None]] = {
            "linear": linear,
            "truncate_logits": sampling.truncate_logits,
            "pick_tokens": sampling.pick_tokens,
        }

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        self.kernels.get(kernel.__name__, kernel)(*arguments)

    def memory(self) -> DeviceMemory:
        self.runtime.synchronize()
        self.runtime.empty_cache()  # or what measuring took would count as in use
        free, total = self.runtime.mem_get_info()
        return DeviceMemory(total, free)

    def allocate(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int8, device=self.device)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """torch's allocator of pinned memory keeps the staging copy until the transfer is done."""
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy, done = tensor.to("cpu", non_blocking=True), self.runtime.Event()  # into pinned memory
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return copy

        return wait
