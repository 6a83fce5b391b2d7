"""Weights rearranged into the panels that the kernels multiply: [matrices, panels, inputs, a panel's outputs]."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from attrs import evolve, field, frozen
from torch import Tensor

from runner_strategies import InputQuantization, InputTransform, PackedWeight, Weight

FP8 = torch.float8_e4m3fn
FLOAT8_RESCALE = 2.0**40  # see FLOAT8_INPUT_GAIN in tile.h
SCALE_TYPES = torch.float32, torch.bfloat16, torch.float16, FP8, torch.float8_e8m0fnu
SAME_SIZED_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # torch cannot pad or index every type of float
SLAB_BYTES = 1 << 22  # how much of a matrix is rearranged at once
WORD_BYTES = 4
DOUBLED_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
CHUNK = 32  # the inputs that an integer product takes at a time, as in codes.h
# A weight with one scale for each output is still cut into segments. Short ones keep a float32 sum accurate, and let
# one row keep the processor busy. An integer sum only has to fit in 32 bits.
FLOAT_SEGMENT, INTEGER_SEGMENT = 128, 1 << 14

Empty = Callable[..., Tensor]


class Codes(IntEnum):
    """What the words of a weight hold, as in codes.h."""

    NONE = 0
    """It has no words, but the layout of a simple weight."""
    BYTES = 1
    """Four int8 values, each plus 128."""
    NIBBLES = 2
    """Eight 4-bit integers."""
    LEVELS = 3
    """Eight indices into a table of bytes."""


@frozen(eq=False, kw_only=True)
class QuantizedWeight(PackedWeight):
    """A packed weight that was not simple. If it has codes, `span` is the length of a segment."""

    codes: Codes = Codes.NONE
    """What `values` holds."""
    levels: bytes = bytes(16)
    """The table for `Codes.LEVELS`."""
    unit: float = 1.0
    """A factor for all scales."""
    offset: int = 0
    """The code that means zero, unless there are `zero_points`."""
    zero_points: Tensor | None = None
    """The codes that mean zero: uint8, in the shape of `scales`."""
    output_scales: Tensor | None = None
    """[matrices, panels, 1, a panel's outputs] in float32."""
    in_integers: bool = False
    """Whether the rounded inputs are multiplied as integers."""
    rounding: InputQuantization | None = None
    """How the inputs are rounded. Its tensors are flat and in float32."""
    transform: InputTransform | None = None
    """What is done to the inputs first. The rows of `right` are padded to whole panels."""

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that take its memory."""
        transform = [] if self.transform is None else [self.transform.left, self.transform.right]
        return super().tensors + transform


def _levels_of(weight: Weight) -> tuple[int, ...] | None:
    """The whole numbers that the codes stand for, if they are not evenly spaced."""
    return DOUBLED_E2M1 if weight.encoding == "e2m1" else weight.levels


def can_pack(weight: Weight) -> bool:
    """Whether the kernels read a weight of this kind. They read all that the built-in formats make."""
    if weight.scales is None:
        return evolve(weight, input_transform=None).is_simple
    if weight.bits is None:
        return weight.values.dtype == torch.int8 or (weight.values.dtype == FP8 and weight.zero_points is None)
    whole_bytes = weight.block[1] % 2 == 0 or weight.block[1] >= weight.inputs
    return weight.bits == 4 and whole_bytes and (_levels_of(weight) is None or weight.zero_points is None)


def _codes_of(weight: Weight) -> tuple[Codes, int]:
    """The kind of a weight's codes, and the code that stands for a value of 0."""
    if weight.bits is None:
        return Codes.BYTES, 128
    if levels := _levels_of(weight):
        return Codes.LEVELS, -min(levels)
    return Codes.NIBBLES, 8 if weight.encoding == "offset" else 0


def _segments_of(weight: Weight, has_integers: bool) -> tuple[int, bool]:
    """How many inputs a segment has, and whether they can be multiplied as integers, which needs one scale for all."""
    rounding, span = weight.input_quantization, weight.block[1]
    by_output = span >= weight.inputs
    if has_integers and rounding is not None and rounding.dtype == torch.int8 and weight.encoding != "e2m1":
        segment = (rounding.group or INTEGER_SEGMENT) if by_output else span
        if rounding.group in (None, segment) and segment <= INTEGER_SEGMENT and segment % CHUNK == 0:
            return segment, True
    return FLOAT_SEGMENT if by_output else span, False


def _to_words(rows: Tensor, codes: Codes, segment: int, in_integers: bool) -> Tensor:
    """[outputs, bytes] -> int32 [outputs, words]. Each segment begins a new word, and integers end a whole chunk."""
    rows, segment_bytes = rows.view(torch.uint8), segment // 2
    if codes == Codes.BYTES:
        rows, segment_bytes = rows ^ 128, segment
    if spare := -segment_bytes % WORD_BYTES:
        *whole, last = rows.split(segment_bytes, dim=1)
        rows = torch.cat([*(F.pad(segment, (0, spare)) for segment in whole), last], dim=1)
    unit = CHUNK * segment_bytes // segment if in_integers else WORD_BYTES
    words = rows.new_zeros(len(rows), -(-rows.shape[1] // unit) * unit // WORD_BYTES, dtype=torch.int32)
    words.view(torch.uint8)[:, : rows.shape[1]] = rows
    return words


def _flattened(rounding: InputQuantization | None) -> InputQuantization | None:
    if rounding is None:
        return None
    scale, zero_point, global_scale = (
        None if numbers is None else numbers.float().flatten()
        for numbers in (rounding.scale, rounding.zero_point, rounding.global_scale)
    )
    return evolve(rounding, scale=scale, zero_point=zero_point, global_scale=global_scale)


@frozen
class Layout:
    """What one build of the kernels expects."""

    panel: int
    """The number of outputs in a panel."""
    two_at_once: bool = field(converter=bool)
    """Whether it multiplies two bfloat16 inputs in one instruction."""
    has_integers: bool = field(converter=bool)
    """Whether it multiplies integers faster than floats."""

    def _arranged(self, rows: Tensor, operand: torch.dtype | None) -> Tensor:
        """A view of [outputs, inputs] whose order is that of the panels. `operand` is the type that tile.c loads."""
        panels = rows.view(-1, self.panel, rows.shape[1])
        if self.two_at_once and operand == torch.bfloat16:  # inputs 2k and 2k + 1 lie side by side
            return panels.view(len(panels), self.panel, -1, 2).transpose(1, 2)
        if operand in (torch.bfloat16, FP8):  # outputs half a panel apart lie side by side
            return panels.view(len(panels), 2, self.panel // 2, -1).permute(0, 3, 2, 1)
        return panels.transpose(1, 2)

    def _panels(
        self,
        source: Tensor,
        outputs: int,
        empty: Empty,
        convert: Callable[[Tensor], Tensor] | None = None,
        rows: int = 1,
    ) -> Tensor:
        """Rearranges a stack of matrices, a slab at a time. Each row of `source` stands for `rows` outputs.

        Without `convert`, it is the values of a simple weight. Otherwise each slab is converted and keeps its order.
        """
        operand, sample = (source.dtype, source[0]) if convert is None else (None, convert(source[0, :1]))
        integers, pair = SAME_SIZED_INTEGERS[sample.itemsize], 2 * self.panel
        odd = sample.shape[1] % 2 if self.two_at_once and operand == torch.bfloat16 else 0
        shape = len(source), -(-outputs // pair) * 2, sample.shape[1] + odd, self.panel
        if source.is_meta:
            return torch.empty(shape, dtype=sample.dtype, device="meta")
        spare = int(sample.dtype == torch.int32)  # a load of codes may reach into the next word
        packed = empty(prod(shape) + spare, dtype=integers)[: prod(shape)].view(shape)
        slab = max(SLAB_BYTES // (pair * sample[0].nbytes), 1) * pair
        for matrix, panels in zip(source, packed, strict=True):
            for first in range(0, outputs, slab):
                end = min(first + slab, outputs)
                part = matrix[first // rows : -(-end // rows)]
                part = (part if convert is None else convert(part)).view(integers)
                if rows > 1:
                    part = part[torch.arange(first, end) // rows - first // rows]
                if odd or end % pair:
                    part = F.pad(part, (0, odd, 0, -end % pair))
                arranged = self._arranged(part, operand)
                panels[first // self.panel :][: len(arranged)].view(arranged.shape).copy_(arranged)
        return packed.view(sample.dtype)

    def _pack_values(self, weight: Weight, empty: Empty) -> tuple[Tensor, Tensor | None]:
        """The values and the scales of a weight without codes. Each output gets scales of its own."""
        values = self._panels(weight.values, weight.outputs, empty)
        if weight.scales is None:
            return values, None
        gain = FLOAT8_RESCALE if values.dtype == FP8 else 1
        scales = self._panels(weight.scales, weight.outputs, empty, lambda part: part.float() * gain, weight.block[0])
        if weight.output_scales is not None:
            scales *= self._panels(weight.output_scales[..., None], weight.outputs, torch.empty, Tensor.float)
        return values, scales

    def _pack_codes(self, weight: Weight, scales: Tensor, empty: Empty) -> QuantizedWeight:
        (codes, offset), (segment, in_integers) = _codes_of(weight), _segments_of(weight, self.has_integers)
        panels = partial(self._panels, outputs=weight.outputs, empty=empty)
        zero_points, output_scales = weight.zero_points, weight.output_scales
        if zero_points is not None:
            zero_points = panels(zero_points, convert=lambda part: (part.int() + offset).byte(), rows=weight.block[0])
        if output_scales is not None:
            output_scales = panels(output_scales[..., None], convert=Tensor.float)
        scale_type = scales.dtype if scales.dtype in SCALE_TYPES else torch.float32
        return QuantizedWeight(
            panels(weight.values, convert=partial(_to_words, codes=codes, segment=segment, in_integers=in_integers)),
            panels(scales, convert=lambda part: part.to(scale_type), rows=weight.block[0]),
            weight.outputs,
            weight.inputs,
            segment,
            codes=codes,
            levels=bytes(level + offset for level in _levels_of(weight) or ()).ljust(16, b"\0"),
            unit=0.5 if weight.encoding == "e2m1" else 1.0,
            offset=offset,
            zero_points=zero_points,
            output_scales=output_scales,
            in_integers=in_integers,
        )

    def pack(self, weight: Weight, empty: Empty) -> PackedWeight:
        """A weight that `can_pack` accepts, in panels, in memory from `empty`."""
        sizes = weight.outputs, weight.inputs, weight.block[1]
        if weight.is_simple:
            return PackedWeight(*self._pack_values(weight, empty), *sizes)
        if weight.scales is None or weight.values.dtype == FP8:
            packed = QuantizedWeight(*self._pack_values(weight, empty), *sizes)
        else:
            packed = self._pack_codes(weight, weight.scales, empty)
        if (transform := weight.input_transform) is not None:
            right = F.pad(transform.right.float(), (0, -len(transform.right) % self.panel))
            transform = InputTransform(transform.left.float().contiguous(), right.contiguous())
        return evolve(packed, rounding=_flattened(weight.input_quantization), transform=transform)
