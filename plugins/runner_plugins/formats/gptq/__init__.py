"""The GPTQ format and the layout of its tensors. The adapter says which layers have it."""

from functools import partial

import torch
from torch import Tensor

from runner_plugins.formats import four_bit
from runner_plugins.formats.eight_bit import Tensors, scales_in
from runner_strategies import StoredTensor, Weight, WeightFormat, WeightScheme


def _values(bits: int, words: Tensor, _: tuple[int, int]) -> Tensors:
    """[inputs / values in a word, outputs] in int32. Half the range has been added to each value."""
    codes = four_bit.as_bytes(words.T)
    return {"qweight": codes if bits == 4 else (codes ^ 128).view(torch.int8)}


def _check_zero_points(bits: int, words: Tensor, shape: tuple[int, int]) -> Tensors:
    """A symmetric weight's are all half the range. The first version of the format stores one less."""
    codes = four_bit.as_bytes(words)
    codes = (four_bit.split_bytes(codes) if bits == 4 else codes)[:, : shape[0]]
    middle = 2 ** (bits - 1)
    if not ((codes == middle).all() or (codes == middle - 1).all()):
        raise ValueError(
            "the settings say that the weights are symmetric, but these zero points differ from the middle"
        )
    return {}


def gptq_scheme(bits: int, group: int | None) -> WeightScheme:
    """Symmetric weights of 4 or 8 bits, transposed and packed along the inputs."""

    def read(tensors: Tensors) -> Weight:
        values, scales = tensors["qweight"], tensors["scales"]
        block = 1, group or values.shape[2] * 8 // bits
        return Weight(values, scales, block, bits=4, encoding="offset") if bits == 4 else Weight(values, scales, block)

    if bits == 4:
        stored = {"qweight": four_bit.TWO_IN_A_BYTE, "scales": four_bit.narrow_scales(group)}
    else:
        stored = {"qweight": StoredTensor(torch.int8), "scales": scales_in((1, group))}
    return WeightScheme(
        stored,
        read,
        converters={
            "qweight": partial(_values, bits),
            "scales": lambda scales, _: {"scales": scales.T},
            "qzeros": partial(_check_zero_points, bits),
            "g_idx": four_bit.refuse_reordered_groups,
        },
    )


class GPTQ(WeightFormat):
    """GPTQ's symmetric weights of 4 or 8 bits, with a scale for each group of inputs."""

    vllm_adapter = "runner_plugins.formats.gptq.vllm_adapter"
    quantizes_tables = True
