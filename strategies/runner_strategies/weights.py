"""Weights: as a checkpoint has them, as a backend packs them, and where each came from."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import torch
from attrs import astuple, evolve, field, frozen
from torch import Tensor

from runner_strategies.rounding import InputQuantization, InputTransform


def _from_e2m1(codes: Tensor) -> Tensor:
    """The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The highest of the four bits is the sign."""
    steps = (codes & 7).float()
    magnitudes = (steps + (steps - 4).clamp(min=0) + 2 * (steps - 6).clamp(min=0)) / 2
    return torch.where(codes < 8, magnitudes, -magnitudes)


@frozen(eq=False)
class Weight:
    """A stack of matrices as a checkpoint has them: one for a linear layer, or one for each head or expert.

    A quantised matrix stands for `(values - zero_points) * scales * output_scales`.
    """

    values: Tensor
    """[matrices, outputs, inputs]. With scales, it is int8 or float8_e4m3fn; see `bits` for narrower values."""
    scales: Tensor | None = None
    """[matrices, output blocks, input blocks], in float32. With `bits`, it may be in any type of float."""
    block: tuple[int, int] = (1, 1)
    """How many outputs and inputs share a scale. A group of 32 inputs is `(1, 32)`. The last block may be smaller."""
    use: Literal["product", "per_head", "lookup"] = "product"
    """What reads it: `linear` or `experts`, `linear_per_head`, or `embed`. Some packed layouts suit only the first."""
    bits: int | None = None
    """1, 2 or 4 if each byte of `values` is uint8 and holds several inputs, the first in its lowest bits."""
    zero_points: Tensor | None = None
    """The value that means zero, in the shape of `scales`. They are whole numbers within the range of the values."""
    input_quantization: InputQuantization | None = None
    """How the input is rounded before the product. Without it, the input is not rounded."""
    all_experts: bool = False
    """Whether it has a matrix for each of a layer's experts, so that `experts` gets no id of -1."""
    encoding: Literal["unsigned", "offset", "e2m1", "levels"] = field(default="unsigned", kw_only=True)
    """What a code of `bits` bits is: itself; itself less half the range, as -8 to 7; the FP4 number; or its level."""
    levels: tuple[int, ...] | None = field(default=None, kw_only=True)
    """With the encoding `levels`: the value of each code, from -128 to 127. Any other encoding has none."""
    output_scales: Tensor | None = field(default=None, kw_only=True)
    """[matrices, outputs] in float32: a second scale, for `scales` whose type has too little range."""
    input_transform: InputTransform | None = field(default=None, kw_only=True)
    """What is done to the input before it is rounded. Only a linear layer has one."""
    origin: "Origin | None" = field(default=None, init=False, repr=False)
    """How it was made from a layer's tensors, if the loader read it or it comes from `derive`."""

    def __attrs_post_init__(self) -> None:
        # Some kernels go by the encoding and others by the levels, so they would read different values.
        if self.encoding != "levels":
            if self.levels is not None:
                raise ValueError(f"this weight has levels, so its encoding must be 'levels', not '{self.encoding}'")
        elif self.levels is None or self.bits is None:
            raise ValueError(f"a weight with the encoding 'levels' needs {'levels' if self.bits else 'bits'}")
        elif len(self.levels) != 2**self.bits:
            raise ValueError(
                f"a weight with bits={self.bits} needs {2**self.bits} levels, one for each code, "
                f"but has {len(self.levels)}"
            )

    @property
    def outputs(self) -> int:
        """The rows of each matrix."""
        return self.values.shape[1]

    @property
    def inputs(self) -> int:
        """The columns of each matrix, after unpacking."""
        return self.values.shape[2] * (8 // self.bits if self.bits else 1)

    @property
    def is_simple(self) -> bool:
        """Whether `values`, `scales` and `block` describe it fully. A kernel that reads only those must check this."""
        extras = self.bits, self.zero_points, self.output_scales, self.input_quantization, self.input_transform
        return all(extra is None for extra in extras)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that take its memory."""
        transform = () if self.input_transform is None else (self.input_transform.left, self.input_transform.right)
        tensors = self.values, self.scales, self.zero_points, self.output_scales, *transform
        return [tensor for tensor in tensors if tensor is not None]

    def dequantized(self, matrix: int = 0) -> Tensor:
        """One matrix, as [outputs, inputs] in float32."""
        values = self.values[matrix]
        if self.bits:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=values.device)
            values = ((values.view(torch.uint8)[..., None] >> shifts) & (2**self.bits - 1)).flatten(1)
        if self.levels:  # a table would have to be uploaded, which a graph cannot do
            values = sum(((values == code) * level for code, level in enumerate(self.levels)), values.new_zeros(()))
        values = _from_e2m1(values) if self.encoding == "e2m1" else values.float()
        if self.bits and self.encoding == "offset":
            values = values - 2 ** (self.bits - 1)
        if self.zero_points is not None:
            values = values - self._for_each_value(self.zero_points[matrix].float())
        if self.scales is not None:
            values = values * self._for_each_value(self.scales[matrix].float())
        return values if self.output_scales is None else values * self.output_scales[matrix, :, None]

    def as_matrix(self) -> Tensor:
        """A linear layer's effect on an input that is not rounded: `dequantized`, with any transform folded in."""
        matrix = self.dequantized()
        return matrix if self.input_transform is None else self.input_transform.folded_into(matrix)

    def prepared_input(self, x: Tensor, matrix: int = 0) -> Tensor:
        """`x` as one matrix multiplies it: transformed and rounded, in float32, if the weight asks for either."""
        x = x if self.input_transform is None else self.input_transform.applied(x)
        return x if self.input_quantization is None else self.input_quantization.rounded(x, matrix)

    def _for_each_value(self, by_block: Tensor) -> Tensor:
        by_row = by_block.repeat_interleave(self.block[0], 0)[: self.outputs]
        return by_row.repeat_interleave(self.block[1], 1)[:, : self.inputs]

    def derive(self, step: Callable[["Weight"], "Weight"]) -> "Weight":
        """`step(self)`, which must be a new `Weight`. Its origin gains the step, so the step must hold no tensors."""
        return step(self).with_origin(self.origin and evolve(self.origin, steps=(*self.origin.steps, step)))

    def with_origin(self, origin: "Origin | None") -> "Weight":
        """The same tensors with this origin. Any other copy has none, since its values may have changed."""
        copy = evolve(self)
        object.__setattr__(copy, "origin", origin)
        return copy


@frozen(eq=False, kw_only=True)
class Origin:
    """The recipe for a weight. It holds no tensor, so the layer's own can be freed once the weight is packed."""

    layer: str
    """The module's name in the model."""
    parameters: tuple[str, ...]
    """The names of that module's parameters which were read."""
    read: Callable[[Mapping[str, Tensor]], Weight]
    """Makes a weight of those parameters."""
    steps: tuple[Callable[[Weight], Weight], ...] = ()
    """What was then done to it, in order."""

    def rebuild(self, parameters: Mapping[str, Tensor]) -> Weight:
        """The weight that these values of the module's parameters give, not yet packed."""
        weight = self.read(parameters)
        for step in self.steps:
            weight = step(weight)
        return weight.with_origin(self)


@frozen(eq=False)
class PackedWeight:
    """A `Weight` in a layout that only the backend which made it understands. A backend may subclass it."""

    values: Tensor
    """The matrices, rearranged."""
    scales: Tensor | None
    """Their scales, rearranged, if they have any."""
    outputs: int
    """The rows of each matrix."""
    inputs: int
    """The columns of each matrix."""
    span: int
    """How many inputs share a scale."""

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that take its memory, with those in a subclass's fields."""
        return [value for value in astuple(self, recurse=False) if isinstance(value, Tensor)]


AnyWeight = Weight | PackedWeight
"""What an operation takes: a weight that is packed or not."""


def tensors_by_matrix(record: Weight | PackedWeight | InputQuantization, matrices: int) -> list[Tensor]:
    """The tensors of a weight, and of its rounding, that have an entry for each matrix."""
    found = []
    for value in astuple(record, recurse=False):
        if isinstance(value, InputQuantization):
            found += tensors_by_matrix(value, matrices)
        elif isinstance(value, Tensor) and value.shape[:1] == (matrices,):
            found.append(value)
    return found


class Prepare(Protocol):
    """Makes a weight ready for the backend's operations, and counts it in the memory plan."""

    def __call__(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        """The weight packed or not, as the profile's packing policy says."""
