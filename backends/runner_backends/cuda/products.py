"""Quantised linear layers, and experts of any kind, for the weights that no kernel of vLLM's takes.

One Triton kernel reads a weight as the checkpoint stores it, and multiplies in the model's type.
"""

from collections.abc import Hashable
from math import gcd

import torch
from attrs import frozen
from torch import Tensor
from triton import cdiv

from runner_backends import AcceleratorBackend
from runner_backends.cuda import kernels
from runner_strategies import AnyWeight, Backend, ExpertMLP, Weight, kernel

SWIGLU = ExpertMLP()
HALF_TYPES = torch.bfloat16, torch.float16
LEAST_STEP = 16  # a product's operands are at least this wide
MOST_ROWS_FOR_FEW = 32

_compiled: set[Hashable] = set()  # the kinds of weight that have had their first call


@frozen
class Tiling:
    """How one variant of `multiply` divides its work."""

    rows: int
    """The rows of the input in a tile."""
    columns: int
    """The outputs in a program."""
    step: int
    """The most inputs in a turn of its loop."""
    warps: int
    stages: int


FEW, MANY = Tiling(16, 32, 128, 2, 4), Tiling(128, 64, 64, 4, 3)  # from a sweep on an H100


@frozen(eq=False)
class Choices:
    """A batch's (token, choice) pairs, by expert."""

    order: Tensor
    """[pairs]: their numbers, sorted by expert."""
    starts: Tensor
    """[experts + 1]: where each expert's pairs begin in `order`. Those with an id of -1 lie before the first."""

    @classmethod
    def of(cls, ids: Tensor, experts: int) -> "Choices":
        """Sorts the ids, which are [tokens, choices], without waiting for the device."""
        ids, order = ids.flatten().sort()
        every = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
        return cls(order, torch.searchsorted(ids, every, out_int32=True))


def _common_step(weight: Weight) -> int:
    """A turn of the kernel's loop must lie within the inputs, and within a group of them."""
    return weight.inputs if weight.scales is None else gcd(weight.inputs, min(weight.block[1], weight.inputs))


def _takes(x: Tensor, weight: AnyWeight) -> bool:
    """Products in float32 would use no tensor cores."""
    if not isinstance(weight, Weight) or x.dtype not in HALF_TYPES:
        return False
    return weight.values.stride(2) == 1 and _common_step(weight) % LEAST_STEP == 0


def _takes_linear(x: Tensor, weight: AnyWeight) -> bool:
    return isinstance(weight, Weight) and weight.scales is not None and _takes(x, weight)


def _rounds_alike(weight: AnyWeight) -> bool:
    """Whether every expert rounds its input in the same way."""
    rounding = weight.input_quantization if isinstance(weight, Weight) else None
    return rounding is None or all(own is None or own.numel() == 1 for own in (rounding.scale, rounding.global_scale))


def _takes_experts(x: Tensor, gate_up: AnyWeight, down: AnyWeight) -> bool:
    return all(_takes(x, weight) and _rounds_alike(weight) for weight in (gate_up, down))


def _as_stored(tensor: Tensor | None) -> Tensor | None:
    """Floats of 8 bits are passed as their bits."""
    is_small = tensor is not None and tensor.is_floating_point() and tensor.itemsize == 1
    return tensor.view(torch.uint8) if tensor is not None and is_small else tensor


def _multiply(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    choices: Choices | None = None,
    gains: Tensor | None = None,
) -> None:
    """Fills the dense [rows, outputs]. With `choices`, it has a row for each pair, and skips those of no expert."""
    if not len(out):
        return
    x, matrices = weight.prepared_input(x).to(x.dtype).contiguous(), len(weight.values)
    stored = [_as_stored(tensor) for tensor in (weight.values, weight.scales, weight.zero_points)]
    by_output = [None if tensor is None else tensor.contiguous() for tensor in (weight.output_scales, bias)]
    by_row = (None, None, None) if choices is None else (choices.order, choices.starts, gains)
    strides = [None if tensor is None else tensor.stride() for tensor in stored]
    has_exponents = weight.scales is not None and weight.scales.dtype == torch.float8_e8m0fnu
    levels = int.from_bytes(bytes(level + 128 for level in weight.levels or ()), "little")
    sizes = weight.outputs, weight.inputs, *weight.block, weight.bits, weight.encoding, levels, has_exponents
    tensors, repeats = (out, x, *stored, *by_output, *by_row), len(out) // len(x)

    def launch(tiling: Tiling, tiles: int) -> None:
        kernels.multiply[tiles, cdiv(weight.outputs, tiling.columns), matrices](
            *(*tensors, len(out), *strides, *sizes, repeats),
            *(tiling.rows, tiling.columns, gcd(tiling.step, _common_step(weight))),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    rows = cdiv(len(out), matrices)  # on average; the programs of a busier expert take several tiles each
    tiling = FEW if rows <= MOST_ROWS_FOR_FEW else MANY
    launch(tiling, cdiv(rows, tiling.rows))
    kind = *sizes, *strides, repeats, x.device, *(tensor is not None and tensor.dtype for tensor in tensors)
    if kind not in _compiled:  # a launch on an empty grid compiles and loads a kernel, and runs nothing
        _compiled.add(kind)
        launch(MANY if tiling is FEW else FEW, 0)


def _mix(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    shared: Tensor | None,
    mlp: ExpertMLP,
) -> None:
    choices = Choices.of(ids, len(gate_up.values))
    both = x.new_empty(ids.numel(), gate_up.outputs)
    _multiply(both, x, gate_up, mlp.gate_up_bias, choices)
    parts = x.new_zeros(*ids.shape, down.outputs)
    _multiply(parts.flatten(0, 1), mlp.between_products(both), down, mlp.down_bias, choices, weights.contiguous())
    torch.sum(parts, 1, out=out)
    if shared is not None:
        out.add_(shared)


class CudaProducts(AcceleratorBackend):
    """The part of the cuda backend that multiplies by quantised weights and by experts."""

    @kernel(Backend.linear, when=_takes_linear)
    def _linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
        self.launch(_multiply, out.view(-1, weight.outputs), x.reshape(-1, x.shape[-1]), weight, bias)
        return out

    @kernel(Backend.experts, when=_takes_experts)
    def _experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Weight, down: Weight, shared: Tensor | None
    ) -> Tensor:
        return self._custom_experts(x, weights, ids, gate_up, down, shared, SWIGLU)

    @kernel(Backend.custom_experts, when=_takes_experts, honours=["ungated", "limits_activated", "relu2"])
    def _custom_experts(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Weight,
        down: Weight,
        shared: Tensor | None,
        mlp: ExpertMLP,
    ) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.launch(_mix, out, x, weights, ids, gate_up, down, shared, mlp)
        return out
