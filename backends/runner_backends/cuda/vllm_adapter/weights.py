"""Which kernel gets a quantised weight, and so how its input is rounded and how it is packed."""

import torch
from attrs import evolve

from runner_backends.cuda.vllm_adapter import marlin_weights
from runner_backends.cuda.vllm_adapter.conditions import HALF_TYPES, capability, has_zero_point, is_by_channel
from runner_backends.cuda.vllm_adapter.experts import FusedExperts
from runner_backends.cuda.vllm_adapter.products import Products, SummedWeight
from runner_strategies import AnyWeight, InputQuantization, Weight


class KernelFormats:
    """A weight goes to an 8-bit product if one rounds inputs as the weight says, and otherwise to Marlin."""

    def __init__(self, products: Products, experts: FusedExperts, dtype: torch.dtype | None) -> None:
        self._products, self._experts, self._dtype = products, experts, dtype
        self._has_marlin = capability() >= 80

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """The checkpoint's rounding if an 8-bit product has it, or else the plain dynamic one, or else none."""
        dynamic = InputQuantization(weight.values.dtype, group=None if is_by_channel(weight) else weight.block[1])
        for rounding in (weight.input_quantization, dynamic):
            if self._has_8_bit_product(evolve(weight, input_quantization=rounding)):
                return rounding
        return None

    def pack(self, weight: Weight) -> AnyWeight:
        """The 8-bit products read a checkpoint's own layout."""
        if (rounding := weight.input_quantization) is not None and self._has_8_bit_product(weight):
            return SummedWeight.of(weight) if has_zero_point(rounding) else weight
        if self._has_marlin and self._dtype in HALF_TYPES and weight.use == "product":
            return marlin_weights.packed(weight, self._dtype) or weight
        return weight

    def _has_8_bit_product(self, weight: Weight) -> bool:
        kernels = self._products if len(weight.values) == 1 else self._experts
        return self._dtype in HALF_TYPES and weight.use == "product" and kernels.suits(weight)
