from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import knobs

from runner_backends.accelerator import AcceleratorBackend
from runner_backends.accelerator.graphs import CapturedLaunches, DevicePool
from runner_backends.cuda import launches
from runner_backends.reference import ReferenceBackend
from runner_graph import call_on_host
from runner_graph.host import unrecorded
from runner_strategies import DeviceMemory, GraphPool, Refusal


def _weak(tensor: Tensor) -> Tensor:
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class CudaBackend(AcceleratorBackend):
    """Triton attention, vLLM's other kernels, and CUDA graphs."""

    vllm_adapter: ClassVar[str | None] = "runner_backends.cuda.vllm_adapter"
    platform = None
    runtime = torch.cuda
    takes_host_params = False

    def __new__(cls, options: Any) -> "CudaBackend":
        return super().__new__(Interpreted if knobs.runtime.interpret else cls)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.kernels |= {kernel.__name__: kernel for kernel in launches.ALL}
        self._open_device()

    def _open_device(self) -> None:
        if not torch.cuda.is_available():
            raise Refusal("the cuda backend needs a GPU that torch can use")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._capture_stream = torch.cuda.Stream()
        with torch.cuda.stream(self._capture_stream):  # cuBLAS cannot start while a stream is captured
            square = torch.ones(16, 16, device=self.device)
            torch.mm(square, square)

    def graph_pool(self) -> GraphPool:
        return DevicePool(torch.cuda, self._capture_stream, lambda: CapturedLaunches(torch.cuda.CUDAGraph()), _weak)


class Interpreted(CudaBackend):
    """With TRITON_INTERPRET=1 the same kernels run on the host, slowly, and in the host's graphs."""

    vllm_adapter = None  # its kernels need a GPU

    def _open_device(self) -> None:
        self.device = torch.device("cpu")

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        call_on_host(self._interpret, kernel, *arguments)

    def _interpret(self, kernel: Callable[..., None], *arguments: Any) -> None:
        with unrecorded(), np.errstate(all="ignore"):
            super().run(kernel, *arguments)

    def memory(self) -> DeviceMemory:
        return ReferenceBackend.memory(self)

    def graph_pool(self) -> GraphPool:
        return ReferenceBackend.graph_pool(self)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return ReferenceBackend.upload(self, array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return ReferenceBackend.download(self, tensor)
