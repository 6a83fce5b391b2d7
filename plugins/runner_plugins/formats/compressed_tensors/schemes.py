"""The scheme of one of a checkpoint's `config_groups`. `weights` and `inputs` are its `QuantizationArgs`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_plugins.formats import four_bit
from runner_plugins.formats.eight_bit import BY_TENSOR, ONE_NUMBER, Block, Tensors, block_of, scales_in, static_rounding
from runner_strategies import InputQuantization, Refusal, StoredTensor, Weight, WeightScheme

FP8, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
UNPACKED = "int-quantized", "float-quantized", "naive-quantized"
# MX scales are rounded down to a power of two until the largest value would be 7/4 of the type's largest power of two.
MX_CLIP = {E2M1: 6 / 7 * (1 + 2**-20), FP8: 1 + 2**-20}
Shape = tuple[int, int]
ROUNDING_SETTINGS = "type", "num_bits", "symmetric", "strategy", "group_size", "dynamic"


def _word(value: Any) -> str:
    return str(getattr(value, "value", value))


def _refusal(what: str, arguments: Any, layout: str) -> Refusal:
    kind = f"{'' if arguments.symmetric else 'asymmetric '}{_word(arguments.type)}{arguments.num_bits}"
    described = f"{kind} {what}, scaled per {_word(arguments.strategy)} and stored as {layout}"
    return Refusal(f"this compressed-tensors checkpoint has {described}, which the plugin cannot read")


def _block(weights: Any) -> Block | None:
    blocks = {"tensor": BY_TENSOR, "channel": (1, None), "block": tuple(weights.block_structure or ())}
    blocks |= dict.fromkeys(("group", "tensor_group"), (1, weights.group_size))
    return blocks.get(_word(weights.strategy))


def _rounding(
    inputs: Any, layout: str
) -> tuple[Callable[[Tensors], InputQuantization | None], dict[str, StoredTensor]]:
    """How inputs are rounded, and the tensors that this needs."""
    if inputs is None:
        return lambda _: None, {}
    strategy, bits, is_integer = _word(inputs.strategy), inputs.num_bits, _word(inputs.type) == "int"
    dtype = torch.int8 if is_integer else FP8 if bits == 8 else E2M1
    if bits not in (4, 8) or not (inputs.symmetric or is_integer):
        raise _refusal("activations", inputs, layout)
    if strategy == "tensor_group":
        nvfp4 = partial(InputQuantization, dtype, group=inputs.group_size, scale_dtype=FP8)
        stored = {"input_global_scale": ONE_NUMBER}
        return lambda t: nvfp4(global_scale=1 / t["input_global_scale"].amin((1, 2))), stored
    if inputs.dynamic:  # one scale for a whole batch would make a request depend on others, so each token gets its own
        group = inputs.group_size if strategy == "group" else None
        rounding = InputQuantization(dtype, bits=bits if is_integer else 8, group=group, symmetric=inputs.symmetric)
        if layout.startswith("mxfp"):
            rounding = evolve(rounding, scale_dtype=E8M0, clip=MX_CLIP[dtype])
        return lambda _: rounding, {}
    if strategy != "tensor" or bits != 8:
        raise _refusal("static activations", inputs, layout)
    stored = {"input_scale": ONE_NUMBER}
    if not inputs.symmetric:
        stored["input_zero_point"] = StoredTensor(torch.int8, *BY_TENSOR)
    return lambda t: static_rounding(dtype, t["input_scale"], t.get("input_zero_point")), stored


def _signed(codes: Tensor) -> Tensor:
    """Packed 8-bit values are stored with 128 added."""
    return (codes ^ 128).view(torch.int8)


def _packed_values(bits: int, words: Tensor, shape: Shape) -> Tensors:
    codes = four_bit.without_padding(four_bit.as_bytes(words), shape[1] * bits // 8, 4)
    return {"weight_packed": codes if bits == 4 else _signed(codes)}


def _packed_zero_points(bits: int, stored: Tensor, shape: Shape) -> Tensors:
    """They are packed along the outputs, unless there is only one."""
    if stored.dtype != torch.int32:
        return {"weight_zero_point": stored}
    codes = four_bit.as_bytes(stored.T)
    signed = four_bit.split_bytes(codes).view(torch.int8) - four_bit.OFFSET if bits == 4 else _signed(codes)
    return {"weight_zero_point": four_bit.without_padding(signed, shape[0], 32 // bits).T}


def _integers(weights: Any, block: Block, is_packed: bool) -> WeightScheme:
    bits, name = weights.num_bits, "weight_packed" if is_packed else "weight"
    is_narrow = bits == 4
    scales = evolve(scales_in(block, torch.bfloat16), keeps_type=True) if is_narrow else scales_in(block)
    stored = {name: four_bit.TWO_IN_A_BYTE if is_narrow else StoredTensor(torch.int8), "weight_scale": scales}
    converters: dict[str, Any] = {"weight_g_idx": four_bit.refuse_reordered_groups}
    if is_packed:
        converters[name] = partial(_packed_values, bits)
    elif is_narrow:
        converters[name] = lambda values, _: {name: four_bit.pack_signed(values)}
    if not weights.symmetric:
        stored["weight_zero_point"] = scales_in(block, torch.int8)
        converters["weight_zero_point"] = partial(_packed_zero_points, bits)

    def read(tensors: Tensors) -> Weight:
        weight = Weight(tensors[name], tensors["weight_scale"], zero_points=tensors.get("weight_zero_point"))
        weight = evolve(weight, bits=4, encoding="offset") if is_narrow else weight
        return evolve(weight, block=block_of(block, weight.inputs))

    return WeightScheme(stored, read, converters=converters)


def _fp8(block: Block, is_mx: bool) -> WeightScheme:
    def read(tensors: Tensors) -> Weight:
        return Weight(tensors["weight"], tensors["weight_scale"], block_of(block, tensors["weight"].shape[2]))

    def widened(exponents: Tensor, _: Shape) -> Tensors:
        return {"weight_scale": four_bit.expect_type(exponents, torch.uint8).view(E8M0).float()}

    stored = {"weight": StoredTensor(FP8), "weight_scale": scales_in(block)}
    return WeightScheme(stored, read, converters={"weight_scale": widened} if is_mx else {})


def _fp4(block: Block, is_mx: bool) -> WeightScheme:
    def read(tensors: Tensors) -> Weight:
        scales, unit = tensors["weight_scale"], tensors.get("weight_global_scale")
        weight = Weight(tensors["weight_packed"], scales.view(E8M0) if is_mx else scales, bits=4, encoding="e2m1")
        return evolve(
            weight, block=block_of(block, weight.inputs), output_scales=None if unit is None else 1 / unit[..., 0]
        )

    stored = {"weight_packed": four_bit.TWO_IN_A_BYTE, "weight_scale": scales_in(block, torch.uint8 if is_mx else FP8)}
    return WeightScheme(stored if is_mx else stored | {"weight_global_scale": ONE_NUMBER}, read)


def _weights(weights: Any, layout: str) -> WeightScheme:
    block, kind, is_mx = _block(weights), (_word(weights.type), weights.num_bits), layout.startswith("mxfp")
    if block is not None and kind in (("int", 4), ("int", 8)) and layout in (*UNPACKED, "pack-quantized"):
        return _integers(weights, block, layout == "pack-quantized")
    if block is not None and weights.symmetric:
        if kind == ("float", 8) and layout in (*UNPACKED, "mxfp8-quantized"):
            return _fp8(block, is_mx)
        if kind == ("float", 4) and layout in ("mxfp4-pack-quantized", "nvfp4-pack-quantized"):
            return _fp4(block, is_mx)
    raise _refusal("weights", weights, layout)


def scheme_for(weights: Any, inputs: Any, layout: str) -> WeightScheme:
    """Raises `Refusal` for a group that the plugin cannot read."""
    scheme, (rounding, for_inputs) = _weights(weights, layout), _rounding(inputs, layout)
    stored = {**scheme.tensors, **for_inputs}
    # Some versions of the writer keep zero points that are all zero.
    ignored = tuple(name for name in ("weight_shape", "weight_zero_point", "input_zero_point") if name not in stored)
    return evolve(
        scheme,
        tensors=stored,
        read=lambda tensors: evolve(scheme.read(tensors), input_quantization=rounding(tensors)),
        ignored=ignored,
        rounding=inputs and [getattr(inputs, name) for name in ROUNDING_SETTINGS],
    )
