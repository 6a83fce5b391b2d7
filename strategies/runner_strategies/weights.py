"""Weights: as a checkpoint has them, as a backend packs them, and where each came from."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import torch
from attrs import evolve, field, frozen
from torch import Tensor


@frozen(eq=False)
class InputQuantization:
    """Symmetric 8-bit rounding that a format applies to a layer's input before the product."""

    dtype: torch.dtype
    """`torch.int8` or `torch.float8_e4m3fn`."""
    scale: Tensor | None = None
    """One float32 number for all tokens. Without it, each token is scaled by its own largest value."""

    def rounded(self, x: Tensor) -> Tensor:
        """`x` in float32, after it has been quantised and restored."""
        x, is_float = x.float(), self.dtype.is_floating_point
        largest = torch.finfo(self.dtype).max if is_float else torch.iinfo(self.dtype).max
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest if self.scale is None else self.scale
        scaled = (x / scale).clamp(-largest, largest)
        return (scaled.to(self.dtype).float() if is_float else scaled.round()) * scale


@frozen(eq=False)
class Weight:
    """A stack of matrices as a checkpoint has them: one for a linear layer, or one for each head or expert.

    A quantised matrix stands for `(values - zero_points) * scales`.
    """

    values: Tensor
    """[matrices, outputs, inputs]. With scales, it is int8 or float8_e4m3fn; see `bits` for narrower values."""
    scales: Tensor | None = None
    """[matrices, output blocks, input blocks], in float32."""
    block: tuple[int, int] = (1, 1)
    """How many outputs and inputs share a scale. A group of 32 inputs is `(1, 32)`."""
    use: Literal["product", "per_head", "lookup"] = "product"
    """What reads it: `linear` or `experts`, `linear_per_head`, or `embed`. Some packed layouts suit only the first."""
    bits: int | None = None
    """1, 2 or 4 if each byte of `values` holds several unsigned inputs, the first in its lowest bits."""
    zero_points: Tensor | None = None
    """The stored value that means zero, in the shape of `scales`."""
    input_quantization: InputQuantization | None = None
    """Rounding of the input that the format requires. Without it, a backend may choose whether to round."""
    all_experts: bool = False
    """Whether it has a matrix for each of a layer's experts, so that `experts` gets no id of -1."""
    origin: "Origin | None" = field(default=None, init=False, repr=False)
    """How it was made from a layer's tensors, if the loader read it or it comes from `derive`."""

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
        return self.bits is None and self.zero_points is None and self.input_quantization is None

    def dequantized(self, matrix: int = 0) -> Tensor:
        """One matrix, as [outputs, inputs] in float32."""
        values = self.values[matrix]
        if self.bits:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=values.device)
            values = (values.view(torch.uint8)[..., None] >> shifts & (1 << self.bits) - 1).flatten(1)
        values = values.float()
        if self.zero_points is not None:
            values = values - self._for_each_value(self.zero_points[matrix])
        return values if self.scales is None else values * self._for_each_value(self.scales[matrix])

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
    """A `Weight` in a layout that only the backend which made it understands."""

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


AnyWeight = Weight | PackedWeight
"""What an operation takes: a weight that is packed or not."""


class Prepare(Protocol):
    """Makes a weight ready for the backend's operations, and counts it in the memory plan."""

    def __call__(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        """The weight packed or not, as the profile's packing policy says."""
