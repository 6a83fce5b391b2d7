"""Linear layers, norms, activations and rope. Each function computes in float32 and fills `out`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies import Activation, Weight


def linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    """[T, matrices, inputs] -> [T, matrices, outputs]"""
    for matrix in range(x.shape[1]):
        out[:, matrix] = F.linear(x[:, matrix].float(), weight.dequantized(matrix), bias)


def normalize(
    out: Tensor,
    summed: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> None:
    x = x.float()
    if residual is not None and summed is not None:
        x = x + residual
        summed.copy_(x)
    if centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain
    out.copy_(x if bias is None else x + bias)


def activate(out: Tensor, x: Tensor, activation: Activation) -> None:
    """Gated when `x` is twice as wide as `out`."""
    gate, up = x[:, : out.shape[1]].float(), x[:, out.shape[1] :]
    if activation == Activation.SILU:
        gate = F.silu(gate)
    else:
        gate = F.gelu(gate, approximate="tanh" if activation == Activation.GELU_TANH else "none")
    out.copy_(gate * up if up.numel() else gate)


def rotate(x: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    cos, sin = table[positions, None].float().chunk(2, dim=-1)
    part = x[..., : table.shape[1]]
    first, second = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, dim=-1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
