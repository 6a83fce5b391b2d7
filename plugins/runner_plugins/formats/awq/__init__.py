"""The AWQ format and the layout of its tensors. The adapter says which layers have it."""

import torch
from torch import Tensor

from runner_plugins.formats.eight_bit import Tensors, scales_in
from runner_plugins.formats.four_bit import TWO_IN_A_BYTE, as_bytes, join_codes, narrow_scales, split_bytes
from runner_strategies import Weight, WeightFormat, WeightScheme


def _by_output(words: Tensor) -> Tensor:
    """[n, outputs / 8] in int32 -> the codes, [outputs, n]. A word has four even outputs, and then four odd ones."""
    return split_bytes(as_bytes(words)).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


def awq_scheme(group: int | None) -> WeightScheme:
    """AutoAWQ's `gemm` layout, in which each tensor is transposed and packed along the outputs."""

    def read(tensors: Tensors) -> Weight:
        values = tensors["qweight"]
        return Weight(
            values, tensors["scales"], (1, group or 2 * values.shape[2]), bits=4, zero_points=tensors["qzeros"]
        )

    stored = {"qweight": TWO_IN_A_BYTE, "scales": narrow_scales(group), "qzeros": scales_in((1, group), torch.uint8)}
    return WeightScheme(
        stored,
        read,
        converters={
            "qweight": lambda words, _: {"qweight": join_codes(_by_output(words))},
            "scales": lambda scales, _: {"scales": scales.T},
            "qzeros": lambda words, _: {"qzeros": _by_output(words)},
        },
    )


class AWQ(WeightFormat):
    """AWQ's 4-bit weights, with a scale and a zero point for each group of inputs."""

    vllm_adapter = "runner_plugins.formats.awq.vllm_adapter"
    quantizes_tables = True
