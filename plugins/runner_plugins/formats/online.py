"""Quantising a 16-bit checkpoint while it loads. Each matrix is rounded whole, so all rank layouts get the same."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from attrs import asdict, evolve, field, frozen, validators
from torch import Tensor

from runner_plugins.formats.eight_bit import BY_CHANNEL, Tensors, eight_bit_scheme
from runner_plugins.formats.four_bit import OFFSET, TWO_IN_A_BYTE, expect_type, join_codes
from runner_strategies import Backend, InputQuantization, StoredTensor, Weight, WeightFormat, WeightScheme, hookimpl

# Routers and the indexer choose by small differences. `kv_b_proj` is absorbed into weights of the model's type.
KEPT = ".gate", ".router", "_expert_gate", ".kv_b_proj", ".wk", ".weights_proj", "eh_proj"
WIDE_FLOATS = torch.bfloat16, torch.float16, torch.float32
SMALLEST_SCALE = 1e-20
ROUNDED_AT_ONCE = 1 << 18  # weights; their float32 copies stay in the processor's cache
INT4_STEPS = 7.0, 7.5, 8.0, 8.5, 9.0  # into how many steps a group's largest weight may be divided
# Lloyd's algorithm gives these for groups of 64 from Student's t with 12 degrees of freedom, with -128 and 0 fixed.
LEVELS = -128, -98, -76, -59, -44, -32, -21, -10, 0, 11, 22, 34, 47, 63, 82, 108
# The nearest level's code for each half-step from -128 on. Levels are whole numbers, so the half-step decides it.
LEVEL_CODES = np.digitize(np.arange(-256, 256), [low + high for low, high in pairwise(LEVELS)]).astype(np.uint8)
FP4_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # by code; the same follow with a minus sign
NVFP4_GROUP = 16
GROUP_SIZES = 16, 32, 64, 128, 256
TABLE_ROUNDING = InputQuantization(torch.int8, group=32)  # of the output layer's input
LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
RoundRows = Callable[[Tensor], tuple[Tensor, Tensor]]  # float32 rows -> their values and their scales


def _in_slabs(round_rows: RoundRows, weight: Tensor, _: object = None) -> Tensors:
    """A converter that rounds some rows at a time, and so needs little memory."""
    if expect_type(weight, *WIDE_FLOATS).dim() != 2:
        raise ValueError(f"it has the shape {list(weight.shape)}, and should be a matrix")
    values, scales = (part.new_empty(len(weight), part.shape[1]) for part in round_rows(weight[:1].float()))
    step = len(weight) if weight.is_meta else max(ROUNDED_AT_ONCE // weight.shape[1], 1)
    for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
        values[rows], scales[rows] = round_rows(weight[rows].float())
    return {"weight": values, "weight_scale": scales}


def _to_8_bits(dtype: torch.dtype, rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scales = (rows.abs().amax(1, keepdim=True) / largest).clamp(min=SMALLEST_SCALE)
    scaled = (rows / scales).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _in_groups(rows: Tensor, group: int) -> Tensor:
    """[outputs, groups, group]. The last group is padded with zeros."""
    return F.pad(rows, (0, -rows.shape[1] % group)).reshape(len(rows), -1, group)


def _to_grouped_int8(group: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest weight lands on -128, whatever its sign."""
    groups = _in_groups(rows, group)
    scales = (_peaks(groups) / -128).bfloat16()
    values = (groups / scales).round_().clamp_(-128, 127).to(torch.int8)
    return values.flatten(1)[:, : rows.shape[1]], scales[..., 0]


def _peaks(groups: Tensor) -> Tensor:
    """Each group's weight of the largest magnitude. It is never zero."""
    least, largest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    peaks = largest.where(largest > -least, least)
    return peaks.where(peaks.abs() > SMALLEST_SCALE, SMALLEST_SCALE)


def _to_4_bits(group: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest weight lands near -8, whatever its sign. Of a few such scales, the one that errs least wins."""
    peaks = _peaks(groups := _in_groups(rows, group))
    best, least = peaks, torch.full_like(peaks, torch.inf)
    for steps in INT4_STEPS:
        scales = (peaks / -steps).bfloat16().float()
        errors = (groups / scales).round_().clamp_(-OFFSET, OFFSET - 1).mul_(scales).sub_(groups).square_().sum(2, True)
        best, least = scales.where(errors < least, best), errors.minimum(least)
    codes = (groups / best).round_().clamp_(-OFFSET, OFFSET - 1).add_(OFFSET).to(torch.uint8)
    return join_codes(codes.flatten(1)[:, : rows.shape[1]]), best[..., 0].bfloat16()


def _to_levels(group: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest weight lands on the lowest level, whatever its sign. The others go to the nearest."""
    groups = _in_groups(rows, group)
    scales = (_peaks(groups) / LEVELS[0]).bfloat16()
    half_steps = (groups / scales).mul_(2).add_(256).clamp_(0, 511).nan_to_num_().int()
    codes = torch.from_numpy(LEVEL_CODES).to(rows.device)[half_steps]
    return join_codes(codes.flatten(1)[:, : rows.shape[1]]), scales[..., 0]


def _to_nvfp4(unit: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each group has an FP8 scale, which counts in `unit`s."""
    groups = rows.unflatten(1, (-1, NVFP4_GROUP)) / unit
    scales = (groups.abs().amax(2, keepdim=True) / FP4_VALUES[-1]).clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn)
    halfway = rows.new_tensor([(low + high) / 2 for low, high in pairwise(FP4_VALUES)])
    magnitudes = torch.bucketize(groups.abs() / scales.float().clamp(min=SMALLEST_SCALE), halfway)
    return join_codes((magnitudes + len(FP4_VALUES) * (groups < 0)).to(torch.uint8).flatten(1)), scales[..., 0]


def _rounded(round_rows: RoundRows, matrix: Tensor, group: int, **fields: Any) -> Weight:
    """One matrix as a `Weight`, with a scale for each `group` of an output's inputs."""
    tensors = _in_slabs(round_rows, matrix)
    return Weight(tensors["weight"][None], tensors["weight_scale"][None], (1, group), **fields)


def round_to_8_bits(matrix: Tensor, dtype: torch.dtype) -> Weight:
    """With a scale for each output."""
    return _rounded(partial(_to_8_bits, dtype), matrix, matrix.shape[1])


def round_to_nvfp4(matrix: Tensor) -> Weight:
    """With an FP8 scale for each group of inputs, and one float32 scale for the whole matrix."""
    least, largest = matrix.aminmax()
    unit = (largest.maximum(-least).float() / (FP4_VALUES[-1] * LARGEST_FP8)).clamp(min=SMALLEST_SCALE)
    output_scales = unit.repeat(1, len(matrix))
    return _rounded(partial(_to_nvfp4, unit), matrix, NVFP4_GROUP, bits=4, encoding="e2m1", output_scales=output_scales)


def online_8_bit_scheme(dtype: torch.dtype) -> WeightScheme:
    """A scale for each output. Inputs are rounded by token, where the backend or the profile wants that."""
    scheme = eight_bit_scheme(dtype, BY_CHANNEL, "weight_scale", lambda _: InputQuantization(dtype), {})
    return evolve(scheme, converters={"weight": partial(_in_slabs, partial(_to_8_bits, dtype))})


def _grouped_scheme(
    group: int, values: StoredTensor, round_rows: Callable[[int, Tensor], tuple[Tensor, Tensor]], **coding: Any
) -> WeightScheme:
    """A scale for each group of inputs. Inputs are rounded in the same groups, where that is wanted."""

    def read(tensors: Tensors) -> Weight:
        rounding = InputQuantization(torch.int8, group=group)
        return Weight(tensors["weight"], tensors["weight_scale"], (1, group), input_quantization=rounding, **coding)

    stored = {"weight": values, "weight_scale": StoredTensor(torch.bfloat16, inputs=group, repeatable=True)}
    return WeightScheme(stored, read, converters={"weight": partial(_in_slabs, partial(round_rows, group))})


@frozen
class Int8Options:
    vocabulary: bool | None = None
    """Whether the embedding and the output layer become int8. By default they do if the backend has a kernel for it."""
    group_size: int | None = field(default=None, validator=validators.in_((None, *GROUP_SIZES)))
    """How many inputs share a scale. By default all do."""


class Int8(WeightFormat):
    """Quantises a 16-bit checkpoint to int8 while it loads, with a scale for each output or each group of inputs."""

    Options: ClassVar[type[Any]] = Int8Options

    @classmethod
    def settings_to_quantize(cls, options: Any) -> Mapping[str, Any]:
        return asdict(options)

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        if layer.endswith(KEPT):
            return None
        if group := settings.get("group_size"):
            return _grouped_scheme(group, StoredTensor(torch.int8), _to_grouped_int8)
        return online_8_bit_scheme(torch.int8)

    @hookimpl
    def convert_table(self, weight: Weight) -> Weight | None:
        """In a small model, a 16-bit output layer would be a large part of what a step reads."""
        asked, has_kernel = self.options.vocabulary, self.backend.has_kernel(Backend.embed)
        if not (has_kernel if asked is None else asked):
            return None
        table = self._round_table(weight.values[0])
        return evolve(table, input_quantization=TABLE_ROUNDING) if has_kernel else table

    def _round_table(self, matrix: Tensor) -> Weight:
        if group := self.options.group_size:
            return _rounded(partial(_to_grouped_int8, group), matrix, group)
        return round_to_8_bits(matrix, torch.int8)


@frozen
class Int4Options(Int8Options):
    group_size: int = field(default=32, validator=validators.in_(GROUP_SIZES))
    even_steps: bool = True
    """If not, the 16 values lie closer together near zero, where most weights are. `npu` refuses that."""


class Int4(Int8):
    """Quantises a 16-bit checkpoint to int4 while it loads, with a scale for each group of inputs."""

    Options = Int4Options

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        if layer.endswith(KEPT):
            return None
        scheme = partial(_grouped_scheme, settings["group_size"], TWO_IN_A_BYTE, bits=4)
        if settings.get("even_steps", True):
            return scheme(_to_4_bits, encoding="offset")
        return scheme(_to_levels, encoding="levels", levels=LEVELS)

    def _round_table(self, matrix: Tensor) -> Weight:
        """Beside the loss from 4 bits, finer scales would gain nothing."""
        return round_to_8_bits(matrix, torch.int8)
