"""Memory, copies and matrix products on a device whose torch module looks like `torch.cuda`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import AnyWeight, Backend, DeviceMemory, Pending, Weight, kernel


def _is_unquantized(weight: AnyWeight) -> bool:
    return isinstance(weight, Weight) and weight.is_simple and weight.scales is None


def _multiply(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if matrix.dtype == out.dtype:  # a float32 router keeps its precision
        x = x.to(out.dtype)
    if out.dtype == x.dtype:
        torch.mm(x, matrix.to(x.dtype).T, out=out)
    else:
        out.copy_(F.linear(x, matrix.to(x.dtype)))
    if bias is not None:
        out.add_(bias)


def _is_quantized(weight: AnyWeight) -> bool:
    return isinstance(weight, Weight) and not _is_unquantized(weight)


def _restore_and_multiply(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    _multiply(out, weight.prepared_input(x).to(x.dtype), weight.dequantized().to(x.dtype), bias)


def _multiply_per_head(out: Tensor, x: Tensor, matrices: Tensor) -> None:
    torch.bmm(x.transpose(0, 1), matrices.to(x.dtype).mT, out=out.transpose(0, 1))


@cache
def _second_stream(runtime: Any) -> Any:
    """One serves the process. Its first use is in a model's eager trial pass, where libraries can start."""
    return runtime.Stream()


class AcceleratorBackend(Backend):
    """A base for a device that runs ahead of the host. A subclass sets `device` and `runtime`, and adds `graph_pool`.

    Products go to the device's BLAS library, in the model's type. If a subclass has no kernel for a quantised weight,
    the weight is restored for each product.
    """

    runtime: Any
    """torch's module for the device, such as `torch.cuda` or `torch.npu`."""
    free_tokens = 128

    def memory(self) -> DeviceMemory:
        """What the driver reports. It waits for the device."""
        self.runtime.synchronize()
        self.runtime.empty_cache()  # otherwise the memory that torch has cached would count as in use
        free, total = self.runtime.mem_get_info()
        return DeviceMemory(total, free)

    def allocate(self, size: int) -> Tensor:
        """Zeroed bytes from torch's allocator."""
        return torch.zeros(size, dtype=torch.int8, device=self.device)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """Copies through pinned memory, which torch's allocator keeps until the transfer is done."""
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copies into pinned memory. The returned function waits for that copy, but not for later work."""
        copy, done = tensor.to("cpu", non_blocking=True), self.runtime.Event()
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return copy

        return wait

    def start_beside(self, function: Callable[..., Tensor], *arguments: Tensor) -> Pending[Tensor]:
        """Queues the function on the second stream, behind all that the current one has been given so far."""
        second = _second_stream(self.runtime)
        second.wait_stream(self.runtime.current_stream())
        with self.runtime.stream(second):
            result = function(*arguments)

        def join(_: object) -> Tensor:
            self.runtime.current_stream().wait_stream(second)
            return result

        return Pending(partial(join, arguments))  # it keeps the arguments, which the second stream may still read

    @kernel(Backend.linear, when=_is_unquantized)
    def _blas_linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
        self.launch(_multiply, out.view(-1, weight.outputs), x.reshape(-1, x.shape[-1]), weight.values[0], bias)
        return out

    @kernel(Backend.linear, when=_is_quantized)
    def _restored_linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The portable default, but in the model's type: a float32 product would leave the matrix units idle."""
        self.portable_operations.add(Backend.linear)
        out = self.empty(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
        self.launch(_restore_and_multiply, out.view(-1, weight.outputs), x.reshape(-1, x.shape[-1]), weight, bias)
        return out

    @kernel(Backend.linear_per_head, when=_is_unquantized)
    def _blas_linear_per_head(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        self.launch(_multiply_per_head, out, x, weight.values)
