"""Linear layers, the embedding, norms, activations and rope. All but `product` always compute in float32."""

import torch
import torch.nn.functional as F
from attrs import evolve
from torch import Tensor

from runner_strategies.operands import Activation, Norm, Rotary
from runner_strategies.portable.cache import block_of
from runner_strategies.weights import Weight


def product(x: Tensor, weight: Weight, matrix: int, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`x` times one of the weight's matrices, in `dtype`. It first transforms and rounds `x`, as the weight says."""
    x = weight.prepared_input(x, matrix)
    return F.linear(x.to(dtype), weight.dequantized(matrix).to(dtype), None if bias is None else bias.to(dtype))


def linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    """[T, matrices, inputs] -> [T, matrices, outputs]"""
    for matrix in range(x.shape[1]):
        out[:, matrix] = product(x[:, matrix], weight, matrix, torch.float32, bias)


def embed(out: Tensor, ids: Tensor, table: Weight) -> None:
    """[T] -> [T, width]. Only the rows that are asked for are dequantised."""
    scales, zero_points = (
        None if by_block is None else by_block[:, block_of(ids, table.block[0])]
        for by_block in (table.scales, table.zero_points)
    )
    rows = evolve(table, values=table.values[:, ids], scales=scales, zero_points=zero_points, block=(1, table.block[1]))
    if table.output_scales is not None:
        rows = evolve(rows, output_scales=table.output_scales[:, ids])
    out.copy_(rows.dequantized())


def normalize(out: Tensor, x: Tensor, norm: Norm) -> None:
    """RMS norm or layer norm over the last dimension."""
    x = x.float()
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.gain
    out.copy_(x if norm.bias is None else x + norm.bias)


def add_normalize(out: Tensor, summed: Tensor, x: Tensor, residual: Tensor, norm: Norm) -> None:
    """The norm reads the sum before it is rounded into `summed`."""
    exact = x.float() + residual
    summed.copy_(exact)
    normalize(out, exact, norm)


def activate(out: Tensor, x: Tensor, activation: Activation) -> None:
    """It is gated if `x` is twice as wide as `out`."""
    gate, up = activation.of(x[..., : out.shape[-1]].float()), x[..., out.shape[-1] :]
    out.copy_(gate * up if up.numel() else gate)


def rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> None:
    """Rope on the leading part of each head, in place."""
    cos, sin = rotary.table[positions, None].float().chunk(2, dim=-1)
    part = x[..., : rotary.table.shape[1]]
    first, second = (part[..., 0::2], part[..., 1::2]) if rotary.interleaved else part.chunk(2, dim=-1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
