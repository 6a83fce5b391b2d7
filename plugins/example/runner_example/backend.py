import numpy as np
import torch
from torch import Tensor

from runner_backends import HostBackend
from runner_strategies import Backend, Weight, kernel


def _multiply(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    np.matmul(x.numpy(), matrix.numpy().T, out=out.numpy())
    if bias is not None:
        out += bias


def _numpy_can_read(x: Tensor, weight: Weight) -> bool:
    return x.dtype == weight.values.dtype == torch.float32 and weight.is_simple


class NumpyBackend(HostBackend):
    """Multiplies float32 matrices with NumPy. Every other operation runs its portable default."""

    @kernel(Backend.linear, when=_numpy_can_read)
    def _linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*x.shape[:-1], weight.outputs, dtype=torch.float32)
        self.launch(_multiply, out, x, weight.values[0], bias)  # a graph replays this call on the same memory
        return out.to(dtype or x.dtype)
