"""Torch modules that call the backend's operations."""

import torch
from torch import Tensor, nn

from runner_strategies import Activation, AnyWeight, Backend, Norm, Rotary


def _with_dense_rows(x: Tensor) -> Tensor:
    """Kernels read a row's values side by side. Gemma 3n passes one stream of several that are interleaved."""
    return x if x.stride(-1) == 1 else x.contiguous()


class BackendLinear(nn.Module):
    def __init__(self, backend: Backend, weight: AnyWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.backend = backend
        self.operand = weight
        self.float_bias = None if bias is None else bias.detach().float()

    def forward(self, x: Tensor, *, with_bias: bool = True, dtype: torch.dtype | None = None) -> Tensor:
        return self.backend.linear(_with_dense_rows(x), self.operand, self.float_bias if with_bias else None, dtype)


class BackendNorm(nn.Module):
    def __init__(self, backend: Backend, norm: Norm) -> None:
        super().__init__()
        self.backend = backend
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return self.backend.normalize(_with_dense_rows(x), self.norm)
        return self.backend.add_normalize(x, residual, self.norm)


class BackendActivation(nn.Module):
    def __init__(self, backend: Backend, activation: Activation, gated: bool) -> None:
        super().__init__()
        self.backend = backend
        self.activation = activation
        self.gated = gated

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.activate(x, self.activation, self.gated)


class BackendRotary(nn.Module):
    def __init__(self, backend: Backend, rotary: Rotary, head_size: int) -> None:
        super().__init__()
        self.backend = backend
        self.rotary = rotary
        self.head_size = head_size

    def forward(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        by_head = positions.shape[0], -1, self.head_size
        if key is None:
            self.backend.rotate(query.view(by_head), positions, self.rotary)
        else:
            self.backend.rotate_pair(query.view(by_head), key.view(by_head), positions, self.rotary)
        return query, key
