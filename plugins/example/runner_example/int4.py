from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner_strategies import StoredTensor, Weight, WeightFormat, WeightScheme


class GroupedInt4(WeightFormat):
    """4-bit weights, two in a byte, with a scale and a zero point for each group of inputs.

    Its config.json has `"quantization_config": {"quant_method": "grouped-int4", "group_size": 32, "skip": [...]}`.
    """

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        if layer.endswith(tuple(settings.get("skip", ()))):
            return None
        group = cls.block_size(settings)

        def read(tensors: Mapping[str, Tensor]) -> Weight:
            values, scales, zeros = tensors["weight"], tensors["weight_scale"], tensors["weight_zero"]
            return Weight(values, scales, (1, group), bits=4, zero_points=zeros)

        stored = {
            "weight": StoredTensor(torch.uint8, inputs=2),
            "weight_scale": StoredTensor(torch.float32, inputs=group),
            "weight_zero": StoredTensor(torch.uint8, inputs=group),
        }
        return WeightScheme(stored, read)

    @classmethod
    def block_size(cls, settings: Mapping[str, Any]) -> int:
        return int(settings["group_size"])
