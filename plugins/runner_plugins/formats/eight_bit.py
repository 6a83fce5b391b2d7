"""The scheme of symmetric 8-bit weights, which several formats use under different names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner_strategies import StoredTensor, Weight, WeightScheme

Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None for all
BY_CHANNEL: Block = (1, None)
BY_TENSOR: Block = (None, None)


def eight_bit_scheme(dtype: torch.dtype, block: Block, scale_name: str, ignored: tuple[str, ...] = ()) -> WeightScheme:
    """The weights stay at 8 bits in memory. Whether inputs are quantised too is left to the backend."""

    def read(tensors: Mapping[str, Tensor]) -> Weight:
        values = tensors["weight"]
        return Weight(values, tensors[scale_name], (block[0] or 1, block[1] or values.shape[2]))

    return WeightScheme({"weight": StoredTensor(dtype), scale_name: StoredTensor(torch.float32, *block)}, read, ignored)
