"""Which of Ascend's operators multiplies by a weight. W8A8 means 8-bit weights and 8-bit activations, and so on."""

from enum import Enum, auto

import torch
from attrs import evolve

from runner_strategies import InputQuantization, Refusal, Weight

WIDEST = 65535  # of a quantised matrix
W4A8_GROUP, W4A8_MOST_INPUTS = 256, 18432
LARGEST_FACTOR = 256  # of a Kronecker transform
BY_TOKEN = InputQuantization(torch.int8)


class Scheme(Enum):
    """A family of operators. Under the first two, any rounding of the input is done in plain torch."""

    PLAIN = auto()
    """The weight is not quantised."""
    WEIGHT_ONLY = auto()
    """The operator restores int8 or int4 values as it reads them: W8A16 and W4A16."""
    W8A8 = auto()
    """Each token gets a scale of its own."""
    W8A8_STATIC = auto()
    """All tokens share a scale and a zero point. It is for linear layers only."""
    W4A8 = auto()
    """Each token gets a scale of its own. It is for experts only."""
    W4A4 = auto()
    """FlatQuant. It is for linear layers only."""


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def refuse_floats(weight: Weight) -> None:
    """Raises `Refusal` for FP8 and FP4. An A2 or A3 cannot convert FP8, in which FP4 keeps its scales too."""
    if weight.encoding == "e2m1":
        raise Refusal("the npu backend reads 4-bit weights only as integers, not FP4 (MXFP4 or NVFP4)")
    if weight.levels:
        raise Refusal("the npu backend reads 4-bit weights only in even steps; leave out even_steps = false")
    if _is_fp8(weight.values.dtype):
        raise Refusal("the npu backend reads 8-bit weights only as int8, not FP8")
    if weight.scales is not None and _is_fp8(weight.scales.dtype):
        raise Refusal("the npu backend cannot read scales in FP8")
    rounding = weight.input_quantization
    if rounding is not None and torch.float8_e4m3fn in (rounding.dtype, rounding.scale_dtype):
        raise Refusal('the npu backend cannot round activations to FP8; leave out activations = "checkpoint"')


def _takes_flatquant(weight: Weight, rounding: InputQuantization) -> bool:
    if weight.input_transform is None or not 0 < rounding.clip <= 1:
        return False
    rows, columns = weight.input_transform.left.shape[1], len(weight.input_transform.right)
    is_by_token = rounding.bits == 4 and evolve(rounding, bits=8, clip=1.0).is_by_token
    return is_by_token and columns % 8 == 0 and max(rows, columns) <= LARGEST_FACTOR


def _integer_scheme(weight: Weight) -> Scheme | None:
    """The scheme that multiplies integers by integers, if there is one for this weight and its rounding."""
    rounding, is_stack, by_channel = weight.input_quantization, len(weight.values) > 1, weight.block[1] >= weight.inputs
    if rounding is None or rounding.dtype != torch.int8 or weight.zero_points is not None:
        return None
    if not weight.bits:
        if not by_channel or weight.inputs > WIDEST:
            return None
        if rounding.scale is not None and rounding.bits == 8 and not is_stack:
            return Scheme.W8A8_STATIC
        return Scheme.W8A8 if rounding.is_by_token else None
    if weight.encoding != "offset":
        return None
    if not is_stack:
        return Scheme.W4A4 if by_channel and _takes_flatquant(weight, rounding) else None
    groups_fit = by_channel or (weight.block[1] == W4A8_GROUP and weight.inputs % W4A8_GROUP == 0)
    sizes_fit = groups_fit and weight.inputs <= W4A8_MOST_INPUTS and weight.outputs % 8 == 0
    return Scheme.W4A8 if sizes_fit and rounding.is_by_token else None


def _takes_weight_only(weight: Weight) -> bool:
    if max(weight.inputs, weight.outputs) > WIDEST or (weight.bits and weight.outputs % 8):
        return False
    if (group := weight.block[1]) >= weight.inputs:
        return True
    # The grouped product reads groups only in int4.
    return group % 32 == 0 if len(weight.values) == 1 else bool(weight.bits) and weight.inputs % group == 0


def scheme_of(weight: Weight, *, packed: bool) -> Scheme | None:
    """The scheme of a weight that is or is not going to be packed. None means that no operator reads it."""
    refuse_floats(weight)
    if weight.scales is None:
        is_plain = not weight.bits and weight.zero_points is None and weight.output_scales is None
        return Scheme.PLAIN if is_plain else None
    if weight.bits not in (None, 4):
        return None
    scheme = _integer_scheme(weight)
    # Static rounding needs each output's sum of weights, which only packing can keep.
    if scheme is None or (scheme == Scheme.W8A8_STATIC and not packed):
        return Scheme.WEIGHT_ONLY if _takes_weight_only(weight) else None
    return scheme


def best_rounding(weight: Weight, *, prefers_by_token: bool) -> InputQuantization | None:
    """The checkpoint's rounding if an operator does it, or else int8 by token if one does that, or else None."""
    refuse_floats(evolve(weight, input_quantization=None))
    if weight.scales is None or weight.bits not in (None, 4):
        return None
    choices = [weight.input_quantization, BY_TOKEN]
    for rounding in reversed(choices) if prefers_by_token else choices:
        if _integer_scheme(evolve(weight, input_quantization=rounding)):
            return rounding
    return None
