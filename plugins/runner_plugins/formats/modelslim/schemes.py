"""The scheme of each of ModelSlim's types of linear layer."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from attrs import evolve
from torch import Tensor

from runner_plugins.formats import four_bit
from runner_plugins.formats.eight_bit import BY_CHANNEL, ONE_NUMBER, Tensors, block_of, scales_in, static_rounding
from runner_strategies import InputQuantization, InputTransform, Refusal, StoredTensor, Weight, WeightScheme

Shape = tuple[int, int]
Converter = Callable[[Tensor, Shape], Tensors]
INT8, BY_TOKEN = StoredTensor(torch.int8), InputQuantization(torch.int8)
STATIC_TENSORS = "deq_scale", "quant_bias", "input_scale", "input_offset"
INT32_BY_CHANNEL = StoredTensor(torch.int32, *BY_CHANNEL)
FLOAT32_PRECISION = 2.0**-22


def _deq_scale(stored: Tensor, _: Shape) -> Tensors:
    """A float16 model's is int64, with the bits of a float32 in its low half."""
    return {"deq_scale": stored.to(torch.int32).view(torch.float32) if stored.dtype == torch.int64 else stored}


def _with_row_sums(values: Tensor, _: Shape) -> Tensors:
    """They are taken here, since a rank may get only some of a row."""
    return {"weight": values, "row_sums": values.sum(1, dtype=torch.int32)}


def _read_static(tensors: Tensors) -> Weight:
    values, input_scale = tensors["weight"], tensors["input_scale"]
    rounding = static_rounding(torch.int8, input_scale, tensors["input_offset"])
    return Weight(values, tensors["deq_scale"] / input_scale, (1, values.shape[2]), input_quantization=rounding)


def _folded_bias(tensors: Tensors) -> Tensor | None:
    """`quant_bias` is the bias less the input offset's share of the product, in steps of `deq_scale`."""
    offsets_share = tensors["input_offset"].cpu().double() * tensors["row_sums"].cpu()
    steps = tensors["quant_bias"].cpu() + offsets_share
    if (steps.abs() <= 1 + offsets_share.abs() * FLOAT32_PRECISION).all():  # only the writer's own rounding is left
        return None
    return (steps.to(tensors["deq_scale"]) * tensors["deq_scale"]).flatten()


def _static() -> WeightScheme:
    stored = {
        "weight": INT8,
        "deq_scale": scales_in(BY_CHANNEL),
        "quant_bias": INT32_BY_CHANNEL,
        "row_sums": INT32_BY_CHANNEL,
        "input_scale": ONE_NUMBER,
        "input_offset": ONE_NUMBER,
    }
    converters: dict[str, Converter] = {
        "weight": _with_row_sums,
        "deq_scale": _deq_scale,
        "input_offset": partial(_as_float, "input_offset"),
    }
    return WeightScheme(
        stored, _read_static, ("weight_scale", "weight_offset"), converters=converters, bias=_folded_bias
    )


def _as_float(name: str, stored: Tensor, _: Shape) -> Tensors:
    return {name: stored.float()}


def _zero_points(offsets: Tensor, _: Shape) -> Tensors:
    if not torch.equal(offsets, offsets.round().clamp(-128, 127)):
        raise ValueError("an offset must be a whole number from -128 to 127")
    return {"weight_offset": offsets.to(torch.int8)}


def _expect_zeros(offsets: Tensor, _: Shape) -> Tensors:
    if offsets.any():
        raise ValueError("this type of weight is symmetric, so its offsets must be zero")
    return {}


def _eight_bit(group: int | None, rounding: InputQuantization | None, ignored: tuple[str, ...] = ()) -> WeightScheme:
    def read(tensors: Tensors) -> Weight:
        values, offsets = tensors["weight"], tensors["weight_offset"]
        weight = Weight(
            values, tensors["weight_scale"], block_of((1, group), values.shape[2]), input_quantization=rounding
        )
        return weight if offsets.is_meta or not offsets.any() else evolve(weight, zero_points=offsets)

    stored = {"weight": INT8, "weight_scale": scales_in((1, group)), "weight_offset": scales_in((1, group), torch.int8)}
    return WeightScheme(stored, read, ignored, converters={"weight_offset": _zero_points}, rounding=rounding)


def _four_bit_values(is_packed: bool, stored: Tensor, _: Shape) -> Tensors:
    """Packed, a byte holds two outputs, the first in its low half, and each in two's complement."""
    if not is_packed:
        return {"weight": four_bit.pack_signed(stored)}
    codes = four_bit.split_bytes(four_bit.expect_type(stored, torch.int8).view(torch.uint8).T) ^ four_bit.OFFSET
    return {"weight": four_bit.join_codes(codes.T)}


def _four_bit(group: int | None, is_packed: bool) -> WeightScheme:
    """`scale_bias` serves only an operator of Ascend's, and follows from the weight."""

    def read(tensors: Tensors) -> Weight:
        values, scales = tensors["weight"], tensors["weight_scale"]
        scales = scales * tensors["weight_scale_second"] if group else scales
        block = block_of((1, group), 2 * values.shape[2])
        return Weight(values, scales, block, bits=4, encoding="offset", input_quantization=BY_TOKEN)

    stored = {"weight": four_bit.TWO_IN_A_BYTE, "weight_scale": scales_in(BY_CHANNEL)}
    if group:
        stored["weight_scale_second"] = scales_in((1, group))
    symmetric = dict.fromkeys(("weight_offset", "weight_offset_second"), _expect_zeros)
    return WeightScheme(
        stored,
        read,
        ("scale_bias",),
        converters={"weight": partial(_four_bit_values, is_packed), **symmetric},
        rounding=BY_TOKEN,
    )


def _flatquant(inputs: int, has_right: bool) -> WeightScheme:
    """An output projection has no `right_trans`, since the writer folds it into the values' projection."""
    scheme = _four_bit(None, is_packed=False)

    def read(tensors: Tensors) -> Weight:
        weight, left, clip = scheme.read(tensors), tensors["left_trans"], tensors["clip_ratio"]
        if not left.numel():  # memory is being planned
            return evolve(weight, input_quantization=InputQuantization(torch.int8, bits=4))
        right = tensors["right_trans"] if has_right else torch.eye(inputs // len(left)).to(left)
        if any(side.shape != (len(side), len(side)) for side in (left, right)):
            raise Refusal(f"left_trans and right_trans must be square, not {list(left.shape)} and {list(right.shape)}")
        rounding = InputQuantization(torch.int8, bits=4, clip=float(clip))
        return evolve(weight, input_quantization=rounding, input_transform=InputTransform(left, right))

    whole = ("left_trans", "clip_ratio", "right_trans") if has_right else ("left_trans", "clip_ratio")
    return evolve(scheme, read=read, whole=whole, rounding="FlatQuant")


def scheme_for(layer: str, kind: str, shapes: Mapping[str, list[int]], *, is_packed: bool) -> WeightScheme | None:
    """`shapes` has those of the checkpoint's tensors. They give a layer's group size, which the description cannot."""

    def group(name: str) -> int | None:
        weight, scales = shapes.get(f"{layer}.weight", []), shapes.get(f"{layer}.{name}", [])
        return weight[1] // scales[1] if len(weight) == len(scales) == 2 and 1 < scales[1] <= weight[1] else None

    match kind:
        case "FLOAT":
            return None
        case "W8A8":
            return _static()
        case "W8A8_DYNAMIC":
            return _eight_bit(group("weight_scale"), BY_TOKEN)
        case "W8A8_MIX":  # one kind of rounding for all servers, so that a prefill node and a decode node agree
            return _eight_bit(None, BY_TOKEN, STATIC_TENSORS)
        case "W8A16":
            return _eight_bit(group("weight_scale"), None)
        case "W4A8_DYNAMIC":
            return _four_bit(group("weight_scale_second"), is_packed)
        case "W4A4_FLATQUANT_DYNAMIC":
            has_right = f"{layer}.right_trans" in shapes or not layer.endswith("o_proj")
            return _flatquant(shapes.get(f"{layer}.weight", [0])[-1], has_right)
    raise Refusal(f"{layer}.weight has the ModelSlim type {kind}, which the plugin cannot read")
