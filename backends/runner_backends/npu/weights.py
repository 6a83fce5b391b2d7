"""Weights as Ascend's operators read them: [inputs, outputs], and in NZ, its tiled layout, where they read that."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_backends.npu.schemes import WIDEST, Scheme, scheme_of
from runner_strategies import AnyWeight, InputQuantization, InputTransform, PackedWeight, Packing, Refusal, Weight

ND, NZ = 2, 29  # CANN's numbers for the plain layout and the tiled one
NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
POLICIES: dict[str, Packing] = {"0": "never", "1": "quantized", "2": "always"}
TILE_ROWS, TILE_BYTES = 16, 32  # of NZ

_ZEROS: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()


@frozen(eq=False, kw_only=True)
class NpuWeight(PackedWeight):
    """A weight as its scheme's operators take it.

    `values` is [inputs, outputs], or [experts, inputs, outputs]. An int32 holds eight int4 values: neighbouring inputs
    under W4A4, and otherwise neighbouring outputs. `scales` has the type and the shape that the operator needs.
    """

    scheme: Scheme
    """The operators that read it."""
    dtype: torch.dtype
    """The type of the inputs that it was laid out for."""
    rounding: InputQuantization | None = None
    """How the input is rounded."""
    transform: InputTransform | None = None
    """What plain torch does to the input first."""
    offsets: Tensor | None = None
    """Like `scales`: what a weight-only operator adds to each value. It is the zero point, negated."""
    correction: Tensor | None = None
    """[outputs] or [experts, outputs]: the bias that cancels a shift of the quantised input."""
    left: Tensor | None = None
    """Under W4A4, what the operator multiplies a token by from the left."""
    right: Tensor | None = None
    """The same from the right."""
    is_nz: bool = False
    """Whether `values` is in NZ."""

    @property
    def tensors(self) -> list[Tensor]:
        """See `PackedWeight.tensors`."""
        return super().tensors + ([] if self.transform is None else [self.transform.left, self.transform.right])


def packing_from_environment() -> Packing:
    """The packing policy that vllm-ascend's variable asks for."""
    if (value := os.environ.get(NZ_VARIABLE, "").strip() or "1") not in POLICIES:
        raise Refusal(f"{NZ_VARIABLE} must be 0, 1 or 2, not {value!r}")
    return POLICIES[value]


def takes(weight: AnyWeight) -> bool:
    """Whether an operator reads this weight as it is. It raises `Refusal` for one that should have been packed."""
    if not isinstance(weight, Weight):
        return True
    if scheme_of(weight, packed=False) is None:
        return False
    if weight.bits and weight.use == "product":
        raise Refusal(
            "the npu backend must repack 4-bit weights as it loads them; "
            f'do not set packing = "never" under [weights], or {NZ_VARIABLE}=0'
        )
    return not weight.bits


def _by_output(weight: Weight, by_block: Tensor) -> Tensor:
    """[matrices, output blocks, groups] -> [matrices, groups, outputs]"""
    rows = weight.block[0]
    return (by_block.repeat_interleave(rows, 1)[:, : weight.outputs] if rows > 1 else by_block).mT


def _scales(weight: Weight) -> Tensor:
    """[matrices, groups, outputs]"""
    assert weight.scales is not None
    scales = _by_output(weight, weight.scales)
    return scales if weight.output_scales is None else scales * weight.output_scales[:, None]


def _offsets(weight: Weight) -> Tensor | None:
    """[matrices, groups, outputs]. The operators' int4 is signed, so an unsigned code is stored less 8."""
    shift = 8 if weight.bits and weight.encoding == "unsigned" else 0
    if weight.zero_points is not None:
        return shift - _by_output(weight, weight.zero_points).float()
    return torch.full_like(_scales(weight), shift) if shift else None


def _as_int64(scales: Tensor) -> Tensor:
    """Some operators take a float32 scale only as the low half of an int64."""
    return scales.float().contiguous().view(torch.int32).long() & 0xFFFFFFFF


def _signed(codes: Tensor) -> Tensor:
    """[outputs, inputs / 2] in uint8 -> [outputs, inputs] in int32, from -8 to 7."""
    pairs = codes.view(torch.uint8).int()
    return torch.stack([pairs & 15, pairs // 16], dim=2).flatten(1).sub_(8)


def _in_int4(weight: Weight, *, along_inputs: bool) -> Tensor:
    """[matrices, inputs, outputs], with one of the last two an eighth as long. It widens one matrix at a time."""
    shape = (weight.outputs, weight.inputs // 8) if along_inputs else (weight.inputs, weight.outputs // 8)
    packed = weight.values.new_empty(len(weight.values), *shape, dtype=torch.int32)
    if not packed.is_meta:
        for matrix, codes in zip(packed, weight.values, strict=True):
            values = _signed(codes) if along_inputs else _signed(codes).T.contiguous()
            matrix.copy_(torch.ops.npu.npu_convert_weight_to_int4pack(values))
    return packed.mT if along_inputs else packed


def _weight_only(weight: Weight, base: NpuWeight) -> NpuWeight:
    def laid_out(by_group: Tensor) -> Tensor:
        """A stack with one group has no dimension for the groups."""
        return (by_group[0] if len(by_group) == 1 else by_group.squeeze(1)).to(base.dtype).contiguous()

    offsets = _offsets(weight)
    return evolve(base, scales=laid_out(_scales(weight)), offsets=None if offsets is None else laid_out(offsets))


def _w8a8_scale_type(weight: NpuWeight) -> torch.dtype:
    """The grouped product pairs a bfloat16 result with bfloat16 scales. All other scales are float32."""
    return weight.dtype if weight.values.dim() == 3 and weight.dtype == torch.bfloat16 else torch.float32


def _w8a8(weight: Weight, base: NpuWeight) -> NpuWeight:
    return evolve(base, scales=_scales(weight)[:, 0].to(_w8a8_scale_type(base)).contiguous())


def _w8a8_static(weight: Weight, base: NpuWeight) -> NpuWeight:
    """The product of `q - zero_point` is that of `q`, less the zero point times the sum of the weights."""
    rounding, correction = base.rounding, None
    assert rounding is not None
    assert rounding.scale is not None
    scale = rounding.scale.float().reshape(1)
    zero_point = None if rounding.zero_point is None else rounding.zero_point.round().int().reshape(1)
    if zero_point is not None:
        correction = weight.values[0].sum(1, dtype=torch.int32) * -zero_point
    scales = _scales(weight)[0, 0] * scale
    return evolve(
        base,
        scales=scales if base.dtype == torch.bfloat16 else _as_int64(scales),
        rounding=evolve(rounding, scale=scale, zero_point=zero_point),
        correction=correction,
    )


def _w4a8(weight: Weight, base: NpuWeight) -> NpuWeight:
    """The operator splits an int8 input into two int4 halves, and takes 8 from the low one. Its bias adds that back."""
    sums = weight.values.new_empty(len(weight.values), weight.outputs, dtype=torch.float32)
    if not sums.is_meta:
        for expert, row in enumerate(sums):
            row.copy_(weight.dequantized(expert).sum(1))
    return evolve(base, scales=_as_int64(_scales(weight)), correction=8 * sums)


def _w4a4(weight: Weight, base: NpuWeight) -> NpuWeight:
    """The operator takes only square factors. With others, torch transforms the input and the operator only rounds."""
    transform = weight.input_transform
    assert transform is not None
    left, right = transform.left.T, transform.right
    if len(left) == left.shape[1]:
        transform = None
    else:
        left, right = (torch.eye(len(factor), device=factor.device) for factor in (left, right))
    left, right = (factor.to(base.dtype).contiguous() for factor in (left, right))
    return evolve(base, scales=_scales(weight)[0, 0].float().contiguous(), transform=transform, left=left, right=right)


_ADD_SCALES = {
    Scheme.WEIGHT_ONLY: _weight_only,
    Scheme.W8A8: _w8a8,
    Scheme.W8A8_STATIC: _w8a8_static,
    Scheme.W4A8: _w4a8,
    Scheme.W4A4: _w4a4,
}


def _laid_out(weight: Weight, scheme: Scheme, dtype: torch.dtype) -> NpuWeight:
    values = _in_int4(weight, along_inputs=scheme == Scheme.W4A4) if weight.bits else weight.values.mT
    base = NpuWeight(
        *(values if len(values) > 1 else values[0], None, weight.outputs, weight.inputs, weight.block[1]),
        scheme=scheme,
        dtype=dtype,
        rounding=weight.input_quantization,
        transform=weight.input_transform,
    )
    return base if scheme == Scheme.PLAIN else _ADD_SCALES[scheme](weight, base)


def _restored(weight: Weight, dtype: torch.dtype) -> Weight:
    """A stack in the model's type, with the same rounding of its input."""
    rows, span = weight.block
    if weight.bits or weight.scales is None or weight.outputs % rows or weight.inputs % span:
        values = weight.values.new_empty(len(weight.values), weight.outputs, weight.inputs, dtype=dtype)
        for index, matrix in enumerate(values):
            matrix.copy_(weight.dequantized(index))
    else:  # all matrices at once, which saves many launches
        groups = weight.values.to(dtype).unflatten(2, (-1, span))
        if (offsets := _offsets(weight)) is not None:
            groups.add_(offsets.to(dtype).mT[..., None])
        values = groups.mul_(_scales(weight).to(dtype).mT[..., None]).flatten(2)
    return Weight(values, input_quantization=weight.input_quantization)


def _retyped(weight: NpuWeight, dtype: torch.dtype) -> NpuWeight:
    """For inputs that are not in the model's type, such as those of `runner-core check`."""
    weight = evolve(weight, dtype=dtype)
    if weight.scales is None:
        return weight
    if weight.scheme == Scheme.W8A8:
        return evolve(weight, scales=weight.scales.to(_w8a8_scale_type(weight)))
    if weight.scheme == Scheme.W8A8_STATIC and weight.scales.dtype == torch.int64:
        return evolve(weight, scales=weight.scales.int().view(torch.float32))
    names = ("scales", "offsets") if weight.scheme == Scheme.WEIGHT_ONLY else ("left", "right")
    return evolve(weight, **{name: tensor.to(dtype) for name in names if (tensor := getattr(weight, name)) is not None})


def operand(weight: AnyWeight, dtype: torch.dtype) -> NpuWeight:
    """The weight for one product in `dtype`. One that was not packed is viewed, or restored if no operator reads it."""
    if not isinstance(weight, Weight):
        assert isinstance(weight, NpuWeight)
        return weight if weight.dtype == dtype else _retyped(weight, dtype)
    if not takes(weight):
        weight = _restored(weight, dtype)
    scheme = scheme_of(weight, packed=False)
    assert scheme is not None
    return _laid_out(weight, scheme, dtype)


def _reads_nz(weight: NpuWeight) -> bool:
    if weight.scheme == Scheme.W4A8:  # the cast would pad a partial tile, and the view as int32 would then be wrong
        return weight.inputs % TILE_ROWS == weight.outputs // 2 % TILE_BYTES == 0
    if weight.scheme in (Scheme.WEIGHT_ONLY, Scheme.W4A4) or min(weight.outputs, weight.inputs) == 1:
        return False
    return weight.scheme == Scheme.PLAIN or weight.outputs <= WIDEST


def _in_nz(values: Tensor) -> Tensor:
    """The cast knows no int4, so it gets those values as bytes."""
    castable = values.view(torch.int8) if values.dtype == torch.int32 else values
    # The cast converts the tensor that a view was taken from. A matrix that kept a third dimension would be refused.
    castable = castable.clone(memory_format=torch.contiguous_format)
    cast: Tensor = castable if castable.is_meta else torch.ops.npu.npu_format_cast(castable, NZ)
    return cast if cast.dtype == values.dtype else cast.view(values.dtype)


@contextmanager
def out_of_nz(weight: NpuWeight) -> Iterator[NpuWeight]:
    """The weight with a plain copy of its values, which is written back afterwards. A slice of NZ is not a matrix."""
    stored = weight.values.view(torch.int8) if weight.values.dtype == torch.int32 else weight.values
    plain = torch.ops.npu.npu_format_cast(stored, ND)
    yield evolve(weight, values=plain, is_nz=False)
    stored.copy_(plain)


def _shared_zeros(like: Tensor) -> Tensor:
    """The grouped product needs offsets even if all are zero. Layers share them, so they take almost no memory."""
    return _ZEROS.setdefault((like.shape, like.dtype, like.device), torch.zeros_like(like))


def pack(weight: Weight, dtype: torch.dtype) -> AnyWeight:
    """The weight in its operator's layout. Batched products and lookups have none, and float32 gains nothing."""
    scheme = scheme_of(weight, packed=True)
    if scheme is None or weight.use != "product" or weight.values.dtype == torch.float32:
        return weight
    packed = _laid_out(weight, scheme, dtype)
    if _reads_nz(packed):
        return evolve(packed, values=_in_nz(packed.values), is_nz=True)
    if scheme != Scheme.WEIGHT_ONLY:
        return weight if scheme == Scheme.PLAIN else packed
    assert packed.scales is not None
    if len(weight.values) > 1 and packed.offsets is None:
        packed = evolve(packed, offsets=_shared_zeros(packed.scales))
    # With a scale for each channel, the operator is faster on the transposed view.
    return packed if packed.span >= packed.inputs else evolve(packed, values=packed.values.contiguous())
