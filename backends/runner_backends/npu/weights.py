"""Weights as Ascend's operators read them: [inputs, outputs], and in NZ, its tiled layout, once they are packed."""

import os

import torch
from attrs import evolve

from runner_strategies import AnyWeight, PackedWeight, Packing, Refusal, Weight

NZ = 29
NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
POLICIES: dict[str, Packing] = {"0": "never", "1": "quantized", "2": "always"}
WIDEST = 65535  # of an 8-bit matrix


def packing_from_environment() -> Packing:
    """The packing policy that vllm-ascend's variable asks for."""
    if (value := os.environ.get(NZ_VARIABLE, "").strip() or "1") not in POLICIES:
        raise Refusal(f"{NZ_VARIABLE} must be 0, 1 or 2, not {value!r}")
    return POLICIES[value]


def is_w8a8(weight: AnyWeight) -> bool:
    """Whether a scale covers all of an output's inputs. Then the activations are quantised too."""
    span = weight.span if isinstance(weight, PackedWeight) else weight.block[1]
    return weight.scales is not None and span >= weight.inputs


def takes(weight: AnyWeight) -> bool:
    """Whether the operators read this weight: unquantised, or int8 that is scaled by channel, group or block.

    The device has no FP8, so not even the portable default could run such a weight. That raises `Refusal`.
    """
    if isinstance(weight, PackedWeight):
        return True
    if weight.values.dtype == torch.float8_e4m3fn:
        raise Refusal("the npu backend reads 8-bit weights only as int8, not FP8")
    if not weight.is_simple or weight.scales is None:
        return weight.is_simple
    if is_w8a8(weight):
        return weight.inputs <= WIDEST
    if len(weight.values) > 1:
        return weight.outputs % weight.block[0] == 0 and weight.inputs % weight.block[1] == 0
    return weight.block[1] % 32 == 0 and max(weight.inputs, weight.outputs) <= WIDEST


def _widened(weight: Weight, dtype: torch.dtype) -> Weight:
    """Dequantised, in whole blocks."""
    assert weight.scales is not None
    blocks = weight.values.to(dtype).unflatten(2, (-1, weight.block[1])).unflatten(1, (-1, weight.block[0]))
    return Weight(blocks.mul_(weight.scales.to(dtype)[:, :, None, :, None]).view(weight.values.shape))


def operand(weight: AnyWeight, dtype: torch.dtype) -> PackedWeight:
    """The values as [inputs, outputs] or [experts, inputs, outputs], for a model that computes in `dtype`.

    Scales are [1 or experts, outputs] for W8A8, and otherwise [groups, outputs]. Those of a packed weight already have
    the type that their operator needs.
    """
    if isinstance(weight, PackedWeight):
        return weight
    is_stack = len(weight.values) > 1
    if is_stack and weight.scales is not None and not is_w8a8(weight):
        weight = _widened(weight, dtype)  # the grouped product reads int8 only with a scale for each channel
    values, scales, (rows, span) = weight.values.mT, weight.scales, weight.block
    if scales is not None:
        scales = scales.repeat_interleave(rows, 1)[:, : weight.outputs] if rows > 1 else scales
        scales = scales[..., 0] if is_w8a8(weight) else scales[0].T
    return PackedWeight(values if is_stack else values[0], scales, weight.outputs, weight.inputs, span)


def grouped_scale_type(dtype: torch.dtype) -> torch.dtype:
    """The grouped product pairs a bfloat16 result with bfloat16 scales, and a float16 one with float32."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def pack(weight: Weight, dtype: torch.dtype) -> AnyWeight:
    """The weight in NZ, if its operator reads that. Batched products and lookups do not; float32 gains nothing."""
    if not takes(weight) or weight.use != "product" or weight.values.dtype == torch.float32:
        return weight
    is_stack = len(weight.values) > 1
    if weight.scales is not None and not is_w8a8(weight):  # the operator for groups does not read NZ
        if is_stack:
            return weight
        packed = operand(weight, dtype)
        assert packed.scales is not None
        return evolve(packed, values=packed.values.contiguous(), scales=packed.scales.to(dtype).contiguous())
    if min(weight.outputs, weight.inputs) == 1 or (weight.scales is not None and weight.outputs > WIDEST):
        return weight
    packed = operand(weight, dtype)
    # The cast converts the tensor that a view was taken from. A matrix that kept a third dimension would be refused.
    values = packed.values.clone(memory_format=torch.contiguous_format)
    scale_type = grouped_scale_type(dtype) if is_stack else torch.float32
    return evolve(
        packed,
        values=values if values.is_meta else torch.ops.npu.npu_format_cast(values, NZ),
        scales=None if packed.scales is None else packed.scales.to(scale_type).contiguous(),
    )
