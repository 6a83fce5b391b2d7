"""Weights in the layout of Marlin, vLLM's kernel for narrow weights and 16-bit inputs."""

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
from vllm.scalar_type import ScalarType, scalar_types

from runner_backends.cuda.vllm_adapter.conditions import E8M0, FP8
from runner_strategies import InputQuantization, InputTransform, PackedWeight, Weight

TILE = 16  # inputs in a row of packed values
WHOLE_ROW = -1  # Marlin's group size for one scale by output
INTEGER_GROUPS = WHOLE_ROW, 128, 64, 32
LOCKS = 2048  # Marlin wants four for each multiprocessor, and checks that it has them


@frozen(eq=False, kw_only=True)
class MarlinWeight(PackedWeight):
    """Each tensor but `locks` is a stack of matrices. They are padded with zeros to whole tiles."""

    scales: Tensor
    """[matrices, groups, padded outputs]"""
    value_type: ScalarType
    """What a packed value means."""
    dtype: torch.dtype
    """The type of the product's input and result."""
    zero_points: Tensor | None
    """Packed like the values."""
    global_scales: Tensor | None
    """[matrices] in float32, for NVFP4."""
    output_scales: Tensor | None
    """[matrices, outputs] in float32: what the kernel's result must still be multiplied by."""
    input_copies: int
    """2 if each value is stored as two halves, each of which meets a copy of the input."""
    locks: Tensor
    """Zeros, by which the kernel's blocks take turns. It leaves them zero."""
    input_quantization: InputQuantization | None
    """As in `Weight`. It is applied in plain torch."""
    input_transform: InputTransform | None
    """The same."""
    all_experts: bool
    """As in `Weight`."""

    @property
    def padded_inputs(self) -> int:
        """The width of the kernel's input."""
        return self.values.shape[1] * TILE

    @property
    def padded_outputs(self) -> int:
        """The width of the kernel's result."""
        return self.scales.shape[2]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that take its memory."""
        transform = self.input_transform
        return super().tensors + ([] if transform is None else [transform.left, transform.right])


@frozen
class _Layout:
    """How Marlin holds one format."""

    value_type: ScalarType
    group: int
    scale_dtype: torch.dtype
    input_copies: int = 1


def _layout(weight: Weight, dtype: torch.dtype) -> _Layout | None:
    """None if the wheel has no kernel for the format. A larger group is stored as several with the same scale."""
    if weight.scales is None or weight.levels:
        return None
    is_symmetric, copies, scale_dtype = weight.zero_points is None, 1, dtype
    groups: tuple[int, ...] = INTEGER_GROUPS
    if weight.bits == 4 and weight.encoding == "e2m1":
        if not is_symmetric or (scale_dtype := weight.scales.dtype) not in (E8M0, FP8):
            return None
        value_type, groups = scalar_types.float4_e2m1f, (32 if scale_dtype == E8M0 else 16,)
    elif weight.bits == 4:
        value_type = scalar_types.uint4b8 if is_symmetric and weight.encoding == "offset" else scalar_types.uint4
    elif weight.values.dtype == torch.int8 and is_symmetric:
        value_type = scalar_types.uint8b128
    elif weight.values.dtype == torch.int8:  # only 4-bit values can have zero points; see `_halves`
        value_type, groups, copies = scalar_types.uint4, INTEGER_GROUPS[1:], 2
    elif weight.values.dtype == FP8 and is_symmetric:
        value_type, groups = scalar_types.float8_e4m3fn, (WHOLE_ROW, 128)
    else:
        return None
    span = weight.block[1]
    fitting = (group for group in groups if span >= weight.inputs or (group != WHOLE_ROW and span % group == 0))
    return next((_Layout(value_type, group, scale_dtype, copies) for group in fitting), None)


def packed(weight: Weight, dtype: torch.dtype) -> MarlinWeight | None:
    """The weight for a model of this 16-bit type, or None if Marlin does not take it."""
    if (layout := _layout(weight, dtype)) is None:
        return None
    matrices, new = len(weight.values), weight.values.new_empty
    outputs, inputs = marlin_utils.marlin_padded_nk(weight.outputs, weight.inputs, layout.group)
    inputs *= layout.input_copies
    groups = 1 if layout.group == WHOLE_ROW else inputs // layout.group
    has_zero_points, is_nvfp4 = layout.value_type == scalar_types.uint4, layout.scale_dtype == FP8
    global_scales, output_scales = _split_output_scales(weight) if is_nvfp4 else (None, weight.output_scales)
    result = MarlinWeight(
        values=new(matrices, inputs // TILE, outputs * TILE * layout.value_type.size_bits // 32, dtype=torch.int32),
        scales=new(matrices, groups, outputs, dtype=layout.scale_dtype),
        outputs=weight.outputs,
        inputs=weight.inputs,
        span=weight.block[1],
        value_type=layout.value_type,
        dtype=torch.bfloat16 if layout.scale_dtype == E8M0 else dtype,  # such scales exceed float16's range
        zero_points=new(matrices, groups, outputs // 8, dtype=torch.int32) if has_zero_points else None,
        global_scales=global_scales,
        output_scales=output_scales,
        input_copies=layout.input_copies,
        locks=new(LOCKS, dtype=torch.int32).zero_(),
        input_quantization=weight.input_quantization,
        input_transform=weight.input_transform,
        all_experts=weight.all_experts,
    )
    if not weight.values.is_meta:
        for matrix in range(matrices):  # one at a time, so that the temporary copies stay small
            _fill(result, weight, layout, matrix)
    return result


def _split_output_scales(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """The kernel takes one scale for a matrix. The rest is needed only if the parts of a fused layer differ."""
    if (scales := weight.output_scales) is None:
        return weight.values.new_ones(len(weight.values), dtype=torch.float32), None
    largest = scales.amax(1).clamp(min=torch.finfo(torch.float32).tiny)
    rest = scales / largest[:, None]
    return largest, rest if rest.is_meta or (rest != 1).any() else None


def _fill(result: MarlinWeight, weight: Weight, layout: _Layout, matrix: int) -> None:
    assert weight.scales is not None
    outputs, inputs, bits = result.padded_outputs, result.padded_inputs, layout.value_type.size_bits
    groups = result.scales.shape[1] // layout.input_copies

    def by_group(by_block: Tensor) -> Tensor:
        """[groups, padded outputs] in float32. The padding repeats the last block, and meets only zeros."""
        rows = torch.arange(outputs, device=by_block.device) // weight.block[0]
        columns = torch.arange(groups, device=by_block.device) * max(layout.group, 0) // weight.block[1]
        return by_block.float().T[columns.clamp(max=by_block.shape[1] - 1)][:, rows.clamp(max=len(by_block) - 1)]

    codes, offset = weight.values[matrix].view(torch.uint8), 8 * (weight.encoding == "offset")
    if weight.values.dtype == torch.int8 and not weight.bits:
        codes, offset = codes ^ 128, 128  # Marlin's integers are unsigned
    codes = F.pad(codes, (0, inputs * bits // 8 - codes.shape[1], 0, outputs - len(codes)))
    scales = by_group(weight.scales[matrix])
    if result.zero_points is not None:
        zero_points = torch.zeros_like(scales) if weight.zero_points is None else by_group(weight.zero_points[matrix])
        zero_points = (zero_points + offset).int()
        if layout.input_copies == 2:
            codes, scales, zero_points = _halves(codes, scales, zero_points)
        result.zero_points[matrix] = marlin_utils.marlin_zero_points(zero_points, len(zero_points), outputs, bits)
    result.values[matrix] = ops.gptq_marlin_repack(codes.view(torch.int32).T.contiguous(), inputs, outputs, bits)

    scales = marlin_utils.marlin_permute_scales(scales.to(result.dtype), inputs, outputs, layout.group)
    if result.global_scales is not None:
        scales, factor = marlin_utils_fp4.nvfp4_marlin_process_scales(scales, a_dtype=result.dtype)
        global_scale = result.global_scales[matrix] / factor
        result.global_scales[matrix] = marlin_utils_fp4.nvfp4_marlin_process_global_scale(global_scale, result.dtype)
    elif layout.scale_dtype == E8M0:
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales)
    elif weight.values.dtype == FP8:
        scales = marlin_utils_fp8.fp8_fused_exponent_bias_into_scales(scales)
    result.scales[matrix] = scales


def _halves(codes: Tensor, scales: Tensor, zero_points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An 8-bit matrix as a 4-bit one with twice the inputs: all low halves, and then all high halves.

    It is exact, as `value - zero` is the difference of the low halves plus 16 times that of the high halves.
    """
    halves = torch.cat([codes & 15, codes >> 4], dim=1)
    pairs = halves[:, 0::2] | halves[:, 1::2] << 4
    return pairs, torch.cat([scales, 16 * scales]), torch.cat([zero_points & 15, zero_points >> 4])
