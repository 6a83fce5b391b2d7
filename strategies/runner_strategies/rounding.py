"""What a quantised layer does to its input before the product: a transform, and then rounding."""

import torch
from attrs import field, frozen
from torch import Tensor

E2M1 = torch.float4_e2m1fn_x2
E2M1_LARGEST = 6.0
SMALLEST_SCALE = 1e-30


def _to_e2m1(x: Tensor) -> Tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with its sign. torch cannot convert to this type."""
    size = x.abs()
    step = 0.5 + 0.5 * (size >= 2) + 1.0 * (size >= 4)
    return (x / step).round() * step


@frozen(eq=False)
class InputQuantization:
    """The rounding that a format applies to a layer's input: `x / scale + zero_point`, to the nearest value of a type.

    Static rounding has a `scale`. Dynamic rounding finds one for each token, or for each group of its inputs.
    """

    dtype: torch.dtype
    """`torch.int8`, `torch.float8_e4m3fn`, or `torch.float4_e2m1fn_x2` for FP4."""
    scale: Tensor | None = None
    """[matrices] in float32, or one number for all: the scale of static rounding."""
    zero_point: Tensor | None = field(default=None, kw_only=True)
    """Like `scale`: the integer that means zero, in float32."""
    bits: int = field(default=8, kw_only=True)
    """4 limits `torch.int8` to the values from -8 to 7."""
    group: int | None = field(default=None, kw_only=True)
    """How many inputs share a dynamic scale, or None for a whole token. The last group may be shorter."""
    symmetric: bool = field(default=True, kw_only=True)
    """If not, dynamic rounding of integers spreads the range from the least to the largest input over all values."""
    clip: float = field(default=1.0, kw_only=True)
    """What a dynamic scale is multiplied by. Below 1, the largest inputs saturate."""
    scale_dtype: torch.dtype = field(default=torch.float32, kw_only=True)
    """What a dynamic scale is rounded to: `float8_e8m0fnu` for the next power of two, or `float8_e4m3fn`."""
    global_scale: Tensor | None = field(default=None, kw_only=True)
    """Like `scale`: the unit in which a `float8_e4m3fn` scale is stored, as in NVFP4."""

    @property
    def is_by_token(self) -> bool:
        """Whether each token is only divided by its largest magnitude over the type's, as most kernels do."""
        is_plain = self.symmetric and self.clip == 1 and self.scale_dtype == torch.float32
        return self.scale is None and self.group is None and self.bits == 8 and is_plain

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the largest value that an input is rounded to."""
        if self.dtype == torch.int8:
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        largest = E2M1_LARGEST if self.dtype == E2M1 else torch.finfo(self.dtype).max
        return -largest, largest

    def rounded(self, x: Tensor, matrix: int | Tensor = 0) -> Tensor:
        """`x` in float32, after it has been quantised for one of the weight's matrices and restored.

        `matrix` may also be [rows, 1, 1], with one for each row of `x`.
        """
        inputs, group = x.shape[-1], self.group or x.shape[-1]
        groups = torch.nn.functional.pad(x.float(), (0, -inputs % group)).unflatten(-1, (-1, group))
        if self.scale is None:
            scale, zero = self._dynamic(groups, matrix)
        else:
            scale = _of(self.scale, matrix)
            zero = 0.0 if self.zero_point is None else _of(self.zero_point, matrix)
        scaled = (groups / scale + zero).clamp(*self.limits)
        if self.dtype == torch.int8:
            nearest = scaled.round()
        else:
            nearest = _to_e2m1(scaled) if self.dtype == E2M1 else scaled.to(self.dtype).float()
        restored: Tensor = (nearest - zero) * scale
        return restored.flatten(-2)[..., :inputs]

    def _dynamic(self, groups: Tensor, matrix: int | Tensor) -> tuple[Tensor, Tensor | float]:
        """Each group's scale and zero point."""
        least, largest = self.limits
        if not self.symmetric:
            low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
            scale = ((high - low) / (largest - least)).clamp(min=SMALLEST_SCALE)
            return scale, (least - low / scale).round()
        scale = (groups.abs().amax(-1, keepdim=True) * self.clip / largest).clamp(min=SMALLEST_SCALE)
        if self.scale_dtype == torch.float8_e8m0fnu:  # any bit of the mantissa carries into the exponent
            scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        elif self.scale_dtype == torch.float8_e4m3fn:
            unit = 1.0 if self.global_scale is None else _of(self.global_scale, matrix)
            stored = (scale / unit).clamp(max=torch.finfo(self.scale_dtype).max).to(self.scale_dtype)
            scale = (stored.float() * unit).clamp(min=SMALLEST_SCALE)
        return scale, 0.0


def _of(by_matrix: Tensor, matrix: int | Tensor) -> Tensor:
    """This matrix's entry, or the only one if all matrices share it."""
    return by_matrix.reshape(-1)[matrix % by_matrix.numel()]


@frozen(eq=False)
class InputTransform:
    """FlatQuant's Kronecker transform. A token is viewed as a matrix X, and becomes `left.T @ X @ right`."""

    left: Tensor
    """[a, a] in float32. It has fewer columns on a rank that needs all inputs to compute its share of them."""
    right: Tensor
    """[b, b] in float32."""

    @property
    def inputs(self) -> int:
        """The width of a token before the transform."""
        return len(self.left) * len(self.right)

    def applied(self, x: Tensor) -> Tensor:
        """[..., inputs] -> [..., the weight's inputs], in float32."""
        return (self.left.T @ torch.unflatten(x.float(), -1, (len(self.left), -1)) @ self.right).flatten(-2)

    def folded_into(self, matrix: Tensor) -> Tensor:
        """The float32 matrix that does to a token what the transform and then `matrix` do."""
        return (self.left @ torch.unflatten(matrix, -1, (-1, len(self.right))) @ self.right.T).flatten(-2)
