"""Weights rearranged into the panels that tile.c multiplies: [matrices, panels, inputs, a panel's outputs]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from attrs import field, frozen
from torch import Tensor

from runner_strategies import PackedWeight, Weight

FLOAT8_RESCALE = 2.0**40  # see FLOAT8_INPUT_GAIN in linear.c


@frozen
class Layout:
    """What one build of the kernels expects."""

    panel: int
    """The number of outputs in a panel."""
    two_at_once: bool = field(converter=bool)
    """Whether it multiplies two bfloat16 inputs in one instruction."""

    def _panels(self, values: Tensor, empty: Callable[..., Tensor]) -> Tensor:
        matrices, outputs, inputs = values.shape
        dtype, in_twos = values.dtype, self.two_at_once and values.dtype == torch.bfloat16
        if dtype.itemsize == 1:
            values = values.view(torch.int8)
        if any(spare := (0, inputs % 2 if in_twos else 0, 0, -outputs % (2 * self.panel))):
            values = F.pad(values, spare)
        if in_twos:  # inputs 2k and 2k + 1 lie side by side
            source = values.unflatten(2, (-1, 2)).unflatten(1, (-1, self.panel)).transpose(2, 3)
        elif dtype in (torch.bfloat16, torch.float8_e4m3fn):  # outputs half a panel apart lie side by side
            source = values.unflatten(1, (-1, 2, self.panel // 2)).permute(0, 1, 4, 3, 2)
        else:
            source = values.unflatten(1, (-1, self.panel)).transpose(2, 3)
        packed = torch.empty(source.shape, dtype=source.dtype, device="meta")
        if not source.is_meta:
            packed = empty(*source.shape, dtype=source.dtype).copy_(source)
        return packed.view(matrices, -1, values.shape[2], self.panel).view(dtype)

    def pack(self, weight: Weight, empty: Callable[..., Tensor]) -> PackedWeight:
        """A simple weight in panels, in memory from `empty`. Each output gets scales of its own."""
        _, outputs, inputs = weight.values.shape
        scales = weight.scales
        if scales is not None:
            scales = scales.repeat_interleave(weight.block[0], dim=1)[:, :outputs]
            scales = self._panels(scales * FLOAT8_RESCALE if weight.values.is_floating_point() else scales, empty)
        return PackedWeight(self._panels(weight.values, empty), scales, outputs, inputs, span=weight.block[1])
