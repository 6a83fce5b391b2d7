"""MXFP4 as gpt-oss stores it. The `compressed-tensors` plugin reads that library's own layout."""

from collections.abc import Mapping
from typing import Any

import torch

from runner_plugins.formats.eight_bit import Tensors, scales_in
from runner_plugins.formats.four_bit import TWO_IN_A_BYTE
from runner_strategies import Weight, WeightFormat, WeightScheme

GROUP = 32


def _read(tensors: Tensors) -> Weight:
    scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return Weight(tensors["weight"], scales, (1, GROUP), bits=4, encoding="e2m1")


class GptOssMxfp4(WeightFormat):
    """gpt-oss's experts: FP4 weights, with a power of two as the scale of each 32."""

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        stored = {"weight": TWO_IN_A_BYTE, "weight_scale": scales_in((1, GROUP), torch.uint8)}
        return WeightScheme(stored, _read) if ".experts." in layer else None
