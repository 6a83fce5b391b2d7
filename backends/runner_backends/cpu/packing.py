"""Weights rearranged into the panels that tile.c multiplies: [matrices, panels, inputs, 16 outputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_graph.arena import Arena
from runner_strategies import PackedWeight, Weight

PANEL = 16
FLOAT8_RESCALE = 2.0**40  # see FLOAT8_INPUT_GAIN in linear.c


def _panels(values: Tensor, arena: Arena) -> Tensor:
    matrices, outputs, inputs = values.shape
    dtype, spare = values.dtype, -outputs % (2 * PANEL)
    if dtype.itemsize == 1:
        values = values.view(torch.int8)
    if spare:
        values = F.pad(values, (0, 0, 0, spare))
    if dtype in (torch.bfloat16, torch.float8_e4m3fn):  # outputs i and i + 8 lie side by side
        source = values.unflatten(1, (-1, 2, PANEL // 2)).permute(0, 1, 4, 3, 2)
    else:
        source = values.unflatten(1, (-1, PANEL)).transpose(2, 3)
    packed = torch.empty(source.shape, dtype=source.dtype, device="meta")
    if not source.is_meta:
        packed = arena.empty_like(packed).copy_(source)
    return packed.view(matrices, -1, inputs, PANEL).view(dtype)


def pack(weight: Weight, arena: Arena) -> PackedWeight:
    _, outputs, inputs = weight.values.shape
    scales = weight.scales
    if scales is not None:
        scales = scales.repeat_interleave(weight.block[0], dim=1)[:, :outputs]
        scales = _panels(scales * FLOAT8_RESCALE if weight.values.is_floating_point() else scales, arena)
    return PackedWeight(_panels(weight.values, arena), scales, outputs, inputs, span=weight.block[1])
