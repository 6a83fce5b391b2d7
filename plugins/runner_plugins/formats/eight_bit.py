"""The scheme of 8-bit weights, which several formats use under different names."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from runner_strategies import InputQuantization, StoredTensor, Weight, WeightScheme

Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None for all
Tensors = Mapping[str, Tensor]
BY_CHANNEL: Block = (1, None)
BY_TENSOR: Block = (None, None)
ONE_NUMBER = StoredTensor(torch.float32, *BY_TENSOR)


def scales_in(block: Block, dtype: torch.dtype = torch.float32) -> StoredTensor:
    """Scales or zero points, one for each block."""
    return StoredTensor(dtype, *block, repeatable=True)


def block_of(block: Block, inputs: int) -> tuple[int, int]:
    """`Weight.block`. One scale for a whole matrix arrives repeated for each output."""
    return block[0] or 1, block[1] or inputs


def static_rounding(dtype: torch.dtype, scales: Tensor, zero_points: Tensor | None = None) -> InputQuantization:
    """From [matrices, outputs, 1]. The parts of a fused layer share an input, so the one with the widest range wins."""
    scale, part = scales[..., 0].max(1, keepdim=True)
    zero_point = None if zero_points is None else zero_points[..., 0].gather(1, part)[:, 0].float()
    return InputQuantization(dtype, scale[:, 0], zero_point=zero_point)


def eight_bit_scheme(
    dtype: torch.dtype,
    block: Block,
    scale_name: str,
    rounding: Callable[[Tensors], InputQuantization | None],
    others: Mapping[str, StoredTensor],
) -> WeightScheme:
    """Symmetric weights. `rounding` gives that of the input, and may read the `others`."""

    def read(tensors: Tensors) -> Weight:
        values = tensors["weight"]
        return Weight(
            values, tensors[scale_name], block_of(block, values.shape[2]), input_quantization=rounding(tensors)
        )

    return WeightScheme({"weight": StoredTensor(dtype), scale_name: scales_in(block), **others}, read)
