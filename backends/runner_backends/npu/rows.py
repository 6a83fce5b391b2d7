"""Norms, gated activations and rope."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies import Activation, Norm, Rotary


def is_rms(norm: Norm) -> bool:
    """Whether it is an RMS norm without a bias, which is all that the fused operators take."""
    return not norm.centred and norm.bias is None


def with_bias(out: Tensor, norm: Norm) -> Tensor:
    """Adds the norm's bias in place, if it has one. The RMS norm operators take none."""
    return out if norm.bias is None else out.add_(norm.bias)


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    """A centred norm, in float32."""
    return F.layer_norm(x.float(), norm.gain.shape, norm.gain, norm.bias, norm.eps).to(x.dtype)


def gated(x: Tensor, activation: Activation) -> Tensor:
    """The activated first half of each row, times its second half."""
    if activation == Activation.SILU:
        return cast(Tensor, torch.ops.npu.npu_swiglu(x))
    return cast(Tensor, torch.ops.npu.npu_geglu(x, -1, int(activation == Activation.GELU_TANH), True)[0])


def takes_rotary(rotary: Rotary) -> bool:
    """Whether `rotate` takes this rope.

    `rotate` reorders lanes, so it must take both a query and its keys, or neither. That is why no tensor has a say.
    """
    return rotary.table.shape[1] % 32 == 0


def rotate(
    tensors: tuple[Tensor] | tuple[Tensor, Tensor], positions: Tensor, rotary: Rotary, *, keep_lanes: bool
) -> None:
    """Rope in place.

    Without `keep_lanes`, interleaved pairs end up half the rotated size apart, as the prolog's operators leave them.
    """
    size = rotary.table.shape[1]
    parts = [x[..., :size] for x in tensors]
    halves = [part.unflatten(2, (-1, 2)).mT if rotary.interleaved else part for part in parts]
    rows = [part.flatten(1) for part in halves]
    keys = rows[1] if len(rows) == 2 else rows[0][:, :size]  # the operator needs both
    results = torch.ops.npu.npu_mrope(positions, rows[0], keys, rotary.table.to(keys.dtype), size)
    for part, rotated in zip(halves if keep_lanes else parts, results, strict=False):
        part.copy_(rotated.view(part.shape))
